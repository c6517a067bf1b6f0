"""`file.py:function` references, and the files and packages that such code needs."""

import ast
import importlib.util
import site
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from importlib import metadata
from pathlib import Path
from types import ModuleType
from typing import Any

from autotune.errors import InputError, as_input_error
from autotune.storage import digest


def split_reference(reference: str) -> tuple[Path, str]:
    file, _, function = reference.rpartition(":")
    return Path(file).resolve(), function


def load_function(reference: str) -> Callable[..., Any]:
    path, name = split_reference(reference)
    function = getattr(_import_file(path), name, None)
    if not callable(function):
        raise InputError(f"{path} has no function `{name}`.")
    return function


def call_function(reference: str) -> Any:
    """Call it with fixed seeds, so that the same code gives the same study."""
    import random

    import numpy as np
    import torch

    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    function = load_function(reference)
    with as_input_error(f"{reference} failed"):
        return function()


def _import_file(path: Path) -> ModuleType:
    if str(path.parent) not in sys.path:
        sys.path.insert(0, str(path.parent))
    for name in (path.stem, f"{path.stem}_{digest(path)}"):  # the second if the first is taken
        if name not in sys.modules:
            break
        if getattr(sys.modules[name], "__file__", None) == str(path):
            return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    with as_input_error(f"Importing {path} failed"):
        spec.loader.exec_module(module)
    return module


def user_modules() -> dict[ModuleType, Path]:
    """The imported modules that no installed package provides, with their files."""
    installed = (
        sysconfig.get_path("stdlib"),
        *site.getsitepackages(),
        *(each for each in sys.path if each.endswith(("site-packages", "dist-packages"))),
        str(Path(__file__).parents[1]) + "/",
    )
    files = {
        module: vars(module).get("__file__") or ""
        for name, module in list(sys.modules.items())
        if isinstance(module, ModuleType)
        and module.__name__ == name != "__main__"
        and not name.startswith("autotune_runtime_")  # of a model that was loaded earlier
    }
    return {
        module: Path(file)
        for module, file in files.items()
        if file.startswith("/") and file.endswith(".py") and not file.startswith(installed)
    }


def imported_by(entry: Path) -> tuple[set[Path], set[str]]:
    """The files beside `entry` that it imports, also inside functions, and the other modules."""
    files, others, pending = {entry}, set(), [entry]
    while pending:
        file = pending.pop()
        for level, dotted in _imports(file):
            folder = file.parents[level - 1] if level else entry.parent
            found = set(_module_files(folder, dotted.split(".")))
            if not found and not level:
                others.add(dotted.partition(".")[0])
            pending += found - files
            files |= found
    return files, others


def _imports(file: Path) -> Iterator[tuple[int, str]]:
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from ((0, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = f"{node.module}." if node.module else ""
            yield from ((node.level, package + alias.name) for alias in node.names)


def _module_files(folder: Path, names: list[str]) -> Iterator[Path]:
    for name in names:
        candidates = (folder / f"{name}.py", folder / name / "__init__.py")
        yield from (file for file in candidates if file.is_file())
        folder /= name


def distributions(modules: Iterable[str]) -> set[str]:
    """The installed packages that provide these top-level modules."""
    providers = metadata.packages_distributions()
    return {name for module in set(modules) - {"autotune"} for name in providers.get(module, [])}
