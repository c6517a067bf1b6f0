"""The commands that search, or steer a search."""

import json
import sys
import time
from typing import TYPE_CHECKING, Annotated

import typer

from autotune.cli import options
from autotune.cli.exits import ended_after, exit_status
from autotune.errors import InputError, require_extra
from autotune.state import State

if TYPE_CHECKING:
    from autotune.agent.allowed import Wish
    from autotune.config import Config
    from autotune.tuning.budget import Budget

commands = typer.Typer()
_STARTED = time.monotonic()
OVERRUN_S = 8.0  # past the budget, for a tracking server or disk that hangs


@commands.command()
def search(
    config: options.ConfigFile = None,
    budget: options.BudgetText = "1h",
    model: options.Model = None,
    data: options.Data = None,
    unlabelled: options.Unlabelled = None,
    label: options.Label = None,
    inputs: options.Inputs = None,
    name: options.Name = None,
    objective: options.Objective = None,
    space: options.Space = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check everything and show the space, with no trial.")
    ] = False,
    unattended: Annotated[bool, typer.Option("--unattended", hidden=True)] = False,
    as_json: options.AsJson = False,
) -> None:
    """Search within the budget, and promote the best variant that passes the gate."""
    flags = {
        "model": model, "data": data, "unlabelled": unlabelled, "label": label, "inputs": inputs,
        "name": name, "objective": objective, "space": space,
    }  # fmt: skip
    with exit_status("Stopped. The same command resumes the search."):
        from autotune.config import load_config
        from autotune.tuning.budget import Budget, parse_duration

        clock = Budget(parse_duration(budget), _STARTED)
        settings = load_config(config, flags)
        if dry_run:
            _dry_run(settings, clock, as_json)
            return

        from autotune.api import run_search
        from autotune.cli import terminal

        state = State.here()
        with ended_after(clock.left_s + OVERRUN_S), terminal.progress(state, clock) as display:
            outcome = run_search(
                settings, clock, state, display, "daemon" if unattended else "search"
            )
        from autotune.report.summary import print_summary

        terminal.tell(lambda console: print_summary(outcome, console), outcome.as_json(), as_json)


def _dry_run(config: "Config", budget: "Budget", as_json: bool) -> None:
    from autotune.cli import terminal
    from autotune.report.tables import print_survey
    from autotune.tuning.survey import survey

    with terminal.progress(state := State.here(), budget) as display:
        found = survey(config, budget, state, display)
    summary = {"findings": found.findings(), "spaces": found.spaces()}
    terminal.tell(lambda console: print_survey(found, console), summary, as_json)


@commands.command("try")
def try_recipe(
    settings: Annotated[
        list[str], options.argument("Such as runtime=openvino quantization=static", "KEY=VALUE...")
    ],
    name: options.SearchOption = None,
    as_json: options.AsJson = False,
) -> None:
    """Build, time and score one recipe, as a trial of an earlier search."""
    with exit_status():
        from autotune.cli import terminal
        from autotune.report.record import Record
        from autotune.report.tables import trials_table
        from autotune.tuning import by_hand, dossier

        wish, state = parse_wish(settings), State.here()
        found = dossier.load(state, name)
        with terminal.progress(state, by_hand.budget_for(found)) as display:
            entry = by_hand.try_recipe(found, wish, state, display)
        rows = [Record.read(state, found.name).row(entry)]
        terminal.tell(lambda console: console.print(trials_table(rows)), {"trials": rows}, as_json)


def parse_wish(settings: list[str]) -> "Wish":
    from autotune.agent.allowed import Wish
    from autotune.config import validate

    values: dict[str, object] = {}
    for setting in settings:
        key, equals, value = setting.partition("=")
        if not equals or key in values:
            raise InputError(f"Give each setting once, as KEY=VALUE, not {setting!r}.")
        values[key] = list(filter(None, value.split(","))) if key == "options" else value
    return validate(Wish, values, "The recipe")


@commands.command()
def promote(
    trial: Annotated[str, options.argument("Its number in `autotune trials`, or `candidate`.")],
    name: options.SearchOption = None,
    as_json: options.AsJson = False,
) -> None:
    """Take one trial through the gate, where it need not beat the champion, or sign off `candidate`."""
    with exit_status():
        if trial == "candidate":
            _sign_off(name, as_json)
            return
        if not trial.isdecimal():
            raise InputError(f"Give a trial's number or `candidate`, not {trial!r}.")
        from autotune.cli import terminal
        from autotune.report.summary import print_choice
        from autotune.tuning import by_hand, dossier

        found = dossier.load(state := State.here(), name)
        with terminal.progress(state, by_hand.budget_for(found)) as display:
            outcome = by_hand.promote(found, int(trial), state, display)
        terminal.tell(lambda console: print_choice(outcome, console), outcome.as_json(), as_json)


def _sign_off(search_name: str | None, as_json: bool) -> None:
    from autotune.tracking import by_hand, store
    from autotune.tracking.registry import Registry
    from autotune.tuning import dossier

    state = State.here()
    name, _, kind = (search_name or dossier.load(state, None).name).partition("@")
    version = by_hand.sign_off(Registry(store.connect_existing(state), name, kind))
    unproven = " The gate could not prove its accuracy." * (version.tags["verdict"] != "passed")
    said = f"Version {version.number} of {name}, {version.provenance.recipe}, is the champion.{unproven}"
    print(said, file=sys.stderr if as_json else sys.stdout)
    if as_json:
        print(json.dumps({"promoted": True, "name": name, "version": version.number}))


@commands.command()
def mcp() -> None:
    """Serve these commands to a coding agent, over standard input and output."""
    with exit_status():
        require_extra("mcp", "mcp", needer="This command")
        from autotune.cli.mcp_server import server

    server.run()
