"""The commands that only look at a search."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from autotune.cli import options
from autotune.cli.exits import exit_status
from autotune.state import State

commands = typer.Typer()
TrialNumber = Annotated[int, typer.Argument(min=0, help="A trial's number.")]


@commands.command()
def status(name: options.Search = None, as_json: options.AsJson = False) -> None:
    """Show the daemon's jobs, whether a search runs, and what leads it."""
    with exit_status():
        from autotune.daemon import overview
        from autotune.report.display import console, table
        from autotune.report.record import Record
        from autotune.report.tables import status_lines
        from autotune.tuning import dossier

        state = State.here()
        jobs, on_record = overview.recent_jobs(state, name), dossier.names(state)
        has_search = not jobs or (name in on_record if name else on_record)
        found = Record.read(state, name).status() if has_search else {}
        if as_json:
            print(json.dumps(found | {"jobs": jobs}))
            return
        if jobs:
            console(sys.stdout).print(
                table(overview.HEADINGS, map(overview.cells, jobs), numbers=False)
            )
        print(*status_lines(found) if found else (), sep="\n")


@commands.command()
def trials(name: options.Search = None, as_json: options.AsJson = False) -> None:
    """List a search's trials, each with the reason that it ran."""
    with exit_status():
        from autotune.cli.terminal import show
        from autotune.report.record import Record
        from autotune.report.tables import trials_table

        rows = Record.read(State.here(), name).rows()
        show(lambda console: console.print(trials_table(rows)), {"trials": rows}, as_json)


@commands.command()
def compare(
    a: TrialNumber,
    b: TrialNumber,
    name: options.SearchOption = None,
    as_json: options.AsJson = False,
) -> None:
    """Show two trials side by side."""
    with exit_status():
        from autotune.cli.terminal import show
        from autotune.report import tables
        from autotune.report.record import Record

        found = tables.compare(Record.read(State.here(), name), (a, b))
        show(lambda console: tables.print_comparison(found, console), found, as_json)


@commands.command()
def explain(name: options.Search = None, as_json: options.AsJson = False) -> None:
    """Tell what was tried, what was ruled out, and what more data or budget would buy."""
    with exit_status():
        from autotune.cli.terminal import show
        from autotune.report import explanation
        from autotune.report.record import Record
        from autotune.report.tables import print_sections

        sections = explanation.explain(Record.read(State.here(), name))
        show(lambda console: print_sections(sections, console), sections, as_json)


@commands.command()
def report(
    name: options.Search = None,
    out: Annotated[Path | None, options.option("Default: ./NAME-report.html")] = None,
) -> None:
    """Write a search's report as one HTML file, and log it to its MLflow run."""
    with exit_status():
        from autotune.errors import as_input_error
        from autotune.report.page import render
        from autotune.report.record import Record
        from autotune.tracking import store

        record = Record.read(state := State.here(), name)
        out, page = out or Path(f"{record.dossier.name}-report.html"), render(record)
        with as_input_error(f"Could not write {out}"):
            out.write_text(page, encoding="utf-8")
        print(f"Wrote {out}")
        store.connect_existing(state).log_text(record.dossier.run_id, page, "report.html")


@commands.command()
def ui(port: Annotated[int, typer.Option(min=1, max=65535, help="On 127.0.0.1.")] = 5000) -> None:
    """Open the MLflow UI on this folder's searches."""
    with exit_status():
        from autotune.tracking import store

        state = State.here()
        store.require_existing(state)
        if address := store.server_address():
            print(f"The MLflow UI is at {address}")
            return
        print(f"The MLflow UI is starting at http://127.0.0.1:{port}. Ctrl-C stops it.", flush=True)
        store.become_ui(state, port)
