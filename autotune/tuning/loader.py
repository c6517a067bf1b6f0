"""What stays in the sandbox that has loaded the user's model and data.

Its methods import torch, which the process that only names them must not.
"""

import gc
from pathlib import Path

from autotune.config import Config
from autotune.measure.profile import Profile
from autotune.runtime.manifest import Settings
from autotune.runtime.predictor import Predictor
from autotune.workload.bundle import Bundle

OBJECTS_A_COLLECTION = 50_000  # at the usual rate, collecting takes a third of the imports' time


class Loader:
    def __init__(
        self,
        config: Config,
        downloaded: Path | None,
        device: str,
        folder: Path,
        budget_s: float | None,
    ) -> None:
        """Prepares a search's bundle in the cache `folder`. With no budget, only a sample."""
        gc.set_threshold(OBJECTS_A_COLLECTION)
        from autotune.workload.loading import load
        from autotune.workload.prepare import prepare

        loaded = load(config, downloaded)
        self._settings, self._corpus = loaded.settings(device), loaded.corpus
        if budget_s is None:
            loaded.save_sample(Bundle(folder))
        else:
            folder = prepare(config, loaded, folder, budget_s, device)
        self._bundle = Bundle(folder)

    def folder(self) -> Path:
        return self._bundle.folder

    def columns(self) -> list[str]:
        return self._corpus.input_columns

    def settings(self) -> Settings:
        return self._settings

    def profile(self, seconds: float, trace: Path) -> Profile:
        from autotune.measure.profiler import profile

        model = Predictor(self._bundle.original, self._settings)
        return profile(model, self._bundle.calibration, self._corpus.loading_s(), seconds, trace)
