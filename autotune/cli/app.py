"""The commands. Each imports what it needs when it runs, so that help and errors come quickly."""

import json
import signal
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from autotune import __version__
from autotune.errors import InputError, summarise
from autotune.state import State

_STARTED = time.monotonic()
OVERRUN_S = 8.0  # past the budget, for a tracking server or disk that hangs

app = typer.Typer(
    help="Find the fastest variant of a PyTorch model that keeps its accuracy on this hardware.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _option(text: str) -> typer.models.OptionInfo:
    return typer.Option(help=text, show_default=False)


def _print_version(asked: bool) -> None:
    if asked:
        print(__version__)
        raise typer.Exit


@app.callback()
def _main(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


@app.command()
def search(
    config: Annotated[
        Path | None, typer.Argument(help="Default: ./autotune.yaml", show_default=False)
    ] = None,
    budget: Annotated[str, typer.Option(help="Wall-clock time: 90s, 10m, 4h, 1h30m.")] = "1h",
    model: Annotated[str | None, _option("hf:ID_OR_FOLDER, timm:NAME or file.py:function.")] = None,
    data: Annotated[str | None, _option("A table, image folder, .npz or file.py:function.")] = None,
    unlabelled: Annotated[
        str | None, _option("More inputs, so that the gate gets every label.")
    ] = None,
    label: Annotated[str | None, _option("The column or array that holds the labels.")] = None,
    inputs: Annotated[str | None, _option("The column that holds the input.")] = None,
    name: Annotated[str | None, _option("Of the experiment and the registered model.")] = None,
    objective: Annotated[str | None, _option("latency (default), throughput or memory.")] = None,
    space: Annotated[str | None, _option("default, quick, lossless or a .yaml file.")] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the result as one JSON object.")
    ] = False,
) -> None:
    """Search within the budget, and promote the best variant that passes the gate."""
    flags = {
        "model": model, "data": data, "unlabelled": unlabelled, "label": label, "inputs": inputs,
        "name": name, "objective": objective, "space": space,
    }  # fmt: skip
    with _exit_status("Stopped. The same command resumes the search."):
        from autotune.config import load_config
        from autotune.search.budget import Budget, parse_duration

        clock = Budget(parse_duration(budget), _STARTED)
        settings = load_config(
            config, {key: value for key, value in flags.items() if value is not None}
        )

        from autotune.cli import terminal
        from autotune.cli.display import Display
        from autotune.search.preparation import begin

        state = State.here()
        state.create()
        with (
            _ended_after(clock.left_s + OVERRUN_S),
            terminal.libraries_to(state.log) as console,
            Display(console, clock) as display,
            begin(settings, clock, state) as preparation,
        ):
            display.phase("loading the model and data, and running the original")
            from autotune.cli.summary import print_summary
            from autotune.search.run import search

            outcome = search(preparation, display)
        print_summary(outcome, terminal.console(sys.stderr if as_json else sys.stdout))
        if as_json:
            print(json.dumps(outcome.as_json()))


@app.command()
def pull(
    model: Annotated[
        str, typer.Argument(metavar="NAME[@ALIAS]", help="The alias defaults to champion.")
    ],
    to: Annotated[Path, _option("A new or empty folder, or one that holds an earlier pull.")],
) -> None:
    """Copy a registered model to a folder that mlflow.pyfunc.load_model reads."""
    with _exit_status():
        from autotune.tracking import store
        from autotune.tracking.registry import Registry

        name, _, alias = model.removeprefix("models:/").partition("@")
        state = State.here()
        store.require_existing(state)
        version = Registry(store.connect(state), name).pull(alias or "champion", to.resolve())
        print(f"Pulled version {version} of {name} to {to}")


@app.command()
def ui(port: Annotated[int, typer.Option(min=1, max=65535, help="On 127.0.0.1.")] = 5000) -> None:
    """Open the MLflow UI on this folder's searches."""
    with _exit_status():
        from autotune.tracking import store

        state = State.here()
        store.require_existing(state)
        if address := store.server_address():
            print(f"The MLflow UI is at {address}")
            return
        print(f"The MLflow UI is starting at http://127.0.0.1:{port}. Ctrl-C stops it.", flush=True)
        store.become_ui(state, port)


@contextmanager
def _exit_status(when_stopped: str = "Stopped.") -> Iterator[None]:
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, _interrupt)
    try:
        yield
    except InputError as error:
        _leave(f"Error: {error}", 2)
    except KeyboardInterrupt:
        _leave(when_stopped, 1)
    except (Exception, _Overrun) as error:
        details = ""
        if (log := State.here().log).exists():
            with log.open("a") as file:
                traceback.print_exc(file=file)
            details = f"\nDetails are in {log}"
        _leave(f"Error: {summarise(error)}{details}", 1)


def _interrupt(*_: object) -> NoReturn:
    for stop in (signal.SIGINT, signal.SIGTERM):  # a second one would cut the clean-up short
        signal.signal(stop, signal.SIG_IGN)
    raise KeyboardInterrupt


def _leave(message: str, status: int) -> NoReturn:
    print(message, file=sys.stderr)
    raise typer.Exit(status)


class _Overrun(BaseException):
    """Not an Exception, which libraries would catch and retry."""


@contextmanager
def _ended_after(seconds: float) -> Iterator[None]:
    def overrun(*_: object) -> NoReturn:
        raise _Overrun("the budget ran out while waiting for MLflow, Ray or the disk")

    signal.signal(signal.SIGALRM, overrun)
    signal.setitimer(signal.ITIMER_REAL, max(seconds, 1))
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
