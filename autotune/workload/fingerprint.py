"""A hash of everything that decides a model's outputs."""

from collections.abc import Container
from typing import Any

import numpy as np
import torch

from autotune.storage import digest
from autotune.workload import usercode
from autotune.workload.models.source import Source

_WHERE_IT_CAME_FROM = {"name_or_path", "pretrained_cfg", "default_cfg"}
_NOTES_OF_TRAINING = {
    "problem_type",
    "transformers_version",
    "id2label",
    "label2id",
    "pretrained_model_args",
}


def model_fingerprint(source: Source) -> str:
    text = source.text and (source.text.tokenizer.to_str(), source.text.prompt)
    code = sorted(digest(file.read_bytes()) for file in source.code_files)
    return digest(_layers(source), code, text, source.settings)


def structure_fingerprint(source: Source, *context: Any) -> str | None:
    """Without what training changes: the weights, and counts such as a BatchNorm's.

    None for the user's own code, which may keep a learnt number anywhere.
    """
    if source.code_files:
        return None
    state = source.module.state_dict(keep_vars=True).values()
    learnt = {id(e) for e in state if torch.is_tensor(e) and (e.is_floating_point() or not e.ndim)}
    return digest(_without_notes([_layers(source, learnt), source.settings]), *context)


def _without_notes(settings: Any) -> Any:
    if isinstance(settings, list | tuple):
        return list(map(_without_notes, settings))
    if isinstance(settings, dict):
        return {key: each for key, each in settings.items() if key not in _NOTES_OF_TRAINING}
    return settings


def function_fingerprint(reference: str) -> str:
    """Its code, and what its file holds at the top, such as a table read from another file."""
    entry, name = usercode.split_reference(reference)
    code = sorted(digest(file.read_bytes()) for file in usercode.imported_by(entry)[0])
    held = getattr(usercode.load_function(reference), "__globals__", {})
    return digest(name, code, _plain({k: v for k, v in held.items() if not k.startswith("__")}))


def _layers(source: Source, only_shapes: Container[int] = ()) -> list[Any]:
    return [
        (name, type(layer).__qualname__, _attributes(layer, only_shapes))
        for name, layer in source.module.named_modules()
    ]


def _attributes(layer: torch.nn.Module, only_shapes: Container[int]) -> dict[str, Any]:
    """Weights and buffers, and plain settings such as a temperature read from a file."""
    public = {
        name: value
        for name, value in vars(layer).items()
        if not name.startswith("_") and name not in _WHERE_IT_CAME_FROM
    }
    tensors = [*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False)]
    return {
        name: (value.shape, value.dtype) if id(value) in only_shapes else _plain(value)
        for name, value in (public | dict(tensors)).items()
    }


def _plain(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        flat = value.detach().to_dense().reshape(-1).contiguous().view(torch.uint8)
        return digest(flat.numpy().data, list(value.shape))
    if isinstance(value, np.ndarray | np.generic):
        return digest(value.tobytes())
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items() if isinstance(key, str)}
    return value if isinstance(value, bool | int | float | str) else None
