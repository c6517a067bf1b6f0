"""A width that pruning can narrow, and the proof that the model's code allows it."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from autotune.compress.layers import Constant
from autotune.workload.adapters import flatten

Layer = nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d
Feed = Sequence[torch.Tensor]
Narrowing = Callable[[torch.Tensor], None]  # keeps only these channels before the consumer
Call = tuple[tuple[Any, ...], dict[str, Any]]
# What a model raises when its code fixes a width that was changed.
MISFITS = (RuntimeError, ValueError, IndexError, AssertionError, AttributeError, TypeError)


@dataclass
class Part:
    """Channels that some layers make and one layer reads: neurons, heads or feature maps."""

    producers: Sequence[Layer | nn.Embedding]
    consumer: Layer
    width: int
    ways: list[Narrowing]  # of which `prove` keeps the one that works
    together: int = 1  # the channels of one head
    removals: list[bool] = field(default_factory=list)  # see layers.Constant.broadcasts

    @property
    def outgoing(self) -> torch.Tensor:
        """The consumer's weights as (outputs, channels, positions)."""
        return self.consumer.weight.detach().reshape(len(self.consumer.weight), self.width, -1)

    @property
    def weights(self) -> int:
        return sum(layer.weight.numel() for layer in [*self.producers, self.consumer])

    def set_outgoing(self, weights: torch.Tensor, shift: torch.Tensor) -> None:
        layer = self.consumer
        layer.weight = nn.Parameter(weights.reshape(len(weights), -1, *layer.weight.shape[2:]))
        layer.bias = nn.Parameter(shift if layer.bias is None else layer.bias.detach() + shift)
        size = "in_features" if isinstance(layer, nn.Linear) else "in_channels"
        setattr(layer, size, layer.weight.shape[1])

    def cut(self, kept: torch.Tensor, weights: torch.Tensor, shift: torch.Tensor) -> None:
        """With nothing `kept`, `remove` must follow."""
        self.ways[0](kept if len(kept) else torch.arange(self.together))
        self.set_outgoing(weights if len(kept) else torch.zeros(len(weights), 1), shift)
        self.width = len(kept)

    def remove(self, root: nn.Module) -> None:
        """The whole branch becomes its bias."""
        assert self.consumer.bias is not None
        positions = [1] * (self.consumer.weight.ndim - 2)
        value = self.consumer.bias.detach().reshape(-1, *positions)
        root.set_submodule(name_of(self.consumer, root), Constant(value, self.removals[0]))


def name_of(layer: nn.Module, root: nn.Module) -> str:
    return next(name for name, module in root.named_modules() if module is layer)


def record_calls(root: nn.Module, example: Feed) -> dict[nn.Module, Call]:
    """The arguments that each module with children first gets, in the order of the calls."""
    calls: dict[nn.Module, Call] = {}

    def record(module: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        if module not in calls:
            calls[module] = copy.deepcopy((arguments, keywords))

    parents = [module for module in root.modules() if next(module.children(), None) is not None]
    with hooked([each.register_forward_pre_hook(record, with_kwargs=True) for each in parents]):
        root(*copy.deepcopy(example))
    return calls


@contextmanager
def hooked(handles: Sequence[Any]) -> Iterator[None]:
    try:
        yield
    finally:
        for handle in handles:
            handle.remove()


def prove(part: Part, calls: dict[nn.Module, Call]) -> bool:
    """Keeps the ways of cutting that compute what zeroing the same channels does."""
    layers = {*part.producers, part.consumer}
    owner = next(module for module in reversed(calls) if layers <= set(module.modules()))

    def outputs(change: Callable[[], None]) -> list[torch.Tensor]:
        arguments, keywords = copy.deepcopy(calls[owner])
        with _undone(owner):
            change()
            return list(flatten(owner(*arguments, **keywords)).values())

    def works(attempt: Part, kept: torch.Tensor) -> bool:
        weights, shift = part.outgoing, torch.zeros(len(part.outgoing))
        mask = torch.zeros(part.width, 1).index_fill(0, kept, 1)

        def cut() -> None:
            attempt.cut(kept, weights[:, kept], shift)
            if not len(kept):
                attempt.remove(owner)

        try:
            expected = outputs(lambda: part.set_outgoing(weights * mask, shift))
            found = outputs(cut)
            return all(_same(*pair, len(kept) == 0) for pair in zip(found, expected, strict=True))
        except MISFITS:
            return False

    def variant(way: Narrowing, broadcasts: bool = False) -> Part:
        return Part(part.producers, part.consumer, part.width, [way], part.together, [broadcasts])

    groups = torch.arange(part.width).reshape(-1, part.together)
    some, none = groups[1:][::2].flatten(), groups[:0].flatten()
    part.ways = [way for way in part.ways if len(some) and works(variant(way), some)][:1]
    part.removals = [b for way in part.ways for b in (True, False) if works(variant(way, b), none)]
    return bool(part.ways)


def _same(found: torch.Tensor, expected: torch.Tensor, may_broadcast: bool) -> bool:
    if may_broadcast and found.ndim < expected.ndim:
        found = found.expand_as(expected)
    tolerance = 1e-3 * float(expected.float().abs().max())
    return found.shape == expected.shape and torch.allclose(found, expected, 0, tolerance)


@contextmanager
def _undone(owner: nn.Module) -> Iterator[None]:
    """Cuts replace tensors and never write into them, so shallow copies restore everything."""
    before = [
        (module, {key: _shallow(value) for key, value in vars(module).items()})
        for module in owner.modules()
    ]
    try:
        yield
    finally:
        for module, attributes in before:
            vars(module).update(attributes)


def _shallow(value: Any) -> Any:
    return copy.copy(value) if isinstance(value, dict) else value
