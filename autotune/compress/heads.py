"""Finds attention heads, by watching which layers run around each attention."""

import copy
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from autotune.compress.parts import Feed, Part, hooked


@dataclass
class Attention:
    owner: nn.Module  # whose code splits the heads
    heads: int
    tokens: int
    plain: bool  # scaled_dot_product_attention, in which every token sees all others
    projections: list[nn.Linear]  # query, key and value, apart or in one
    output: nn.Linear | None = None


class _Watcher(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.found: dict[nn.Module, Attention] = {}
        self._running: list[tuple[nn.Module, list[nn.Linear]]] = []
        self._open: Attention | None = None

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        result = function(*arguments, **keywords or {})
        attends = function.__name__ in ("scaled_dot_product_attention", "softmax")
        if attends and result.ndim == 4 and self._running:
            owner, called = self._running[-1]
            heads, tokens = result.shape[1:3]
            options = keywords or {}
            masked = any(each is not None for each in [*arguments[3:4], options.get("attn_mask")])
            plain = function.__name__ != "softmax" and not masked and not options.get("is_causal")
            found = Attention(owner, heads, tokens, plain, called[:])
            self._open = self.found.setdefault(owner, found)
        return result

    def enter(self, module: nn.Module, _: Any) -> None:
        if isinstance(module, nn.Linear):
            for _, called in self._running:
                called.append(module)
            if self._open:
                self._open.output, self._open = module, None
        self._running.append((module, []))

    def leave(self, *_: Any) -> None:
        self._running.pop()


def find_attentions(root: nn.Module, example: Feed) -> list[Attention]:
    watcher = _Watcher()
    handles = [module.register_forward_pre_hook(watcher.enter) for module in root.modules()]
    handles += [module.register_forward_hook(watcher.leave) for module in root.modules()]
    inputs = copy.deepcopy(example)
    with hooked(handles), watcher:
        root(*inputs)
    return [
        each
        for each in watcher.found.values()
        if each.output
        and each.output.in_features % each.heads == 0
        and sum(layer.out_features for layer in each.projections) == 3 * each.output.in_features
    ]


def find_heads(root: nn.Module, example: Feed) -> Iterator[Part]:
    for attention in find_attentions(root, example):
        assert attention.output is not None
        width = attention.output.in_features
        layouts = (False, True) if len(attention.projections) == 1 else (False,)
        ways: Any = [partial(_keep_heads, attention, width, layout) for layout in layouts]
        yield Part(
            [*attention.projections], attention.output, width, ways, width // attention.heads
        )


def _keep_heads(attention: Attention, width: int, interleaved: bool, kept: torch.Tensor) -> None:
    """A joint projection holds all queries, keys and values in turn, or each head's three."""
    size = width // attention.heads
    heads = kept[::size] // size
    for layer in attention.projections:
        rows = torch.arange(layer.out_features)
        shape = (1, attention.heads, -1) if interleaved else (-1, attention.heads, size)
        rows = rows.reshape(shape)[:, heads].flatten()
        layer.weight = nn.Parameter(layer.weight.detach()[rows])
        if layer.bias is not None:
            layer.bias = nn.Parameter(layer.bias.detach()[rows])
        layer.out_features = len(rows)
    for name, value in list(vars(attention.owner).items()):
        counts_heads = re.search(r"heads?$|^n?h$", name) is not None
        if type(value) is int and value == (attention.heads if counts_heads else width):
            setattr(attention.owner, name, len(heads) if counts_heads else len(kept))
