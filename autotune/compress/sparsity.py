"""Unstructured pruning: the smallest weights become zeros, and tensors keep their shapes."""

import torch
from torch import nn

from autotune.compress.parts import Layer

SPARSE_TILE = 64  # which the sides of a layer must be multiples of for 2:4 kernels


@torch.no_grad()
def zero_smallest(module: nn.Module, share: float) -> nn.Module:
    """In each output's own weights, so that none falls silent."""
    for layer in module.modules():
        if isinstance(layer, Layer):
            _zero(layer, layer.weight.flatten(1), int(share * layer.weight[0].numel()))
    return module


@torch.no_grad()
def two_of_four(module: nn.Module) -> nn.Module:
    """The engine packs the layers that this marks."""
    layers = [each for each in module.modules() if type(each) is nn.Linear]
    layers = [each for each in layers if not any(side % SPARSE_TILE for side in each.weight.shape)]
    if not layers:
        raise ValueError("the model has no linear layer of a shape that 2:4 kernels take")
    for layer in layers:
        _zero(layer, layer.weight.reshape(-1, 4), 2)
        vars(layer)["two_of_four"] = True
    return module


def _zero(layer: Layer, groups: torch.Tensor, count: int) -> None:
    smallest = groups.abs().argsort(dim=1)[:, :count]
    # A new tensor, since an embedding table may share the old one.
    layer.weight = nn.Parameter(groups.scatter(1, smallest, 0).reshape(layer.weight.shape))
