"""Finds feed-forward neurons and inner convolution channels, from the autograd graph."""

import copy
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch_pruning
from torch import nn

from autotune.compress.parts import Feed, Layer, Part


def find_widths(root: nn.Module, example: Feed) -> Iterator[Part]:
    with torch.enable_grad():
        graph = torch_pruning.DependencyGraph().build_dependency(
            root.requires_grad_(True), example_inputs=tuple(copy.deepcopy(example)), verbose=False
        )
    seen: set[nn.Module] = set()
    for layer in root.modules():
        if not _is_dense(layer) or layer in seen or layer not in graph.module2node:
            continue
        producers, consumers, others = _coupled(graph, layer)
        seen.update(producers)
        if len(consumers) == 1 and consumers[0] not in producers:
            width = len(producers[0].weight)
            if consumers[0].weight.shape[1] % width == 0:
                way = partial(keep_outputs, [*producers, *others], graph, width)
                yield Part(producers, consumers[0], width, [way])


def _is_dense(layer: Any) -> bool:
    return isinstance(layer, Layer) and getattr(layer, "groups", 1) == 1


def _coupled(graph: Any, layer: nn.Module) -> tuple[list[Layer], list[Layer], list[nn.Module]]:
    """The layers that make these channels, those that read them, and those in between."""
    made: dict[Any, None] = {}
    read: dict[Any, None] = {}
    prune_outputs = graph.get_pruner_of_module(layer).prune_out_channels
    for dependency, _ in graph.get_pruning_group(layer, prune_outputs, [0]):
        other = dependency.target.module
        makes = graph.is_out_channel_pruning_fn(dependency.handler) or not _is_dense(other)
        if isinstance(other, nn.Module) and other.state_dict():
            (made if makes else read)[other] = None
    return list(filter(_is_dense, made)), list(read), [m for m in made if not _is_dense(m)]


def keep_outputs(layers: list[nn.Module], graph: Any, width: int, kept: torch.Tensor) -> None:
    removed = sorted(set(range(width)) - set(kept.tolist()))
    for layer in layers:
        graph.get_pruner_of_module(layer).prune_out_channels(layer, removed)
