"""Token merging for vision transformers: after each attention, fewer tokens go on.

As in ToMe, a merged token is the mean of its members and is attended to as all of them together.
This file is pickled by value into eager models, so it may use nothing of autotune.
"""

import itertools
from types import MethodType
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

ATTENTION_SHARE = 1 / 3  # of a block's work, which is done before its tokens merge
# As shares of the patches. With fewer left, a block's time goes to reading its weights; and a
# smaller merge takes as long as it saves.
FEWEST_LEFT, SMALLEST_MERGE = 0.12, 0.05


def schedule(patches: int, extra: int, blocks: int, ratio: float) -> list[int]:
    """The tokens that stay after each attention, to save `ratio` of the work.

    A bell curve: early tokens hold detail that is lost for good, and late ones are much alike.
    """
    fewest = max(FEWEST_LEFT * patches, 1)
    depths = np.arange(blocks + 1) / np.geomspace(0.1, 30, 400)[:, None] / blocks
    counts = np.rint(extra + fewest + (patches - fewest) * np.exp(-(depths**2)))
    for before, after in itertools.pairwise(counts.T):
        np.copyto(after, before, where=before - after < SMALLEST_MERGE * patches)
    work = ATTENTION_SHARE * counts[:, :-1] + (1 - ATTENTION_SHARE) * counts[:, 1:]
    saved = 1 - work.mean(axis=1) / (extra + patches)
    return [int(count) for count in counts[np.abs(saved - ratio).argmin()]]


def merge_tokens(module: nn.Module, counts: list[int], extra: int) -> nn.Module:
    """For unmasked, fused attention. The first `extra` tokens are class or register tokens."""

    def forward(self: nn.Module, *inputs: torch.Tensor) -> Any:
        with _Merger(counts, extra):
            return type(self).forward(self, *inputs)

    module.forward = MethodType(forward, module)
    return module


class _Merger(TorchFunctionMode):
    """Merges at the residual sum that follows an attention, where no module hook reaches."""

    def __init__(self, counts: list[int], extra: int) -> None:
        super().__init__()
        self._steps = itertools.pairwise(counts)
        self._extra = extra
        self._sizes: torch.Tensor | None = None  # (rows, tokens): the patches that each stands for
        self._seen: tuple[torch.Tensor, torch.Tensor] | None = None

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        if function.__name__ == "scaled_dot_product_attention":
            return self._attend(*arguments, **keywords or {})
        result = function(*arguments, **keywords or {})
        if self._seen and function.__name__ in ("add", "add_") and result.ndim == 3:
            (attention, keys), self._seen = self._seen, None
            before, after = next(self._steps)
            if after < before:
                return self._merge(result, attention, keys, before, after)
        return result

    def _attend(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attn_mask: torch.Tensor | None = None,
        **options: Any,
    ) -> torch.Tensor:
        attn_mask = None  # transformers makes one that hides nothing, only while it is exported
        asking = query[:, :, :1] if self._extra else query.mean(2, keepdim=True)
        scores = (asking * key).sum(-1).detach() * (options.get("scale") or key.shape[-1] ** -0.5)
        if self._sizes is not None:
            bias = self._sizes.log().to(query.dtype)[:, None]
            scores, attn_mask = scores + bias, bias[:, None]
        self._seen = scores.softmax(-1).mean(1).float(), key.detach().mean(1).float()
        return nn.functional.scaled_dot_product_attention(query, key, value, attn_mask, **options)

    def _merge(
        self, tokens: torch.Tensor, attention: torch.Tensor, keys: torch.Tensor, had: int, keep: int
    ) -> torch.Tensor:
        """Those go that get little attention and resemble one that gets more."""
        sizes = torch.ones_like(attention) if self._sizes is None else self._sizes
        keys = nn.functional.normalize(keys, dim=-1)
        likeness = keys @ keys.transpose(1, 2)
        nearest = likeness.masked_fill(attention[:, None] <= attention[..., None], -1).amax(-1)
        # Worth is at most 2, so these ranks keep the extra tokens first and in their order.
        ranks = (self._extra - torch.arange(had, device=keys.device)).clamp(min=0) * 4.0
        order = ((1 - nearest) * attention.sqrt() + ranks).topk(had).indices
        order = order + had * torch.arange(keys.shape[0], device=keys.device)[:, None]

        def split(values: torch.Tensor) -> list[torch.Tensor]:
            flat = values.flatten(0, 1)  # whole rows are gathered far faster than elements
            return [nn.functional.embedding(at, flat) for at in (order[:, :keep], order[:, keep:])]

        staying_keys, going_keys = split(keys)
        likeness = going_keys @ staying_keys[:, self._extra :].transpose(1, 2)
        places = torch.arange(keep, device=keys.device)[:, None]
        joins = places == (likeness.argmax(-1) + self._extra)[:, None]
        own, going_sizes = split(sizes[..., None])
        joining = joins * going_sizes.transpose(1, 2)
        total = own + joining.sum(-1, keepdim=True)
        self._sizes = total[..., 0]
        staying, going = split(tokens)
        return staying * (own / total).to(tokens.dtype) + (joining / total).to(tokens.dtype) @ going
