"""Embedding tables as narrow codes and a projection, so that pruning can shrink them too."""

import copy
from collections.abc import Iterator
from functools import partial
from typing import TypeGuard

import torch
from torch import nn

from autotune.compress.parts import MISFITS, Feed, Part
from autotune.compress.surgeon import statistics
from autotune.compress.survey import Evidence

ROWS_A_COLUMN = 8  # a shorter table would save little more than its projection adds
# The survey's estimate of damage misses the rare rows, each of which decides the texts it is in.
CAUTION = 4


def project_tables(root: nn.Module, example: Feed) -> None:
    """Puts a projection that changes nothing after each long table, if the model's code allows."""
    projected = {part.producers[0] for part in find_tables(root)}
    for name, table in list(root.named_modules()):
        if not _is_plain_table(table) or table in projected:
            continue
        rows, width = table.weight.shape
        if rows >= ROWS_A_COLUMN * width:
            projection = nn.Linear(width, width)
            nn.init.eye_(projection.weight)
            nn.init.zeros_(projection.bias)
            root.set_submodule(name, nn.Sequential(table, projection).eval())
            try:
                root(*copy.deepcopy(example))
            except MISFITS:
                root.set_submodule(name, table)


def find_tables(root: nn.Module) -> Iterator[Part]:
    for pair in root.modules():
        if isinstance(pair, nn.Sequential) and len(pair) == 2:
            table, projection = pair
            if _is_plain_table(table) and isinstance(projection, nn.Linear):
                yield Part([table], projection, projection.in_features, [partial(_keep, table)])


def rotate(part: Part, evidence: Evidence) -> None:
    """To uncorrelated codes, of which few carry what the outputs depend on. No output changes."""
    [table], outgoing = part.producers, part.outgoing[..., 0].double()
    mean, covariance = statistics(evidence)
    factor = torch.linalg.cholesky(covariance)
    reach = outgoing @ factor
    directions = torch.linalg.eigh(reach.T @ evidence.sensitivity.double() @ reach).eigenvectors
    encode = torch.linalg.solve_triangular(factor.T, directions, upper=True)
    table.weight = nn.Parameter((table.weight - mean.float()) @ encode.float())
    part.set_outgoing((reach @ directions).float(), (outgoing @ mean).float())
    evidence.moments = torch.eye(part.width + 1)
    evidence.sensitivity *= CAUTION


def _is_plain_table(module: nn.Module) -> TypeGuard[nn.Embedding]:
    return type(module) is nn.Embedding and module.max_norm is None


def _keep(table: nn.Embedding, kept: torch.Tensor) -> None:
    table.weight = nn.Parameter(table.weight.detach()[:, kept])
    table.embedding_dim = len(kept)
