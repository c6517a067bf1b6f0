"""`autotune.search`, for scripts and notebooks. The command runs the same `run_search`."""

import os
import pickle
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from autotune.config import GIVEN_SUFFIX, Config, load_config, validate
from autotune.errors import as_input_error
from autotune.report.display import Display, console
from autotune.state import State
from autotune.storage import unfinished_name
from autotune.tuning.budget import Budget, parse_duration
from autotune.tuning.preparation import begin
from autotune.tuning.progress import Progress

if TYPE_CHECKING:
    import pandas as pd

    from autotune.tuning.outcome import Outcome
    from autotune.tuning.promotion import Mandate

_ROWS = ("data", "unlabelled", "holdout")


@dataclass(frozen=True)
class SearchResult:
    promoted: bool
    speedup: float
    model_uri: str
    summary: dict[str, Any] = field(repr=False)  # what `--json` prints
    trials: "pd.DataFrame" = field(repr=False, compare=False)
    _state: State = field(repr=False)

    def load(self) -> Any:
        """The model that this search left to serve, as MLflow loads it."""
        from autotune.tracking import package, store

        served = self.summary["candidate" if self.summary["withheld"] else "champion"]
        with store.connected(self._state):
            return package.load_package(f"models:/{self.summary['name']}/{served['version']}")


def search(
    model: Any = None,
    data: Any = None,
    budget: str = "1h",
    *,
    config: str | os.PathLike[str] | None = None,
    quiet: bool = False,
    **settings: Any,
) -> SearchResult:
    """Search within the budget, and promote the best variant that passes the gate.

    `model` is an `nn.Module`, which is left as it is, or any reference of `autotune.yaml`. `data` is a
    DataLoader, a Dataset, a DataFrame, an array, a dict of arrays, a list of texts, or a path. The
    other keys of `autotune.yaml` are keyword arguments, which override a `config` file's.
    Raises `InputError` for bad input.
    """
    clock = Budget(parse_duration(str(budget)))
    given = {"model": model, "data": data, **settings}
    given = {k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in given.items()}
    live = {k: given[k] for k in ("model", *_ROWS) if not isinstance(given.get(k), str | None)}
    stand_ins = {key: type(value).__name__.lower() for key, value in live.items()}
    checked = load_config(Path(config) if config else None, given | stand_ins)
    (state := State.here()).create()
    with Display(console(sys.stderr, quiet), clock) as display:
        stored = {
            key: str(_store(key, each, state.given / checked.name)) for key, each in live.items()
        }
        checked = validate(Config, checked.as_written() | stored, "search")
        outcome = run_search(checked, clock, state, display)

    from autotune.report.record import Record
    from autotune.report.summary import print_summary

    print_summary(outcome, console(sys.stderr, quiet))
    trials = Record.read(state, checked.name).frame()
    promoted = outcome.promotion.promoted
    return SearchResult(
        promoted, outcome.speedup, outcome.model_uri, outcome.as_json(), trials, state
    )


def run_search(
    config: Config, budget: Budget, state: State, progress: Progress, mandate: "Mandate" = "search"
) -> "Outcome":
    with begin(config, budget, state) as preparation:
        progress.phase("loading the model and data, and running the original")
        from autotune.tracking import store  # while they load
        from autotune.tuning import run

        with store.connected(state):
            return run.search(preparation, progress, mandate)


def _store(key: str, value: Any, folder: Path) -> Path:
    """As a file that a sandbox reads. Rows are drawn here, where the caller's loader works."""
    import numpy as np
    import pandas as pd
    import torch

    from autotune.workload.data.datasets import draw
    from autotune.workload.models import given

    folder.mkdir(parents=True, exist_ok=True)
    with as_input_error(f"Could not take `{key}`"), (folder / unfinished_name()).open("wb") as file:
        suffix = GIVEN_SUFFIX
        if key == "model":
            if not isinstance(value, torch.nn.Module):
                raise TypeError(
                    f"it must be an nn.Module or a reference, not {type(value).__name__}"
                )
            given.save(value, file)
        elif isinstance(value, pd.DataFrame):
            value.rename(columns=str).to_parquet(file, index=False)
            suffix = ".parquet"
        elif isinstance(value, dict):
            arrays: dict[str, Any] = {
                n: a.numpy(force=True) if isinstance(a, torch.Tensor) else a
                for n, a in value.items()
            }
            np.savez(file, **arrays)
            suffix = ".npz"
        else:
            with torch.random.fork_rng(devices=[]):  # a loader draws a seed
                pickle.dump(draw(value, f"`{key}`"), file)
    return Path(file.name).replace(folder / f"{key}{suffix}")
