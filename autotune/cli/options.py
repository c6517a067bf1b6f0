"""The arguments that several commands share."""

from pathlib import Path
from typing import Annotated

import typer


def option(text: str) -> typer.models.OptionInfo:
    return typer.Option(help=text, show_default=False)


def argument(text: str, metavar: str | None = None) -> typer.models.ArgumentInfo:
    return typer.Argument(help=text, metavar=metavar, show_default=False)


_LATEST = "The search's name. Default: the latest in this folder."
ConfigFile = Annotated[Path | None, argument("Default: ./autotune.yaml")]
BudgetText = Annotated[str, typer.Option(help="Wall-clock time: 90s, 10m, 4h, 1h30m.")]
MODEL = option(
    "hf:ID_OR_FOLDER, timm:NAME, file.py:function, an MLflow URI, a .pt2 or an .onnx file."
)
DATA = option("A table, image folder, .txt, .npz, COCO .json or file.py:function.")
Model = Annotated[str | None, MODEL]
Data = Annotated[str | None, DATA]
Unlabelled = Annotated[str | None, option("More inputs, so that the gate gets every label.")]
Label = Annotated[str | None, option("The column or array that holds the labels.")]
Inputs = Annotated[list[str] | None, option("The column that holds the input. Twice for a pair.")]
Name = Annotated[str | None, option("Of the experiment and the registered model.")]
Objective = Annotated[str | None, option("latency (default), throughput or memory.")]
Space = Annotated[str | None, option("default, quick, lossless or a .yaml file.")]
Search = Annotated[str | None, argument(_LATEST)]
SearchOption = Annotated[str | None, option(_LATEST)]
Registered = Annotated[str, argument("The alias defaults to champion.", "NAME[@ALIAS]")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]


def name_and_alias(model: str) -> tuple[str, str]:
    name, _, alias = model.removeprefix("models:/").partition("@")
    return name, alias or "champion"
