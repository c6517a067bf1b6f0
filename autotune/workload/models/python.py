"""`file.py:function` models."""

import inspect

import torch

from autotune.errors import InputError
from autotune.workload import usercode
from autotune.workload.models.source import Source


def load(name: str) -> Source:
    module = usercode.call_function(name)
    if not isinstance(module, torch.nn.Module):
        raise InputError(f"{name} must return an nn.Module, not {type(module).__name__}.")
    source = describe(module)
    entry, _ = usercode.split_reference(name)
    source.code_root = entry.parent
    files, source.imports = usercode.imported_by(entry)
    source.code_files |= files
    return source


def describe(module: torch.nn.Module) -> Source:
    if hasattr(module, "pretrained_cfg"):
        from autotune.workload.models import timm_hub

        source = timm_hub.describe(module)
    else:
        source = Source(module)
    if callable(transform := vars(module).get("transform")):
        source.transform = transform
    if isinstance(classes := vars(module).get("classes"), list | tuple):
        source.class_names = [[str(name)] for name in classes]
    parameters = [
        parameter
        for parameter in inspect.signature(module.forward).parameters.values()
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
    ]
    source.input_names = [parameter.name for parameter in parameters]
    source.required_inputs = sum(parameter.default is parameter.empty for parameter in parameters)
    source.code_files = set(usercode.user_modules().values())
    return source
