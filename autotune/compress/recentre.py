"""A repair that was fitted to other weights favours some classes, which the last bias can undo."""

from collections.abc import Sequence

import torch
from torch import nn

from autotune.compress.parts import Feed, hooked
from autotune.compress.recover import TEMPERATURE


@torch.no_grad()
def recentre(heir: nn.Module, feeds: Sequence[Feed], wanted: torch.Tensor) -> None:
    """Towards the original's logits, if a linear layer makes its own."""
    last_call: list[tuple[nn.Linear, torch.Tensor]] = []

    def note(layer: nn.Linear, _: Feed, output: torch.Tensor) -> None:
        last_call[:] = [(layer, output.clone())]

    layers = [each for each in heir.modules() if isinstance(each, nn.Linear)]
    with hooked([each.register_forward_hook(note) for each in layers]):
        pieces = [heir(*feed)[0] for feed in feeds]
    for head, output in last_call:
        if head.bias is not None and output.ndim == 2 and output.equal(pieces[-1]):
            head.bias.add_(_shift(torch.cat(pieces), wanted))


@torch.enable_grad()
def _shift(found: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
    """A cut is also less sure, which is no bias, so a scale is fitted beside it and dropped."""
    scale = torch.ones((), requires_grad=True)
    shift = torch.zeros(found.shape[1], requires_grad=True)
    optimizer = torch.optim.LBFGS([scale, shift], line_search_fn="strong_wolfe")
    chances = _softened(wanted).softmax(1)

    def loss() -> torch.Tensor:
        optimizer.zero_grad()
        logits = _softened(scale * (found + shift))
        misfit = nn.functional.cross_entropy(logits, chances, reduction="sum")
        # A class that few of the rows have stays near where it is.
        total = misfit + (shift / TEMPERATURE).square().sum() / 2
        total.backward()
        return total

    optimizer.step(loss)
    return shift.detach()


def _softened(logits: torch.Tensor) -> torch.Tensor:
    """A single logit stands against zero."""
    return nn.functional.pad(logits.float(), (int(logits.shape[1] == 1), 0)) / TEMPERATURE
