"""A live module from the Python API, on its way from the caller's process to a sandbox."""

import contextlib
import io
import re
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any, BinaryIO

import cloudpickle
import torch

from autotune.storage import digest
from autotune.workload import usercode
from autotune.workload.models import python
from autotune.workload.models.source import Source

_PICKLERS_OWN_ID = re.compile(rb"[0-9a-f]{32}")  # which differs in each process


def save(module: torch.nn.Module, file: BinaryIO) -> None:
    """The caller's classes and hooks have no file whose change would show, so their code is hashed."""
    imports: set[str] = set()

    class Noting(cloudpickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            if isinstance(value, ModuleType | type | FunctionType):
                origin = value.__name__ if isinstance(value, ModuleType) else value.__module__
                imports.add(str(origin).partition(".")[0])
            return super().reducer_override(value)

    layers = list(module.modules())
    code: list[Any] = list(dict.fromkeys(map(type, layers)))
    for layer in layers:
        held = [
            *vars(layer).values(),
            *layer._forward_pre_hooks.values(),
            *layer._forward_hooks.values(),
        ]
        code += [each for each in held if isinstance(each, FunctionType)]
    with _users_code_by_value():
        Noting(pickled := io.BytesIO()).dump(code)
        hashed = digest(_PICKLERS_OWN_ID.sub(b"", pickled.getvalue()))
        torch.save((module, hashed, imports), file, pickle_module=cloudpickle)


def load(name: str) -> Source:
    module, hashed, imports = torch.load(name, "cpu", weights_only=False)
    source = python.describe(module)
    source.settings, source.imports = [source.settings, hashed], imports
    return source


@contextlib.contextmanager
def _users_code_by_value() -> Iterator[None]:
    already = cloudpickle.list_registry_pickle_by_value()
    modules = [each for each in usercode.user_modules() if each.__name__ not in already]
    for each in modules:
        cloudpickle.register_pickle_by_value(each)
    try:
        yield
    finally:
        for each in modules:
            cloudpickle.unregister_pickle_by_value(each)
