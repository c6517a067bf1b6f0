"""What each part of a model costs in time, and how much its channels matter to the outputs."""

import statistics
import time
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from autotune.compress.parts import Feed, Part, hooked

SAMPLES_A_BATCH, BAND = 1024, 384
SOFTENING = 2.0  # of class scores, so that the runners-up count too


class Evidence:
    def __init__(self, part: Part) -> None:
        self._part = part
        outputs = len(part.consumer.weight)
        # Second moments of the channels and of a constant, which stands for the bias.
        self.moments = torch.zeros(part.width + 1, part.width + 1)
        # Second moments of the gradient of the model's outputs by the consumer's.
        self.sensitivity = torch.zeros(outputs, outputs)
        self._weights = torch.zeros(
            2
        ).double()  # the sums of the samples' weights and their squares
        self.calls_s: list[float] = []
        self.positions = 0
        self._started: float | None = None

    @property
    def work(self) -> tuple[object, ...]:
        layers = [*self._part.producers, self._part.consumer]
        return (self.positions, *(layer.weight.shape for layer in layers))

    @property
    def samples(self) -> float:
        """How many of equal weight the moments are worth."""
        return float(self._weights[0].square() / self._weights[1].clamp(min=1e-30))

    def watch(self, probe: torch.Tensor) -> list[Any]:
        handles = [each.register_forward_pre_hook(self._start) for each in self._part.producers]
        return [*handles, self._part.consumer.register_forward_hook(partial(self._end, probe))]

    def _start(self, *_: Any) -> None:
        self._started = self._started or time.thread_time()  # a pause does not count

    def _end(self, probe: torch.Tensor, _: Any, inputs: Feed, output: torch.Tensor) -> torch.Tensor:
        self.positions += output.numel()
        self.calls_s.append(time.thread_time() - (self._started or time.thread_time()))
        self._started = None
        output = output - probe  # token merging would take a sum for the residual one
        output.register_hook(partial(self._observe, inputs[0].detach()))
        return output

    def _observe(self, inputs: torch.Tensor, gradient: torch.Tensor) -> None:
        """Tokens and pixels count by their effect: in a last layer, often only one has any."""
        samples = _by_position(inputs, self._part.producers[0], self._part.width)
        gradients = _by_position(gradient, self._part.consumer, len(self.sensitivity)).float()
        effects = gradients.norm(dim=1)
        if not effects.any():
            return
        chosen, scales = _sample(effects.square())
        _add_upper_products(self.sensitivity, gradients[chosen] * scales)
        # The root of the effect, or a few rows near a decision would outweigh all others.
        weights = effects if len(effects) == len(samples) else torch.ones(len(samples))
        chosen, scales = _sample(weights)
        picked = nn.functional.pad(samples[chosen].float(), (0, 1), value=1.0)
        picked *= scales * weights[chosen, None].sqrt()
        self._weights += torch.stack([picked[:, -1].square().sum(), picked[:, -1].pow(4).sum()])
        _add_upper_products(self.moments, picked)

    def complete(self) -> None:
        for upper in (self.moments, self.sensitivity):
            upper.triu_().add_(upper.triu(1).T)


def _add_upper_products(sums: torch.Tensor, samples: torch.Tensor) -> None:
    """They are symmetric, so little more than half need working out."""
    for start in range(0, len(sums), BAND):
        band = slice(start, start + BAND)
        sums[band, start:].addmm_(samples[:, band].T, samples[:, start:])


def _by_position(values: torch.Tensor, layer: nn.Module, width: int) -> torch.Tensor:
    if isinstance(layer, nn.Linear | nn.Embedding):
        return values.reshape(-1, width)
    return values.reshape(len(values), width, -1).transpose(1, 2).flatten(0, 1)


def _sample(weights: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Positions drawn by weight, and the factors that keep their second moments unbiased."""
    chances = (weights * (min(SAMPLES_A_BATCH, len(weights)) / weights.sum())).clamp(max=1)
    chosen = torch.nonzero(torch.rand(len(weights)) < chances)[:, 0]
    return chosen, chances[chosen, None].rsqrt()


def survey(
    root: nn.Module, parts: Sequence[Part], batches: Iterable[Feed], classes: bool, bf16: bool
) -> list[Evidence]:
    root.requires_grad_(False)
    probe = torch.zeros((), requires_grad=True)
    found = list(map(Evidence, parts))
    with hooked([handle for each in found for handle in each.watch(probe)]):
        for feed in batches:
            with torch.enable_grad(), torch.autocast("cpu", enabled=bf16):
                outputs = [each.float() for each in root(*feed) if each.requires_grad]
                directions = [_direction(each.detach(), classes) for each in outputs]
                torch.autograd.backward(outputs, directions)
    for each in found:
        each.complete()
    return found


def seconds(evidence: Evidence, everything: Sequence[Evidence]) -> float:
    """Parts that do the same work share one figure, so that noise does not choose among them."""
    alike = [s for each in everything if each.work == evidence.work for s in each.calls_s]
    return statistics.median(alike) * len(evidence.calls_s)


def _direction(output: torch.Tensor, classes: bool) -> torch.Tensor:
    """A random direction, in which the gradient stands in for the whole Jacobian."""
    noise = torch.randn_like(output)
    if not classes or output.ndim < 2 or output.shape[-1] < 2:
        return noise / output.square().mean().sqrt().clamp(min=1e-12)
    chances = (output / SOFTENING).softmax(-1)
    noise *= chances.sqrt()
    return noise - chances * noise.sum(-1, keepdim=True)
