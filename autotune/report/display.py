"""Live progress: a line for each trial, and on a terminal a status that updates in place."""

from collections.abc import Iterable, Sequence
from typing import Self, TextIO

from rich import box
from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from autotune.phrases import figure
from autotune.recipe import Recipe
from autotune.trial import Result, Scored
from autotune.tuning.budget import Budget, format_duration
from autotune.tuning.progress import Progress

PLAIN_WIDTH = 200  # in a file or pipe, where wrapping only harms


def console(file: TextIO, quiet: bool = False) -> Console:
    """Users' text stays text: no markup is read in it."""
    width = None if file.isatty() else PLAIN_WIDTH
    return Console(
        file=file,
        width=width,
        quiet=quiet,
        markup=False,
        highlight=False,
        emoji=False,
        force_jupyter=False,
    )


def table(headings: Sequence[str], rows: Iterable[Sequence[str]], numbers: bool = True) -> Table:
    """With `numbers`, all columns but the first stand to the right."""
    found = Table(box=box.SIMPLE, pad_edge=False)
    for at, heading in enumerate(headings):
        found.add_column(heading, justify="right" if at and numbers else "left")
    for row in rows:
        found.add_row(*row)
    return found


class Display(Progress):
    def __init__(self, console: Console, budget: Budget) -> None:
        self._console = console
        self._budget = budget
        self._phase = ""
        self._best = ""
        self._running: Sequence[Recipe] = ()
        self._live = Live(
            console=console,
            get_renderable=self._status,
            refresh_per_second=1,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )

    def __enter__(self) -> Self:
        if self._console.is_terminal:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def phase(self, doing: str) -> None:
        self._phase = doing
        if not self._console.is_terminal:
            self._line(doing)

    def notice(self, text: str) -> None:
        self._console.print(text)

    def running(self, recipes: Sequence[Recipe]) -> None:
        self._running = recipes

    def leading(self, best: Scored, original: Scored) -> None:
        speedup = original.measurement.steady_ms / best.measurement.steady_ms
        found = f"best so far: {best.recipe}, {speedup:.2f}x, {best.measurement.memory_mb:.0f} MB"
        if found != self._best and not self._console.is_terminal:
            self._line(found)
        self._best = found

    def finished(self, number: int, result: Result) -> None:
        found = f"{result.recipe} failed: {result.failure.cause}" if result.failure else ""
        if result.measurement and not result.failure:
            kept = f"keeps {result.quality.kept:7.2%}" if result.quality else "not scored   "
            ms = figure(result.measurement.timing.ms_per_row)
            found = f"{ms:>9} ms a row  {kept}  {result.recipe}"
        self._line(f"{number:3} {found}", "" if result.quality else "dim")

    def _line(self, text: str, style: str = "") -> None:
        left = (
            ""
            if self._console.is_terminal
            else f"[{format_duration(self._budget.left_s):>6} left] "
        )
        terminal = self._console.is_terminal
        self._console.print(
            left + text, style=style, no_wrap=terminal, overflow="ellipsis", soft_wrap=not terminal
        )

    def _status(self) -> Group:
        lines = [Text(f"{format_duration(self._budget.left_s)} left: {self._phase}", "bold")]
        lines += [Text(self._best, "green")] if self._best else []
        return Group(*lines, *(Text(f"trying {recipe}", "dim") for recipe in self._running))
