"""Finds feed-forward neurons and inner convolution channels, from the autograd graph."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch_pruning
from torch import nn

from autotune.compress.parts import Feed, Layer, Part


@dataclass(frozen=True)
class Channels:
    """Channels that must change together."""

    producers: list[Layer]
    consumers: list[Layer]
    between: list[nn.Module]  # norms and the like
    graph: Any

    @property
    def width(self) -> int:
        return len(self.producers[0].weight)


def find_channels(root: nn.Module, example: Feed) -> Iterator[Channels]:
    with torch.enable_grad():
        graph = torch_pruning.DependencyGraph().build_dependency(
            root.requires_grad_(True), example_inputs=tuple(copy.deepcopy(example)), verbose=False
        )
    seen: set[nn.Module] = set()
    for layer in root.modules():
        if _is_dense(layer) and layer not in seen and layer in graph.module2node:
            found = Channels(*_coupled(graph, layer), graph)
            seen.update(found.producers)
            yield found


def find_widths(root: nn.Module, example: Feed) -> Iterator[Part]:
    for each in find_channels(root, example):
        [consumer, *others] = each.consumers or each.producers
        if (
            not others
            and consumer not in each.producers
            and not consumer.weight.shape[1] % each.width
        ):
            way = partial(keep_outputs, [*each.producers, *each.between], each.graph, each.width)
            yield Part(each.producers, consumer, each.width, [way])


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
