"""The step that ranks layers for mixed precision, and what later steps read from it."""

import json
from pathlib import Path

from autotune.backends.base import Build, Step
from autotune.recipe import Recipe
from autotune.storage import copy_files
from autotune.workload.bundle import clamp

SENSITIVITIES_FILE = "sensitivities.json"
RANKING_S, RANKING_ROWS = 15, range(2, 65)


def steps(recipe: Recipe) -> list[Step]:
    narrow = recipe.precision if recipe.quantization == "none" else "int8"
    return [Step(rank_layers, (narrow,))] if recipe.spared else []


def rank_layers(build: Build, narrow: str) -> None:
    import torch

    from autotune.backends import modules
    from autotune.compress import precision
    from autotune.compress.parts import Layer
    from autotune.runtime.torch_engine import DTYPES, to_tensors

    module, bundle = modules.load_module(build.eager), build.bundle
    passes = sum(isinstance(each, Layer) for each in module.modules())
    rows = clamp(RANKING_S / max(passes * bundle.facts.row_s, 1e-9), RANKING_ROWS)
    feeds = bundle.calibration_feeds(batch_size=min(rows, 8))
    feeds = feeds[:: -(-sum(len(feed[0]) for feed in feeds) // rows)]
    found = precision.sensitivities(
        module, list(map(to_tensors, feeds)), DTYPES.get(narrow, torch.int8)
    )
    copy_files(build.source, build.target)
    (build.target / SENSITIVITIES_FILE).write_text(json.dumps(found))


def split(ranked: Path, share: float) -> tuple[list[str], list[str]]:
    """The names of the layers that are spared, and of the others."""
    from autotune.compress.precision import most_sensitive

    found = json.loads((ranked / SENSITIVITIES_FILE).read_text())
    spared = most_sensitive(found, share)
    return spared, [name for name in found if name not in spared]
