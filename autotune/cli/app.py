"""The commands. Each imports what it needs when it runs, so that help and errors come quickly."""

import json
import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from autotune import __version__
from autotune.cli.exits import ended_after, exit_status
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


ConfigFile = Annotated[
    Path | None, typer.Argument(help="Default: ./autotune.yaml", show_default=False)
]
Model = Annotated[
    str | None,
    _option(
        "hf:ID_OR_FOLDER, timm:NAME, file.py:function, an MLflow URI, a .pt2 or an .onnx file."
    ),
]
Data = Annotated[
    str | None, _option("A table, image folder, .txt, .npz, COCO .json or file.py:function.")
]
Label = Annotated[str | None, _option("The column or array that holds the labels.")]
Inputs = Annotated[list[str] | None, _option("The column that holds the input. Twice for a pair.")]
_LATEST = "The search's name. Default: the latest in this folder."
Search = Annotated[str | None, typer.Argument(help=_LATEST, show_default=False)]
SearchOption = Annotated[str | None, _option(_LATEST)]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]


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
    config: ConfigFile = None,
    budget: Annotated[str, typer.Option(help="Wall-clock time: 90s, 10m, 4h, 1h30m.")] = "1h",
    model: Model = None,
    data: Data = None,
    unlabelled: Annotated[
        str | None, _option("More inputs, so that the gate gets every label.")
    ] = None,
    label: Label = None,
    inputs: Inputs = None,
    name: Annotated[str | None, _option("Of the experiment and the registered model.")] = None,
    objective: Annotated[str | None, _option("latency (default), throughput or memory.")] = None,
    space: Annotated[str | None, _option("default, quick, lossless or a .yaml file.")] = None,
    as_json: AsJson = False,
) -> None:
    """Search within the budget, and promote the best variant that passes the gate."""
    flags = {
        "model": model, "data": data, "unlabelled": unlabelled, "label": label, "inputs": inputs,
        "name": name, "objective": objective, "space": space,
    }  # fmt: skip
    with exit_status("Stopped. The same command resumes the search."):
        from autotune.config import load_config
        from autotune.search.budget import Budget, parse_duration

        clock = Budget(parse_duration(budget), _STARTED)
        settings = load_config(config, flags)

        from autotune.cli import terminal
        from autotune.cli.display import Display
        from autotune.search.preparation import begin

        state = State.here()
        state.create()
        with (
            ended_after(clock.left_s + OVERRUN_S),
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
def profile(
    config: ConfigFile = None,
    model: Model = None,
    data: Data = None,
    label: Label = None,
    inputs: Inputs = None,
    as_json: AsJson = False,
) -> None:
    """Show where the original's time goes, and the most that a faster model can give."""
    with exit_status():
        from autotune.config import load_config

        flags = {"model": model, "data": data, "label": label, "inputs": inputs}
        settings = load_config(config, flags)

        from autotune.cli import terminal
        from autotune.cli.profile import print_profile
        from autotune.search import profiling

        state = State.here()
        state.create()
        with terminal.libraries_to(state.log):
            found = profiling.profile(settings, state)
        print_profile(found, terminal.console(sys.stderr if as_json else sys.stdout))
        if as_json:
            print(
                json.dumps(
                    found.profile.as_json() | {"run_id": found.run_id, "trace": str(found.trace)}
                )
            )


@app.command()
def status(name: Search = None, as_json: AsJson = False) -> None:
    """Show whether a search runs, and what leads it."""
    with exit_status():
        from autotune.cli import records

        records.print_status(name, as_json)


@app.command()
def trials(name: Search = None, as_json: AsJson = False) -> None:
    """List a search's trials, each with the reason that it ran."""
    with exit_status():
        from autotune.cli import records

        records.print_trials(name, as_json)


@app.command()
def explain(name: Search = None, as_json: AsJson = False) -> None:
    """Tell what was tried, what was ruled out, and what more data or budget would buy."""
    with exit_status():
        from autotune.cli import records

        records.print_explanation(name, as_json)


@app.command("try")
def try_recipe(
    settings: Annotated[
        list[str],
        typer.Argument(metavar="KEY=VALUE...", help="Such as runtime=openvino quantization=static"),
    ],
    name: SearchOption = None,
    as_json: AsJson = False,
) -> None:
    """Build, time and score one recipe, as a trial of an earlier search."""
    with exit_status():
        from autotune.cli import by_hand

        by_hand.try_recipe(settings, name, as_json)


@app.command()
def promote(
    trial: Annotated[int, typer.Argument(min=0, help="Its number in `autotune trials`.")],
    name: SearchOption = None,
    as_json: AsJson = False,
) -> None:
    """Take one trial through the gate. It need not beat the champion."""
    with exit_status():
        from autotune.cli import by_hand

        by_hand.promote(trial, name, as_json)


@app.command()
def mcp() -> None:
    """Serve these commands to a coding agent, over standard input and output."""
    with exit_status():
        from autotune.errors import require_extra

        require_extra("mcp", "mcp", needer="This command")
        from autotune.cli.mcp_server import server

    server.run()


@app.command()
def pull(
    model: Annotated[
        str, typer.Argument(metavar="NAME[@ALIAS]", help="The alias defaults to champion.")
    ],
    to: Annotated[Path, _option("A new or empty folder, or one that holds an earlier pull.")],
) -> None:
    """Copy a registered model to a folder that mlflow.pyfunc.load_model reads."""
    with exit_status():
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
    with exit_status():
        from autotune.tracking import store

        state = State.here()
        store.require_existing(state)
        if address := store.server_address():
            print(f"The MLflow UI is at {address}")
            return
        print(f"The MLflow UI is starting at http://127.0.0.1:{port}. Ctrl-C stops it.", flush=True)
        store.become_ui(state, port)
