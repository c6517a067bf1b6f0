"""Writes the original as an artifact, which loads without autotune or the user's folder."""

import contextlib
import pickle
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path

import cloudpickle
import torch
from torch.nn.utils import parametrize

from autotune.errors import as_input_error
from autotune.runtime.manifest import FUNCTIONS_FOLDER, TOKENIZER_FILE
from autotune.runtime.pickles import CODE_FOLDER, ENVIRONMENT_FILE, python_version
from autotune.runtime.torch_engine import MODULE_FILE
from autotune.storage import write_json
from autotune.workload import adapters, usercode
from autotune.workload.models.source import Source


def save_module(module: torch.nn.Module, folder: Path) -> None:
    torch.save(module, folder / MODULE_FILE, pickle_module=cloudpickle)


def save_original(module: torch.nn.Module, source: Source, folder: Path) -> None:
    if source.onnx_file:
        _save_graph(source.onnx_file, folder)
        return
    for layer in list(module.modules()):  # torch refuses to pickle these; folding changes nothing
        for name in list(getattr(layer, "parametrizations", ())):
            parametrize.remove_parametrizations(layer, name)
    _pickle_by_value()
    with as_input_error("The model cannot be pickled, which workers need"):
        save_module(module, folder)
    if source.code_root:
        copy_code(source.code_files, source.code_root, folder / CODE_FOLDER)
    libraries = {type(layer).__module__.partition(".")[0] for layer in module.modules()}
    _save_environment(libraries | source.imports | {"torch"}, folder)


def save_tokenizer(source: Source, folder: Path) -> None:
    if source.text:
        source.text.tokenizer.save(str(folder / TOKENIZER_FILE), pretty=False)


def save_functions(references: Mapping[str, str], artifact: Path) -> None:
    """The user's `preprocess` and `postprocess`."""
    if not references:
        return
    folder, imports = artifact / FUNCTIONS_FOLDER, set()
    folder.mkdir()
    for name, reference in references.items():
        function = usercode.load_function(reference)
        _pickle_by_value()
        with as_input_error(f"{reference} cannot be pickled, which serving needs"):
            (folder / f"{name}.pickle").write_bytes(cloudpickle.dumps(function))
        entry, _ = usercode.split_reference(reference)
        files, modules = usercode.imported_by(entry)
        copy_code(files, entry.parent, folder / CODE_FOLDER)
        imports |= modules
    _save_environment(imports, folder)


def save_transform(source: Source, file: Path) -> None:
    """Only `autotune predict` reads it, and says so if it is missing."""
    if source.transform and not source.preprocess:
        _pickle_by_value()
        with contextlib.suppress(pickle.PicklingError, TypeError):
            file.write_bytes(cloudpickle.dumps(source.transform))


def _pickle_by_value() -> None:
    """Loading then runs no top-level code, and two versions of one file do not clash."""
    for code in (adapters, *usercode.user_modules()):
        cloudpickle.register_pickle_by_value(code)


def copy_code(files: Iterable[Path], root: Path, folder: Path) -> None:
    for file in files:
        if file.is_relative_to(root):
            copy = folder / file.relative_to(root)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)


def _save_environment(modules: set[str], folder: Path) -> None:
    packages = sorted(usercode.distributions(modules) | {"cloudpickle"})
    write_json(folder / ENVIRONMENT_FILE, {"python": python_version(), "packages": packages})


def _save_graph(file: Path, folder: Path) -> None:
    import onnx_ir
    from onnx_ir.passes.common import RemoveInitializersFromInputsPass

    from autotune.runtime.onnxruntime_engine import MODEL_FILE

    model = RemoveInitializersFromInputsPass()(onnx_ir.load(file)).model
    model.ir_version = max(model.ir_version, 4)  # before which weights had to be inputs
    onnx_ir.save(model, folder / MODEL_FILE, external_data=f"{MODEL_FILE}.data")
