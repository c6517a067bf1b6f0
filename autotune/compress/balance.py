"""Evens out channel ranges between layers, which changes no output and suits int8 far better.

One scale serves all channels of an activation, and all inputs of a filter. Folding BatchNorm can
leave them a hundred times apart (Nagel et al., Data-Free Quantization).
"""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from autotune.compress.parts import Feed, Layer, hooked, name_of
from autotune.compress.widths import Channels, find_channels

WIDEST_SCALE = 32  # either way, since a channel that the sample leaves silent may not always be


def balancing_scales(peaks: torch.Tensor, weights: Sequence[torch.Tensor]) -> torch.Tensor:
    """What each channel is divided by, and its weights (outputs, channels, ...) multiplied."""
    rows = torch.cat([each.abs().reshape(*each.shape[:2], -1).amax(2) for each in weights])
    reach = (rows / rows.amax(1, keepdim=True).clamp(min=1e-30)).square().mean(0).sqrt()
    scales = (peaks.clamp(min=1e-30) / reach.clamp(min=1e-30)).sqrt()
    typical = scales[peaks > 0].median() if peaks.any() else scales
    return (scales / typical).clamp(1 / WIDEST_SCALE, WIDEST_SCALE)


@torch.no_grad()
def balance(module: nn.Module, example: Feed, batches: Sequence[Feed]) -> dict[str, list[float]]:
    """Gives the scales. They stay where the outputs prove that nothing between the layers minds."""
    groups = [each for each in find_channels(module, example) if _is_scalable(each)]
    peaks = _peaks(module, [layer for each in groups for layer in each.consumers], batches)
    expected, kept = module(*copy.deepcopy(example)), {}
    for group in groups:
        seen = torch.stack([peaks[layer] for layer in group.consumers]).amax(0)
        scales = balancing_scales(seen, [layer.weight for layer in group.consumers])
        scales = scales.log2().round().exp2()  # which floats take, and give back, without loss
        _rescale(group, scales)
        if all(map(torch.equal, module(*copy.deepcopy(example)), expected)):
            kept[name_of(group.producers[0], module)] = scales.tolist()
        else:
            _rescale(group, 1 / scales)
    return kept


def rescale(module: nn.Module, example: Feed, scales: Mapping[str, list[float]]) -> None:
    """As `balance` did."""
    for group in list(find_channels(module, example)):
        if found := scales.get(name_of(group.producers[0], module)):
            _rescale(group, torch.tensor(found))


def _is_scalable(group: Channels) -> bool:
    """Not a residual stream: its summands are quantized too, and have other ranges than it."""
    reading = [
        isinstance(layer, Layer) and layer.weight.shape[1] == group.width
        for layer in group.consumers
    ]
    making = [_has_channels(layer, group.width) for layer in [*group.producers, *group.between]]
    return len(group.producers) == 1 and bool(reading) and all([*reading, *making])


def _has_channels(layer: nn.Module, width: int) -> bool:
    weight = getattr(layer, "weight", None)
    return weight is not None and len(weight) == width


def _peaks(
    module: nn.Module, layers: Sequence[nn.Module], batches: Sequence[Feed]
) -> dict[nn.Module, torch.Tensor]:
    peaks: dict[nn.Module, torch.Tensor] = {}

    def watch(layer: nn.Module, inputs: Any) -> None:
        values = inputs[0] if isinstance(layer, nn.Linear) else inputs[0].movedim(1, -1)
        found = values.abs().reshape(-1, values.shape[-1]).amax(0)
        peaks[layer] = torch.maximum(found, peaks.get(layer, found))

    with hooked([layer.register_forward_pre_hook(watch) for layer in set(layers)]):
        for feed in batches:
            module(*copy.deepcopy(feed))
    return peaks


def _rescale(group: Channels, scales: torch.Tensor) -> None:
    def along(weight: torch.Tensor, axis: int) -> torch.Tensor:
        return scales.reshape(-1, *[1] * (weight.ndim - axis - 1))

    for layer in group.between or group.producers:  # a norm would undo its producer's scale
        for each in layer.parameters(recurse=False):
            each.div_(along(each, 0))
    for layer in group.consumers:
        layer.weight.mul_(along(layer.weight, 1))
