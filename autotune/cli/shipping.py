"""The commands that take a registered model to work."""

import contextlib
import signal
import time
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from autotune.cli import options
from autotune.cli.exits import exit_status
from autotune.errors import require_extra
from autotune.state import State

if TYPE_CHECKING:
    from autotune.tracking.registry import Registry

commands = typer.Typer()
TELL_EVERY_S = 10


class Layout(StrEnum):
    mlflow = "mlflow"
    triton = "triton"


def _opened(model: str) -> tuple["Registry", str]:
    from autotune.tracking import store
    from autotune.tracking.registry import Registry

    name, alias = options.name_and_alias(model)
    return Registry(store.connect_existing(State.here()), name), alias


@commands.command()
def pull(
    model: options.Registered,
    to: Annotated[
        Path, options.option("A new or empty folder, or one that holds an earlier pull.")
    ],
    layout: Annotated[
        Layout, typer.Option("--format", help="With triton, --to is a model repository.")
    ] = Layout.mlflow,
) -> None:
    """Copy a registered model to a folder, for mlflow.pyfunc.load_model or for Triton."""
    with exit_status():
        from autotune.serving import pull

        registry, alias = _opened(model)
        write = pull.pull_for_triton if layout is Layout.triton else pull.pull
        write(registry, version := registry.required(alias), to.resolve())
        print(f"Pulled version {version.number} of {registry.name} to {to}")


@commands.command()
def predict(
    model: options.Registered,
    data: Annotated[Path, options.option("A table, a .txt or .npz file, or a folder of images.")],
    out: Annotated[
        Path, options.option("A .parquet, .csv or .jsonl file, with the rows in order.")
    ],
    inputs: options.Inputs = None,
    as_json: options.AsJson = False,
) -> None:
    """Run a registered model over a file, on every core or GPU."""
    with exit_status():
        from autotune.cli import terminal
        from autotune.serving import predict

        registry, alias = _opened(model)
        version, told_at = registry.required(alias), time.monotonic()
        with terminal.libraries_silenced(State.here()) as errors:

            def on_rows(rows: int) -> None:
                nonlocal told_at
                if time.monotonic() > told_at + TELL_EVERY_S:
                    told_at = time.monotonic()
                    errors.print(f"{rows:,} rows")

            done = predict.predict(registry, version, data.absolute(), out, inputs, on_rows)
        said = f"Wrote {done.rows:,} rows to {out} in {done.seconds:.0f} s, with version {version.number}."
        terminal.tell(
            lambda console: console.print(said), vars(done) | {"version": version.number}, as_json
        )


@commands.command()
def serve(
    model: options.Registered,
    host: Annotated[str, typer.Option(help="There is no login.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535)] = 8000,
    replicas: Annotated[int, typer.Option(min=1, help="Copies of the model.")] = 1,
) -> None:
    """Serve an alias over HTTP with Ray Serve, and follow it when it moves."""
    with exit_status():
        require_extra("serve", "opencensus", needer="This command")
        from autotune.cli import terminal
        from autotune.serving.http import serving

        (registry, alias), state = _opened(model), State.here()
        with (
            terminal.libraries_silenced(state) as errors,
            serving(registry, alias, state, (host, port), replicas),
            contextlib.suppress(KeyboardInterrupt),
        ):
            errors.print(f"Serving {registry.name}@{alias} at http://{host}:{port}/invocations")
            while True:
                signal.pause()


@commands.command()
def rollback(
    model: Annotated[
        str | None, options.argument("Default: the latest search's.", "NAME[@champion-KIND]")
    ] = None,
) -> None:
    """Make `previous` the champion again. The daemon leaves it so until the source changes."""
    with exit_status():
        from autotune.errors import InputError
        from autotune.tracking.by_hand import roll_back
        from autotune.tracking.registry import Registry
        from autotune.tuning import dossier

        registry, alias = _opened(model or dossier.load(State.here(), None).config.name)
        champion, _, kind = alias.partition("-")
        if champion != "champion":
            raise InputError(f"Only a champion can be rolled back, not {alias}.")
        for moved, version in roll_back(Registry(registry.client, registry.name, kind)).items():
            print(
                f"{registry.name}@{moved} is version {version.number} again, {version.provenance.recipe}."
            )
