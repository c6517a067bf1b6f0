"""For a model that cannot be exported whole: its heavy submodules are, and the rest stays eager."""

from autotune.backends.base import Build, Step


def steps(converting: list[Step]) -> list[Step]:
    return [Step(split), Step(convert, (tuple(converting),))]


def split(build: Build) -> None:
    from autotune.backends import submodules

    submodules.split(build)


def convert(build: Build, converting: tuple[Step, ...]) -> None:
    from autotune.backends import submodules

    submodules.convert(build, converting)
