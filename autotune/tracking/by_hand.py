"""The moves of `champion` that are a person's to make."""

from autotune.errors import InputError
from autotune.tracking.registry import Registry, Version


def sign_off(registry: Registry) -> Version:
    registry.required("candidate")
    with registry.leased():
        candidate = registry.required("candidate")
        registry.champion(candidate.provenance.target)
        registry.crown(candidate)
        registry.note_rollback(None)
    return candidate


def roll_back(registry: Registry) -> dict[str, Version]:
    """The new champions, by alias. Where the weights change, other kinds of hardware follow."""
    registry.required("champion")
    with registry.leased():
        champion, previous = registry.required("champion"), registry.aliased("previous")
        if previous in (None, champion):
            raise InputError(f"{registry.name} has no earlier champion to go back to.")
        assert previous is not None
        moves = {registry: (champion, previous)}
        if not registry.suffix and champion.provenance.source != previous.provenance.source:
            for alias in [each for each in registry.aliases() if each.startswith("champion-")]:
                other = Registry(registry.client, registry.name, alias.removeprefix("champion-"))
                theirs, earlier = other.aliased("champion"), other.aliased("previous")
                if theirs and earlier and earlier.provenance.source == previous.provenance.source:
                    moves[other] = (theirs, earlier)
        for each, (current, restored) in moves.items():
            each.note_rollback(current.origin)
            each.crown(restored)
    return {f"champion{each.suffix}": restored for each, (_, restored) in moves.items()}
