"""What a search tells whoever watches it."""

from collections.abc import Sequence

from autotune.recipe import Recipe
from autotune.trial import Result, Scored


class Progress:
    """Silent. A display overrides what it shows."""

    def phase(self, doing: str) -> None:
        pass

    def notice(self, text: str) -> None:
        pass

    def running(self, recipes: Sequence[Recipe]) -> None:
        pass

    def leading(self, best: Scored, original: Scored) -> None:
        pass

    def finished(self, number: int, result: Result) -> None:
        pass


class Aside(Progress):
    """Of a search on another kind of hardware, which only tells its steps."""

    def __init__(self, main: Progress, kind: str) -> None:
        self._main, self._kind = main, kind

    def phase(self, doing: str) -> None:
        self._main.notice(f"On {self._kind}: {doing}.")
