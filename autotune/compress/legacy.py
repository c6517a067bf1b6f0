"""A model's cuts and what recovery taught it, in a form that fits a later version of that model.

The later version's own weights are cut in the same way, and get any change that training made.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import nn

from autotune.compress import CUTS_FILE, balance, downsample, prune
from autotune.compress.parts import Feed
from autotune.compress.surgeon import Mixture
from autotune.storage import new_folder

LEARNT_FILE = "learnt.pt"


@dataclass(frozen=True)
class Cuts:
    """Every choice that led from the original to a cut module."""

    scales: dict[str, list[float]] = field(default_factory=dict)  # by the layer that makes them
    downsampling: tuple[float, int] | None = None  # its ratio and its way
    mixtures: dict[str, Mixture] = field(default_factory=dict)  # by the layer that reads them

    @classmethod
    def load(cls, folder: Path) -> "Cuts":
        if not (folder / CUTS_FILE).exists():
            return cls()
        scales, downsampling, mixtures = torch.load(folder / CUTS_FILE, mmap=True)
        return cls(scales, downsampling, {name: Mixture(*e) for name, e in mixtures.items()})

    def save(self, folder: Path) -> None:
        mixtures = {name: tuple(each) for name, each in self.mixtures.items()}
        torch.save((self.scales, self.downsampling, mixtures), folder / CUTS_FILE)

    def narrowed(self, later: Mapping[str, Mixture]) -> "Cuts":
        earlier = self.mixtures
        joined = {
            name: earlier[name].then(e) if name in earlier else e for name, e in later.items()
        }
        return replace(self, mixtures=earlier | joined)

    @torch.no_grad()
    def make(self, original: nn.Module, example: Feed) -> dict[str, nn.Parameter]:
        """In place. Gives the weights that stay."""
        if self.scales:
            balance.rescale(original, example, self.scales)
        if self.downsampling:
            downsample.apply(original, example, *self.downsampling)
        if self.mixtures:
            prune.prune_again(original, example, self.mixtures)
        return dict(original.named_parameters())


@torch.no_grad()
def bequeath(
    trained: nn.Module, original: nn.Module, example: Feed, cuts: Cuts, destination: Path
) -> None:
    """Uses `original` up."""
    plain, weights = cuts.make(original, example), dict(trained.named_parameters())
    _require_fit(weights, plain)
    learnt = {name: e - plain[name] for name, e in weights.items() if not e.equal(plain[name])}
    with new_folder(destination) as folder:
        cuts.save(folder)
        torch.save(learnt, folder / LEARNT_FILE)


@torch.no_grad()
def inherit(original: nn.Module, example: Feed, legacy: Path) -> None:
    learnt = torch.load(legacy / LEARNT_FILE) if (legacy / LEARNT_FILE).exists() else {}
    weights = Cuts.load(legacy).make(original, example)
    _require_fit(learnt, weights)
    for name, change in learnt.items():
        weights[name].add_(change)


def _require_fit(tensors: Mapping[str, torch.Tensor], weights: Mapping[str, torch.Tensor]) -> None:
    for name, tensor in tensors.items():
        if name not in weights or weights[name].shape != tensor.shape:
            raise ValueError(f"the model's layers differ from those that were cut, at {name}")
