"""Narrower numbers for a whole module, or for all but the layers that mind them most."""

import copy
import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from autotune.compress.layers import Cast, widen
from autotune.compress.parts import Feed, Layer, hooked
from autotune.compress.rounding import rounded

FP16_HEADROOM = 4  # for rows that the sample lacks


def cast(module: nn.Module, dtype: torch.dtype, only: Collection[str] | None = None) -> nn.Module:
    if only is None:
        module.register_forward_pre_hook(Cast(dtype))
        return module.to(dtype)
    for layer in map(module.get_submodule, only):
        for name, weight in list(layer.named_parameters()):  # new ones, as another may share them
            setattr(layer, name, nn.Parameter(weight.to(dtype)))
        layer.register_forward_pre_hook(Cast(dtype))
        layer.register_forward_hook(widen)
    return module


@torch.no_grad()
def near_overflow(module: nn.Module, feeds: Sequence[Feed]) -> dict[str, bool]:
    """Whether fp16 is too narrow, for each layer that is called."""
    names = {layer: name for name, layer in module.named_modules() if isinstance(layer, Layer)}
    limit, found = torch.finfo(torch.float16).max / FP16_HEADROOM, dict[str, bool]()

    def watch(layer: Layer, inputs: Any, output: torch.Tensor) -> None:
        values = (inputs[0], output, *layer.parameters())
        near = any(each.numel() and each.abs().max() > limit for each in values)
        found[names[layer]] = near or found.get(names[layer], False)

    with hooked([layer.register_forward_hook(watch) for layer in names]):
        _outputs(module, feeds)
    return found


@torch.no_grad()
def sensitivities(module: nn.Module, feeds: Sequence[Feed], dtype: torch.dtype) -> dict[str, float]:
    """How far the outputs move when each layer alone is narrowed."""
    expected, found = _outputs(module, feeds), {}
    for name, overflows in near_overflow(module, feeds).items():
        with _narrowed(module.get_submodule(name), dtype):
            error = sum(map(_error, _outputs(module, feeds), expected))
        found[name] = (
            math.inf if math.isnan(error) or (overflows and dtype == torch.half) else error
        )
    return found


def most_sensitive(sensitivities: dict[str, float], share: float) -> list[str]:
    ranked = sorted(sensitivities, key=lambda name: -sensitivities[name])
    count = max(math.ceil(share * len(ranked)), sum(map(math.isinf, sensitivities.values())))
    if count >= len(ranked):
        raise ValueError("every layer would stay in fp32")
    return ranked[:count]


@contextmanager
def _narrowed(layer: Any, dtype: torch.dtype) -> Iterator[None]:
    before = layer.weight.detach().clone()
    if dtype == torch.int8:
        with rounded(layer, 8):
            yield
    else:
        layer.weight.copy_(before.to(dtype))
        hooks = [
            layer.register_forward_pre_hook(lambda _, inputs: inputs[0].to(dtype).to(before.dtype)),
            layer.register_forward_hook(lambda _, __, output: output.to(dtype).to(before.dtype)),
        ]
        with hooked(hooks):
            yield
    layer.weight.copy_(before)


def _outputs(module: nn.Module, feeds: Sequence[Feed]) -> list[torch.Tensor]:
    return [each.float() for feed in feeds for each in module(*copy.deepcopy(feed))]


def _error(found: torch.Tensor, expected: torch.Tensor) -> float:
    if found.shape != expected.shape:  # a box came or went
        return 1.0
    return float((found - expected).square().sum() / expected.square().sum().clamp(min=1e-30))
