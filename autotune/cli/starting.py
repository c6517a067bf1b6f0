"""The commands that come before a first search."""

import json
import sys
from dataclasses import asdict
from typing import Annotated

import typer

from autotune.cli import options
from autotune.cli.exits import exit_status
from autotune.errors import InputError
from autotune.state import State
from autotune.storage import write_json

commands = typer.Typer()
INIT_BUDGET_S = 600


@commands.command()
def init(
    model: Annotated[str, options.MODEL],
    data: Annotated[str, options.DATA],
    unlabelled: options.Unlabelled = None,
    label: options.Label = None,
    inputs: options.Inputs = None,
    name: options.Name = None,
) -> None:
    """Look at a model and its data, and write autotune.yaml."""
    flags = {
        "model": model,
        "data": data,
        "unlabelled": unlabelled,
        "label": label,
        "inputs": inputs,
    }
    with exit_status():
        from autotune.config import DEFAULT_FILE, json_schema, load_config

        if DEFAULT_FILE.exists():
            raise InputError(f"{DEFAULT_FILE} exists already. Edit it, or move it away first.")
        config = load_config(None, flags | {"name": name})

        from autotune.cli import terminal
        from autotune.report.starter import starter
        from autotune.tuning.budget import Budget
        from autotune.tuning.survey import survey

        state, budget = State.here(), Budget(INIT_BUDGET_S)
        with terminal.progress(state, budget) as display:
            found = survey(config, budget, state, display)
        write_json(schema := state.folder / "schema.json", json_schema())
        given = {key: value for key, value in flags.items() if value}
        DEFAULT_FILE.write_text(
            starter(config, given, found, schema.relative_to(state.folder.parent))
        )
        print(*found.findings(), sep="\n")
        print(f"Wrote {DEFAULT_FILE}. Next: autotune search --budget 30m")


@commands.command()
def doctor(as_json: options.AsJson = False) -> None:
    """List the hardware, runtimes and services, with the fix for each that is missing."""
    with exit_status():
        from autotune.cli.doctor import examine
        from autotune.report.display import console, table

        found = list(examine(State.here()))
        rows = ((each.subject, each.state, each.detail, each.fix) for each in found)
        if as_json:
            print(json.dumps({"findings": list(map(asdict, found))}))
        else:
            console(sys.stdout).print(table(("", "", "", "Fix"), rows, numbers=False))
    raise typer.Exit(any(each.state == "broken" for each in found))


@commands.command()
def schema() -> None:
    """Print the JSON Schema of autotune.yaml, for editors."""
    from autotune.config import json_schema

    print(json.dumps(json_schema(), indent=1))


@commands.command()
def profile(
    config: options.ConfigFile = None,
    model: options.Model = None,
    data: options.Data = None,
    label: options.Label = None,
    inputs: options.Inputs = None,
    as_json: options.AsJson = False,
) -> None:
    """Show where the original's time goes, and the most that a faster model can give."""
    with exit_status():
        from autotune.config import load_config

        settings = load_config(
            config, {"model": model, "data": data, "label": label, "inputs": inputs}
        )

        from autotune.cli import terminal
        from autotune.report.profile import print_profile
        from autotune.tuning import profiling

        with terminal.libraries_silenced(state := State.here()):
            found = profiling.profile(settings, state)
        summary = found.profile.as_json() | {"run_id": found.run_id, "trace": str(found.trace)}
        terminal.tell(lambda console: print_profile(found, console), summary, as_json)
