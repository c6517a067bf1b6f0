"""The commands. Each imports what it needs when it runs, so that help and errors come quickly."""

from typing import Annotated

import typer

from autotune import __version__
from autotune.cli import looking, operating, searching, shipping, starting

app = typer.Typer(
    help="Find the fastest variant of a PyTorch model that keeps its accuracy on this hardware.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for group in (starting, searching, looking, shipping, operating):
    app.add_typer(group.commands)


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
