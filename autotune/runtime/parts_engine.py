"""Runs an eager module whose heavy submodules are served by another runtime."""

import importlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from . import torch_engine
from .cascade import Engine as AnyEngine
from .manifest import PARTS_FOLDER, Interface, Settings

# A nested value without its tensors: its structure, and its other leaves by position.
Layout = tuple[Any, dict[int, Any]]


def taken_apart(value: Any) -> tuple[list[torch.Tensor], Layout]:
    leaves, structure = tree_flatten(value)
    others = {at: each for at, each in enumerate(leaves) if not isinstance(each, torch.Tensor)}
    return [each for at, each in enumerate(leaves) if at not in others], (structure, others)


def put_together(tensors: Any, layout: Layout) -> Any:
    (structure, others), remaining = layout, iter(tensors)
    places = range(structure.num_leaves)
    return tree_unflatten(
        [others[at] if at in others else next(remaining) for at in places], structure
    )


class Engine(torch_engine.Engine):
    def load(self, folder: Path, settings: Settings) -> Any:
        module = torch_engine.load_module(folder)
        runtime = importlib.import_module(f".{settings.runtime}_engine", __package__)
        for name, layer in module.named_modules():
            if (part := folder / PARTS_FOLDER / name).exists() and name:
                interface = Interface.load(part)
                engine = runtime.Engine(part, replace(settings, streams=1), interface)
                layer.forward = _forward(layer.forward, engine, interface, *vars(layer)["layouts"])
        return module


def _forward(
    eager: Callable[..., Any], engine: AnyEngine, interface: Interface, takes: Layout, gives: Layout
) -> Callable[..., Any]:
    """A call unlike those that the part was built on stays eager."""
    dtypes = [getattr(torch, tensor.dtype) for tensor in interface.inputs]

    def forward(*arguments: Any, **keywords: Any) -> Any:
        tensors, layout = taken_apart((arguments, keywords))
        if layout != takes or not all(
            each.numel() and each.shape[:1] == tensors[0].shape[:1]
            and each.dtype == dtype and wanted.fits(each.shape[1:])
            for each, dtype, wanted in zip(tensors, dtypes, interface.inputs, strict=True)
        ):  # fmt: skip
            return eager(*arguments, **keywords)
        outputs = engine([each.contiguous().numpy() for each in tensors])
        return put_together(map(torch.from_numpy, outputs), gives)

    return forward
