"""The order in which a part's channels go, and the least-squares repair of what stays.

This is the Optimal Brain Surgeon on whole channels, as in ZipLM and OSSCAR.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from autotune.compress.parts import Part
from autotune.compress.survey import Evidence

RIDGE = 1e-3
MAX_STEPS = 48
# Vector kernels waste the rest of a partly filled block.
BLOCKS = {512: 64, 64: 16, 32: 8, 0: 1}  # by the least width that each applies to


@dataclass(frozen=True)
class Ranking:
    order: torch.Tensor  # of the channels, the first to go first
    damage: dict[int, float]  # to the model's outputs, by the width that stays
    cost: float  # of the whole part, in seconds or weights
    mean: torch.Tensor
    covariance: torch.Tensor


class Mixture(NamedTuple):
    """How the channels that stay stand in for all of a part's."""

    kept: torch.Tensor
    shares: torch.Tensor  # (all, kept)
    offsets: torch.Tensor  # (all,)

    def then(self, later: "Mixture") -> "Mixture":
        """With a further cut of the channels that stay."""
        offsets = self.offsets + self.shares @ later.offsets
        return Mixture(self.kept[later.kept], self.shares @ later.shares, offsets)

    def cut(self, part: Part) -> None:
        weights = torch.einsum("ocp,ck->okp", part.outgoing, self.shares).contiguous()
        part.cut(self.kept, weights, part.outgoing.sum(dim=2) @ self.offsets)


def statistics(evidence: Evidence) -> tuple[torch.Tensor, torch.Tensor]:
    """The channels' mean, and their covariance with a ridge for what the sample missed."""
    moments = evidence.moments.double()
    moments /= moments[-1, -1].clamp(min=1e-30)
    mean = moments[-1, :-1]
    covariance = moments[:-1, :-1] - torch.outer(mean, mean)
    # With few samples for its width, any channel seems to follow from the others.
    doubt = (len(mean) / (len(mean) + evidence.samples)) ** 2
    covariance = covariance.lerp(covariance.diagonal().diag(), doubt)
    variances = covariance.diagonal()
    variances += RIDGE * (variances + variances.mean()) + 1e-5 * mean.square() + 1e-12
    return mean, covariance


def rank(part: Part, evidence: Evidence, cost: float) -> Ranking:
    mean, covariance = statistics(evidence)
    single = covariance.float()
    try:
        order, damage = _eliminate(part, evidence.sensitivity, single)
    except torch.linalg.LinAlgError:  # rounding, where nearly all channels are alike
        order, damage = _eliminate(part, evidence.sensitivity, covariance)
    return Ranking(order, damage, cost, mean.float(), single)


def _eliminate(
    part: Part, sensitivity: torch.Tensor, covariance: torch.Tensor
) -> tuple[torch.Tensor, dict[int, float]]:
    """In the precision of the covariance."""
    sensitivity = sensitivity.to(covariance.dtype, copy=True)
    sensitivity.diagonal().add_(RIDGE * sensitivity.diagonal().mean() + 1e-30)
    metric = torch.linalg.cholesky(sensitivity)
    weights = torch.einsum("oe,ocp->epc", metric, part.outgoing.to(metric)).flatten(0, 1)
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(covariance))

    left, order, damage = torch.arange(part.width), [], {part.width: 0.0}
    step = _step(part)
    while len(left):
        going = _least_needed(weights, inverse, part.together, len(left) % step or step)
        width = len(left) - len(going)
        _move_to_end(going, left, weights.T, inverse, inverse.T)
        factor = torch.linalg.cholesky(inverse[width:, width:])
        lost = torch.linalg.solve_triangular(factor, weights[:, width:].T, upper=False)
        shared = torch.linalg.solve_triangular(factor, inverse[width:, :width], upper=False)
        weights = weights[:, :width].addmm_(lost.T, shared, alpha=-1)
        inverse = inverse[:width, :width].addmm_(shared.T, shared, alpha=-1)
        damage[width] = damage[len(left)] + float(lost.square().sum())
        order.append(left[width:])
        left = left[:width]
    return torch.cat(order), damage


def _move_to_end(rows: torch.Tensor, *tensors: torch.Tensor) -> None:
    """By swaps in place, since a copy of all that stays takes longer than the arithmetic."""
    end = torch.arange(len(tensors[0]) - len(rows), len(tensors[0]))
    sources = torch.cat([rows, end[~torch.isin(end, rows)]])
    targets = torch.cat([end, rows[rows < end[0]]])
    for tensor in tensors:
        tensor[targets] = tensor[sources]


def _step(part: Part) -> int:
    if part.together > 1:
        return part.together
    block = next(block for least, block in BLOCKS.items() if part.width >= least)
    return block * -(-part.width // (block * MAX_STEPS))


def _least_needed(
    weights: torch.Tensor, inverse: torch.Tensor, together: int, count: int
) -> torch.Tensor:
    if together == 1:
        return (weights.square().sum(0) / inverse.diagonal()).argsort()[:count]

    def loss(head: torch.Tensor) -> float:
        gram = weights[:, head].T @ weights[:, head]
        return float(torch.linalg.solve(inverse[head][:, head], gram).trace())

    return min(torch.arange(len(inverse)).split(together), key=loss)


def mixture(ranking: Ranking, width: int) -> Mixture:
    removed, kept = ranking.order.tensor_split([len(ranking.order) - width])
    kept = kept.sort().values
    rows = ranking.covariance[kept].double()
    shares = torch.zeros(len(ranking.order), width)
    shares[kept] = torch.eye(width)
    shares[removed] = torch.linalg.solve(rows[:, kept], rows[:, removed]).T.float()
    return Mixture(kept, shares, ranking.mean - shares @ ranking.mean[kept])
