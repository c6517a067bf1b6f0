"""Structured pruning of hidden widths: feed-forward neurons and inner convolution channels."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch_pruning
from torch import nn

Layer = nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d
Feed = Sequence[torch.Tensor]

# Layers that treat each channel on its own, and so survive losing some.
_CHANNELWISE = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.PReLU)
KERNEL_WIDTH = 16  # vector kernels waste the rest of a partly filled block
MAX_SAMPLES_A_BATCH = 4096
RIDGE = 1e-4


@dataclass
class _Hidden:
    """Channels that one layer makes and one other layer reads."""

    producer: Layer
    consumer: Layer

    def __post_init__(self) -> None:
        self.width = len(self.producer.weight)
        # Second moments of the channels and of a constant, which stands for the bias.
        self.moments = torch.zeros(self.width + 1, self.width + 1)

    def observe(self, _: nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        values = inputs[0]
        if isinstance(self.producer, nn.Linear):
            samples = values.reshape(-1, self.width)
        else:
            samples = values.reshape(len(values), self.width, -1).transpose(1, 2).flatten(0, 1)
        samples = samples[torch.randperm(len(samples))[:MAX_SAMPLES_A_BATCH]].float()
        samples = nn.functional.pad(samples, (0, 1), value=1.0)
        self.moments += samples.T @ samples

    @property
    def outgoing(self) -> torch.Tensor:
        """The consumer's weights as (outputs, channels, positions)."""
        return self.consumer.weight.detach().reshape(len(self.consumer.weight), self.width, -1)


def prune(module: nn.Module, ratio: float, example: Feed, calibration: Sequence[Feed]) -> nn.Module:
    """Remove `ratio` of each hidden width, and fold what was removed into what stays."""
    torch.manual_seed(0)
    module.requires_grad_(True)  # dependencies are read from the autograd graph
    graph = torch_pruning.DependencyGraph().build_dependency(
        module, example_inputs=tuple(tensor.clone() for tensor in example), verbose=False
    )
    hiddens = [found for layer in module.modules() if (found := _hidden_after(layer, graph))]
    hooks = [hidden.consumer.register_forward_pre_hook(hidden.observe) for hidden in hiddens]
    with torch.no_grad():
        for feed in calibration:
            module(*feed)
        for hook in hooks:
            hook.remove()
        cut = [_cut(hidden, ratio, graph, module, example) for hidden in hiddens]
    if not any(cut):
        raise ValueError("the model has no hidden width that can be pruned")
    return module


def _is_dense(layer: Any) -> bool:
    return isinstance(layer, Layer) and getattr(layer, "groups", 1) == 1


def _group(graph: Any, producer: nn.Module, channels: list[int]) -> Any:
    prune_outputs = graph.get_pruner_of_module(producer).prune_out_channels
    return graph.get_pruning_group(producer, prune_outputs, channels)


def _hidden_after(layer: Any, graph: Any) -> _Hidden | None:
    if not _is_dense(layer) or layer not in graph.module2node:
        return None
    consumers = []
    for dependency, _ in _group(graph, layer, [0]):
        other = dependency.target.module
        if other is layer and graph.is_out_channel_pruning_fn(dependency.handler):
            continue
        if isinstance(other, nn.Parameter):
            return None
        if _is_dense(other) and not graph.is_out_channel_pruning_fn(dependency.handler):
            consumers.append(other)
        elif not isinstance(other, _CHANNELWISE) and next(other.parameters(), None) is not None:
            return None
    if len(consumers) != 1 or consumers[0] is layer:
        return None
    read, made = consumers[0].weight.shape[1], len(layer.weight)
    flattened = not isinstance(layer, nn.Linear) and isinstance(consumers[0], nn.Linear)
    return (
        _Hidden(layer, consumers[0]) if read == made or (flattened and read % made == 0) else None
    )


def _cut(hidden: _Hidden, ratio: float, graph: Any, module: nn.Module, example: Feed) -> bool:
    block = KERNEL_WIDTH if hidden.width * ratio >= KERNEL_WIDTH else 1
    width = max(block, round(hidden.width * (1 - ratio) / block) * block)
    if width >= hidden.width or not hidden.moments.any():
        return False
    damage = hidden.moments.diagonal()[:-1] * hidden.outgoing.square().sum(dim=(0, 2))
    order = damage.argsort(descending=True)
    kept, removed = order[:width].sort().values, order[width:]
    weight, shift = _repair(hidden, kept, removed)

    group = _group(graph, hidden.producer, removed.tolist())
    touched = {dependency.target.module for dependency, _ in group}
    before = {layer: {k: copy.copy(v) for k, v in vars(layer).items()} for layer in touched}
    shapes = [output.shape for output in module(*(tensor.clone() for tensor in example))]
    try:
        group.prune()
        consumer = hidden.consumer
        consumer.weight.copy_(weight.reshape(consumer.weight.shape))
        consumer.bias = nn.Parameter(shift if consumer.bias is None else consumer.bias + shift)
        if shapes == [output.shape for output in module(*(tensor.clone() for tensor in example))]:
            return True
    except (RuntimeError, ValueError, IndexError, AssertionError):
        pass  # the model's code fixes this width, as a reshape into heads does
    for layer, attributes in before.items():
        vars(layer).update(attributes)
    return False


def _repair(
    hidden: _Hidden, kept: torch.Tensor, removed: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The consumer's new weights and bias shift: removed channels, regressed on the others."""
    basis = torch.cat([kept, torch.tensor([hidden.width])])
    moments = hidden.moments.double()
    gram = moments[basis][:, basis]
    gram += RIDGE * torch.diag(gram.diagonal() + gram.diagonal().mean())
    mixture = torch.linalg.solve(gram, moments[basis][:, removed]).to(hidden.outgoing.dtype)
    folded = torch.einsum("orp,kr->okp", hidden.outgoing[:, removed], mixture)
    return hidden.outgoing[:, kept] + folded[:, :-1], folded[:, -1].sum(dim=1)
