"""A search's record in the terminal."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.padding import Padding
from rich.table import Table

from autotune.phrases import counted, figure
from autotune.report.display import table
from autotune.report.record import Record
from autotune.tuning.budget import format_duration
from autotune.tuning.space import tell_left_out

if TYPE_CHECKING:
    from autotune.tuning.survey import Survey

FIGURES: dict[str, tuple[str, Callable[[float], str]]] = {
    "ms_per_row": ("ms a row", figure),
    "memory_mb": ("MB", "{:.0f}".format),
    "gain": ("gain", "{:.2f}x".format),
    "accuracy_kept": ("kept", "{:.2%}".format),
}


def status_lines(found: dict[str, Any]) -> list[str]:
    left = f", {format_duration(found['seconds_left'])} left" * (found["state"] == "running")
    lines = [f"{found['name']}: {found['state']}{left}, {counted(found['trials'], 'trial')}."]
    if found["leader"]:
        lines.append(f"Best on the search rows: {found['leader']}, {found['leader_gain']:.2f}x.")
    lines += [f"Trying {recipe}." for recipe in found["running"]]
    if outcome := found["outcome"]:
        lines.append(f"Serve {outcome['model_uri']}.")
    return lines


def cells(row: dict[str, Any]) -> list[str]:
    figures = [form(row[key]) if row[key] else "" for key, (_, form) in FIGURES.items()]
    notes = filter(None, (row["reason"], row["note"], row["diagnosis"]))
    return [str(row["trial"]), *figures, row["recipe"], "; ".join(notes)]


def trials_table(rows: list[dict[str, Any]]) -> Table:
    found = Table(box=box.SIMPLE, pad_edge=False)
    for heading in ("trial", *(heading for heading, _ in FIGURES.values())):
        found.add_column(heading, justify="right", no_wrap=True)
    found.add_column("recipe")
    found.add_column("why it ran, and what it showed")
    for row in rows:
        found.add_row(*cells(row))
    return found


def compare(record: Record, numbers: tuple[int, int]) -> dict[str, Any]:
    entries = list(map(record.entry, numbers))
    rows = [record.row(each) | {"metrics": each.result.figures()} for each in entries]
    first, second = (row["settings"] for row in rows)
    return {"trials": rows, "differ": [n for n in first | second if first.get(n) != second.get(n)]}


def print_comparison(comparison: dict[str, Any], console: Console) -> None:
    first, second = rows = comparison["trials"]
    lines = [(n, *(str(e["settings"].get(n, "")) for e in rows), "") for n in comparison["differ"]]
    for name in first["metrics"] | second["metrics"]:
        a, b = (each["metrics"].get(name) for each in rows)
        shown = (
            "" if each is None else f"{each:,.0f}" if each >= 1000 else f"{each:.4g}"
            for each in (a, b)
        )
        lines.append((name, *shown, f"{b / a:.3g}x" if a and b else ""))
    for row in rows:
        console.print(f"{row['trial']}: {'; '.join(filter(None, (row['recipe'], row['note'])))}")
    headings = (f"trial {each['trial']}" for each in rows)
    console.print(table(("", *headings, f"{second['trial']} over {first['trial']}"), lines))
    console.print("These are short timings on the search rows. Only the gate's figures are proven.")


def print_survey(survey: "Survey", console: Console) -> None:
    for sentence in survey.findings():
        console.print(sentence)
    for kind, space in survey.spaces().items():
        rows = ((name, ", ".join(map(str, values))) for name, values in space["settings"].items())
        heading = f"{counted(space['recipes'], 'recipe')}, before cuts and options are added"
        console.print(table((f"On {kind}", heading), rows, numbers=False))
        for sentence in tell_left_out(space["left_out"]):
            console.print(sentence)


def print_sections(sections: dict[str, list[str]], console: Console) -> None:
    for heading, lines in sections.items():
        console.print(heading, style="bold")
        for line in lines:
            console.print(Padding(line, (0, 0, 0, 2), expand=False))
