"""Quantization inside training: the forward pass rounds, and gradients pass straight through."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from autotune.compress.parts import Layer, hooked
from autotune.recipe import INT4_BLOCK


@contextmanager
def rounded(module: nn.Module, bits: int | None, saturates: bool = False) -> Iterator[None]:
    """Leaves the weights on the grid, so that a runtime's quantizer finds the same values.

    Where int8 `saturates`, each runtime has its own grid of half as many steps. Every other step
    of ours would round the same way to it, and scale the layer, so there the weights stay exact.
    """
    layers = [layer for layer in module.modules() if bits and isinstance(layer, Layer)]
    on_grid = [] if bits == 8 and saturates else layers
    for layer in on_grid:
        parametrize.register_parametrization(layer, "weight", _Int8() if bits == 8 else _Int4())
    # Beside int4 weights, activations have a scale a block and lose next to nothing.
    with hooked([each.register_forward_pre_hook(_round_inputs) for each in layers if bits == 8]):
        yield
    for layer in on_grid:
        parametrize.remove_parametrizations(layer, "weight")


class _Int8(nn.Module):
    """Symmetric, with a scale an output, which folding a BatchNorm into it keeps."""

    def forward(self, weight: torch.Tensor) -> torch.Tensor:
        rows = weight.detach().flatten(1)
        step = (rows.abs().amax(1, keepdim=True) / 127).clamp(min=1e-30)
        return _through(weight, (rows / step).round() * step)


class _Int4(nn.Module):
    def forward(self, weight: torch.Tensor) -> torch.Tensor:
        if weight.ndim > 2:  # runtimes leave convolutions in float
            return weight
        width = weight.shape[1]
        blocks = nn.functional.pad(weight.detach(), (0, -width % INT4_BLOCK))
        blocks = blocks.unflatten(1, (-1, INT4_BLOCK))
        on_grid = _spanning(blocks, blocks.aminmax(dim=2, keepdim=True), steps=15)
        return _through(weight, on_grid.flatten(1)[:, :width])


def _round_inputs(_: nn.Module, inputs: Any) -> torch.Tensor:
    values = inputs[0].detach().float()
    return _through(inputs[0], _spanning(values, values.aminmax(), steps=255))


def _spanning(values: torch.Tensor, ends: Sequence[torch.Tensor], steps: int) -> torch.Tensor:
    """On a grid between these ends that has zero on it."""
    low, high = ends[0].clamp(max=0), ends[1].clamp(min=0)
    step = ((high - low) / steps).clamp(min=1e-30)
    first = (low / step).round()
    return (values / step).round_().clamp_(first, first + steps).mul_(step)


def _through(exact: torch.Tensor, on_grid: torch.Tensor) -> torch.Tensor:
    """No sum, which token merging would take for the residual one."""
    return exact - (exact.detach() - on_grid.reshape(exact.shape).to(exact.dtype))
