"""The winners of earlier searches, which any search on the same store can recall."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import asdict

from mlflow import MlflowClient

from autotune.recipe import Recipe

FORMAT = 1
TAG = "autotune.winner"
MOST_EXPERIMENTS, MOST_SEARCHES = 500, 200  # the latest
_HARDWARE = ("target", "cpu_flags", "gpu")


def note(client: MlflowClient, run_id: str, kind: str, weights_mb: float, recipe: Recipe) -> None:
    winner = {"format": FORMAT, "kind": kind, "weights_mb": weights_mb, "recipe": asdict(recipe)}
    client.set_tag(run_id, TAG, json.dumps(winner))


def find(
    client: MlflowClient, hardware: dict[str, str]
) -> Iterator[tuple[str, str, float, Recipe]]:
    """The name, kind, weights and winner of each search on such hardware, the latest first."""
    experiments = client.search_experiments(max_results=MOST_EXPERIMENTS)
    names = {each.experiment_id: each.name for each in experiments}
    for run in client.search_runs(list(names), f"tags.`{TAG}` LIKE '%'", max_results=MOST_SEARCHES):
        tags = run.data.tags
        # On a shared server, a newer release may have written what this one cannot read.
        with contextlib.suppress(ValueError, TypeError, KeyError):
            winner = json.loads(tags[TAG])
            if winner["format"] == FORMAT and all(
                tags.get(e) == hardware.get(e) for e in _HARDWARE
            ):
                name, recipe = names[run.info.experiment_id], Recipe.from_json(winner["recipe"])
                yield name, winner["kind"], float(winner["weights_mb"]), recipe
