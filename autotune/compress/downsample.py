"""Less of an image inside the model: a crop, a resize or merged patches."""

import contextlib
import copy
import math
from collections.abc import Sequence

import torch
from torch import nn

from autotune.compress import merging
from autotune.compress.heads import find_attentions
from autotune.compress.layers import Resize
from autotune.compress.parts import MISFITS, Feed

CROPPED_SHARES = (0.0, 0.5, 1.0)  # of what each side loses; resizing takes the rest
MERGING = -1  # a way of downsampling; the others are places among those shares
SIZES_A_SIDE = 14  # so that strides divide the new size
MAX_EXTRA_TOKENS = 8  # class and register tokens, before the patches


@torch.no_grad()
def downsample(
    module: nn.Module, ratio: float, batches: Sequence[Feed], classes: bool, bf16: bool = False
) -> int:
    """Cuts `ratio` of the pixels or patches in the way that changes the outputs least, and gives it."""

    def outputs(model: nn.Module) -> list[torch.Tensor]:
        with torch.autocast("cpu", enabled=bf16):
            pieces = [model(*copy.deepcopy(feed)) for feed in batches]
        return [
            torch.cat(list(map(torch.atleast_1d, each))).float()
            for each in zip(*pieces, strict=True)
        ]

    expected, errors = outputs(module), {}
    for way in [*range(len(CROPPED_SHARES)), MERGING]:
        with contextlib.suppress(*MISFITS):
            found = outputs(apply(copy.deepcopy(module), batches[0], ratio, way))
            if [each.shape for each in found] == [each.shape for each in expected]:
                errors[way] = _error(found[0], expected[0], classes)
    if not errors:
        raise ValueError("the model does not give the same outputs for smaller images")
    apply(module, batches[0], ratio, best := min(errors, key=errors.__getitem__))
    return best


def apply(module: nn.Module, example: Feed, ratio: float, way: int) -> nn.Module:
    if way == MERGING:
        return _merging(module, example, ratio)
    return _smaller(module, list(example[0].shape[2:]), ratio, CROPPED_SHARES[way])


def _error(found: torch.Tensor, expected: torch.Tensor, classes: bool) -> float:
    if classes and expected.ndim == 2 and expected.shape[1] > 1:
        return float(nn.functional.cross_entropy(found, expected.softmax(1)))
    return float(nn.functional.mse_loss(found, expected))


def _merging(module: nn.Module, example: Feed, ratio: float) -> nn.Module:
    sides = list(example[0].shape[2:])
    patcher, _ = _patching(module, sides)
    attentions = find_attentions(module, [each[:1] for each in example]) if patcher else []
    if not patcher or not attentions or not all(each.plain for each in attentions):
        raise ValueError("the model is not a vision transformer with fused, unmasked attention")
    patches = math.prod(side // step for side, step in zip(sides, patcher.stride, strict=True))
    extra = attentions[0].tokens - patches
    if extra < 0 or any(each.tokens != attentions[0].tokens for each in attentions):
        raise ValueError("the model's attentions do not all see every patch")
    counts = merging.schedule(patches, extra, len(attentions), ratio)
    return merging.merge_tokens(module, counts, extra)


def _smaller(module: nn.Module, sides: list[int], ratio: float, cropped: float) -> nn.Module:
    patcher, tables = _patching(module, sides)
    steps = patcher.stride if patcher else [max(2, side // SIZES_A_SIDE) for side in sides]
    size = [
        step * max(1, round(side * math.sqrt(1 - ratio) / step))
        for side, step in zip(sides, steps, strict=True)
    ]
    margins = [int(cropped * (side - new) / 2) for side, new in zip(sides, size, strict=True)]
    # A transformer checks the size of its input, so it is resized just before it is patched.
    (patcher or module).register_forward_pre_hook(Resize(margins, size))
    for table in tables:
        before, after = ([a // b for a, b in zip(s, steps, strict=True)] for s in (sides, size))
        spans = [1 - 2 * margin / side for margin, side in zip(margins, sides, strict=True)]
        table.data = _positions(table.data, before, after, spans)
    return module


def _patching(module: nn.Module, sides: list[int]) -> tuple[nn.Conv2d | None, list[nn.Parameter]]:
    """A vision transformer's patch convolution, and its tables of positions."""
    first = next((layer for layer in module.modules() if isinstance(layer, nn.Conv2d)), None)
    if first is None or first.kernel_size != first.stride:
        return None, []
    patches = math.prod(side // step for side, step in zip(sides, first.stride, strict=True))
    tables = [
        each
        for each in module.parameters()
        if each.ndim == 3
        and (len(each), each.shape[2]) == (1, first.out_channels)
        and 0 <= each.shape[1] - patches <= MAX_EXTRA_TOKENS
    ]
    return first if tables else None, tables


def _positions(
    table: torch.Tensor, before: list[int], after: list[int], spans: list[float]
) -> torch.Tensor:
    """Each new patch gets the embedding of the place in the whole image that it shows."""
    extra, grid = table.tensor_split([table.shape[1] - math.prod(before)], dim=1)
    grid = grid.transpose(1, 2).unflatten(2, before)
    window = torch.tensor([[[spans[1], 0, 0], [0, spans[0], 0]]])
    places = nn.functional.affine_grid(window, [1, 1, *after], align_corners=False)
    grid = nn.functional.grid_sample(grid, places, "bicubic", "border", align_corners=False)
    return torch.cat([extra, grid.flatten(2).transpose(1, 2)], dim=1)
