"""The commands that only look at a search."""

import json
import sys
from collections.abc import Callable
from typing import Any

from rich import box
from rich.padding import Padding
from rich.table import Table

from autotune.cli import terminal
from autotune.phrases import counted, figure
from autotune.report.explanation import explain
from autotune.report.record import Record
from autotune.search.budget import format_duration
from autotune.state import State

_FIGURES: dict[str, tuple[str, Callable[[float], str]]] = {
    "ms_per_row": ("ms a row", figure),
    "memory_mb": ("MB", "{:.0f}".format),
    "gain": ("gain", "{:.2f}x".format),
    "accuracy_kept": ("kept", "{:.2%}".format),
}


def print_status(name: str | None, as_json: bool) -> None:
    found = Record.read(State.here(), name).status()
    left = f", {format_duration(found['seconds_left'])} left" * (found["state"] == "running")
    lines = [f"{found['name']}: {found['state']}{left}, {counted(found['trials'], 'trial')}."]
    if found["leader"]:
        lines.append(f"Best on the search rows: {found['leader']}, {found['leader_gain']:.2f}x.")
    lines += [f"Trying {recipe}." for recipe in found["running"]]
    if outcome := found["outcome"]:
        lines.append(f"Serve {outcome['model_uri']}.")
    print(json.dumps(found) if as_json else "\n".join(lines))


def print_trials(name: str | None, as_json: bool) -> None:
    record = Record.read(State.here(), name)
    print_rows(list(map(record.row, record.entries)), as_json)


def print_rows(rows: list[dict[str, Any]], as_json: bool) -> None:
    if as_json:
        print(json.dumps({"trials": rows}))
        return
    table = Table(box=box.SIMPLE, pad_edge=False)
    for heading in ("trial", *(heading for heading, _ in _FIGURES.values())):
        table.add_column(heading, justify="right", no_wrap=True)
    table.add_column("recipe")
    table.add_column("why it ran, and what it showed")
    for row in rows:
        figures = [form(row[key]) if row[key] else "" for key, (_, form) in _FIGURES.items()]
        notes = filter(None, (row["reason"], row["note"], row["diagnosis"]))
        table.add_row(str(row["trial"]), *figures, row["recipe"], "; ".join(notes))
    terminal.console(sys.stdout).print(table)


def print_explanation(name: str | None, as_json: bool) -> None:
    sections = explain(Record.read(State.here(), name))
    if as_json:
        print(json.dumps(sections))
        return
    console = terminal.console(sys.stdout)
    for heading, lines in sections.items():
        console.print(heading, style="bold")
        for line in lines:
            console.print(Padding(line, (0, 0, 0, 2), expand=False))
