"""The commands that add one trial to a search, or promote one."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from autotune.agent.allowed import Wish
from autotune.cli import terminal
from autotune.cli.display import Display
from autotune.cli.records import print_rows
from autotune.cli.summary import print_choice
from autotune.config import validate
from autotune.errors import InputError
from autotune.report.record import Record
from autotune.search import by_hand, dossier
from autotune.state import State


def try_recipe(settings: list[str], name: str | None, as_json: bool) -> None:
    wish, state = parse_wish(settings), State.here()
    found = dossier.load(state, name)
    with _display(found, state) as display:
        entry = by_hand.try_recipe(found, wish, state, display)
    print_rows([Record.read(state, found.config.name).row(entry)], as_json)


def promote(number: int, name: str | None, as_json: bool) -> None:
    state = State.here()
    found = dossier.load(state, name)
    with _display(found, state) as display:
        outcome = by_hand.promote(found, number, state, display)
    print_choice(outcome, terminal.console(sys.stderr if as_json else sys.stdout))
    if as_json:
        print(json.dumps(outcome.as_json()))


def parse_wish(settings: list[str]) -> Wish:
    values: dict[str, object] = {}
    for setting in settings:
        key, equals, value = setting.partition("=")
        if not equals or key in values:
            raise InputError(f"Give each setting once, as KEY=VALUE, not {setting!r}.")
        values[key] = list(filter(None, value.split(","))) if key == "options" else value
    return validate(Wish, values, "The recipe")


@contextmanager
def _display(found: dossier.Dossier, state: State) -> Iterator[Display]:
    state.create()
    with (
        terminal.libraries_to(state.log) as console,
        Display(console, by_hand.budget_for(found)) as display,
    ):
        yield display
