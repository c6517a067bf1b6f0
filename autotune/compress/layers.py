"""Modules that compression puts into a model.

They are pickled by value into eager models, so they may use nothing of autotune.
"""

import torch
from torch import nn


class Constant(nn.Module):
    """Ends a branch that was removed. Nothing reads the branch, so exporters drop all of it."""

    def __init__(self, value: torch.Tensor, broadcasts: bool) -> None:
        super().__init__()
        self.value = nn.Parameter(value)
        self.broadcasts = broadcasts

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        if self.broadcasts:
            return self.value.clone()
        channel_axis = -self.value.ndim
        return torch.zeros_like(inputs.narrow(channel_axis, 0, 1)) + self.value


class Resize:
    """A hook that hands its module the middle of each image, at a lower resolution."""

    def __init__(self, margins: list[int], size: list[int]) -> None:
        self.margins = margins
        self.size = size

    def __call__(self, _: nn.Module, inputs: tuple[torch.Tensor]) -> torch.Tensor:
        [images], (top, left) = inputs, self.margins
        images = images[:, :, top : images.shape[2] - top, left : images.shape[3] - left]
        if list(images.shape[2:]) == self.size:
            return images
        return nn.functional.interpolate(images, self.size, mode="bilinear")


class Cast:
    """A hook that hands its module floats of one type."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def __call__(self, _: nn.Module, inputs: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
        return tuple(each.to(self.dtype) if each.is_floating_point() else each for each in inputs)


def widen(_: nn.Module, __: object, output: torch.Tensor) -> torch.Tensor:
    return output.float()


class Autocast(nn.Module):
    def __init__(self, module: nn.Module, dtype: torch.dtype) -> None:
        super().__init__()
        self.module = module
        self.dtype = dtype

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        with torch.autocast(inputs[0].device.type, self.dtype):
            outputs: tuple[torch.Tensor, ...] = self.module(*inputs)
        return outputs
