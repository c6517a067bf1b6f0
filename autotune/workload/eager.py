"""Writes a module as an eager artifact, which loads without autotune or the user's folder."""

import shutil
from pathlib import Path

import cloudpickle
import torch
from torch.nn.utils import parametrize

from autotune.errors import as_input_error
from autotune.runtime.manifest import TOKENIZER_FILE
from autotune.runtime.torch_engine import (
    CODE_FOLDER,
    ENVIRONMENT_FILE,
    MODULE_FILE,
    python_version,
)
from autotune.storage import write_json
from autotune.workload import adapters, usercode
from autotune.workload.models.source import Source


def save_module(module: torch.nn.Module, folder: Path) -> None:
    torch.save(module, folder / MODULE_FILE, pickle_module=cloudpickle)


def save_original(module: torch.nn.Module, source: Source, folder: Path) -> None:
    for layer in list(module.modules()):  # torch refuses to pickle these; folding changes nothing
        for name in list(getattr(layer, "parametrizations", ())):
            parametrize.remove_parametrizations(layer, name)
    # By value: loading then runs no top-level code, and two versions of one file do not clash.
    for code in (adapters, *usercode.user_modules()):
        cloudpickle.register_pickle_by_value(code)
    with as_input_error("The model cannot be pickled, which workers need"):
        save_module(module, folder)
    for file in source.code_files:
        if source.code_root and file.is_relative_to(source.code_root):
            copy = folder / CODE_FOLDER / file.relative_to(source.code_root)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
    libraries = {type(layer).__module__.partition(".")[0] for layer in module.modules()}
    packages = usercode.distributions(libraries | source.imports) | {"torch", "cloudpickle"}
    write_json(
        folder / ENVIRONMENT_FILE, {"python": python_version(), "packages": sorted(packages)}
    )


def save_tokenizer(source: Source, folder: Path) -> None:
    if source.text:
        source.text.tokenizer.save(str(folder / TOKENIZER_FILE), pretty=False)
