"""Structured pruning: neurons, heads, channels and whole branches, where they do least harm."""

import copy
from collections.abc import Iterable, Mapping

import torch
from torch import nn

from autotune.compress.heads import find_heads
from autotune.compress.parts import Feed, Part, hooked, name_of, prove, record_calls
from autotune.compress.surgeon import Mixture, Ranking, mixture, rank
from autotune.compress.survey import seconds, survey
from autotune.compress.tables import find_tables, project_tables, rotate
from autotune.compress.widths import find_widths

FIXED_SHARE = 0.1  # of a part's cost, which only its removal saves


@torch.no_grad()
def rank_parts(
    module: nn.Module,
    example: Feed,
    batches: Iterable[Feed],
    classes: bool,
    bf16: bool = False,
    by_size: bool = False,
) -> dict[str, Ranking]:
    """The slow half of pruning, which serves every ratio. It may rewrite embedding tables."""
    torch.manual_seed(0)
    if by_size:
        project_tables(module, example)
    parts = _find_parts(module, example)
    evidence = survey(module, list(parts.values()), batches, classes, bf16)
    rankings = {}
    for (name, part), found in zip(parts.items(), evidence, strict=True):
        if isinstance(part.producers[0], nn.Embedding):
            rotate(part, found)
        rankings[name] = rank(part, found, part.weights if by_size else seconds(found, evidence))
    return rankings


@torch.no_grad()
def prune(
    module: nn.Module, ratio: float, example: Feed, rankings: Mapping[str, Ranking]
) -> dict[str, Mixture]:
    """Saves `ratio` of what the prunable parts cost. Gives the cut of each that it narrowed."""
    parts = _find_parts(module, example)
    widths = _allot(parts, rankings, ratio)
    while vital := [e for e in widths if not widths[e] and _is_vital(parts[e], module, example)]:
        for name in vital:
            parts[name].removals = []
        widths = _allot(parts, rankings, ratio)
    mixtures = {
        name: mixture(rankings[name], width)
        for name, width in widths.items()
        if width < parts[name].width
    }
    _cut(module, parts, mixtures)
    return mixtures


def prune_again(module: nn.Module, example: Feed, mixtures: Mapping[str, Mixture]) -> None:
    """As `prune` did, perhaps on other weights."""
    parts = _find_parts(module, example)
    for name, each in mixtures.items():
        if name not in parts or parts[name].width != len(each.shares):
            raise ValueError(f"the model's layers differ from those that were cut, at {name}")
    _cut(module, parts, mixtures)


def _cut(module: nn.Module, parts: Mapping[str, Part], mixtures: Mapping[str, Mixture]) -> None:
    for name, each in mixtures.items():
        each.cut(parts[name])
    for part in parts.values():  # afterwards, since one part's consumer can be another's producer
        if not part.width:
            part.remove(module)


def _is_vital(part: Part, module: nn.Module, example: Feed) -> bool:
    """Whether no path leads around it, so that all rows would get one answer without it."""
    silence = part.consumer.register_forward_hook(lambda _, __, output: torch.zeros_like(output))
    with hooked([silence]):
        outputs = module(*copy.deepcopy(example))
    return all(
        each.ndim and len(each) > 1 and each.allclose(each[0], atol=1e-6) for each in outputs
    )


def _find_parts(module: nn.Module, example: Feed) -> dict[str, Part]:
    """By the name of their consumer."""
    calls = record_calls(module, example)
    parts: dict[str, Part] = {}
    for part in [*find_tables(module), *find_heads(module, example), *find_widths(module, example)]:
        name = name_of(part.consumer, module)
        if name not in parts and prove(part, calls):
            parts[name] = part
    if not parts:
        raise ValueError("the model has no neurons, heads or channels that can be pruned")
    return parts


def _allot(
    parts: Mapping[str, Part], rankings: Mapping[str, Ranking], ratio: float
) -> dict[str, int]:
    """Takes the cut with the least damage for what it saves, until enough is saved."""

    def saved(name: str, width: int) -> float:
        share = (1 - FIXED_SHARE) * (1 - width / parts[name].width) if width else 1.0
        return rankings[name].cost * share

    def price(cut: tuple[str, int]) -> float:
        name, width = cut
        damage = rankings[name].damage
        gain = saved(name, width) - saved(name, widths[name])
        return (damage[width] - damage[widths[name]]) / max(gain, 1e-12)

    widths = {name: part.width for name, part in parts.items()}
    wanted = ratio * sum(each.cost for each in rankings.values())
    while sum(map(saved, widths, widths.values())) < wanted and (
        cuts := [
            (name, width)
            for name, part in parts.items()
            for width in rankings[name].damage
            if width < widths[name] and (width or part.removals)
        ]
    ):
        widths.update([min(cuts, key=price)])
    return widths
