"""The served model: an artifact's engines inside its pipeline."""

import importlib
import inspect
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from .cascade import Cascade, Engine, tempered
from .cpu import int8_can_saturate, usable_cores
from .manifest import (
    ESCALATION_FILE,
    FALLBACK_FOLDER,
    PARTS_FOLDER,
    Escalation,
    Feed,
    Interface,
    Settings,
)
from .pipeline import Pipeline


class Predictor(Pipeline):
    def __init__(self, folder: Path, settings: Settings) -> None:
        if settings.needs_vnni and int8_can_saturate():
            raise RuntimeError(
                "This int8 model was verified on a CPU with VNNI and can give wrong results "
                "without it. Run the search on the kind of machine that will serve it."
            )
        threads = min(settings.threads, usable_cores())
        settings = replace(settings, threads=threads, streams=min(settings.streams, threads))
        interface = Interface.load(folder)
        engine = _engine(folder, settings, interface)
        self.cascade = None
        if (folder / FALLBACK_FOLDER).exists():
            rule = Escalation.load(folder)
            settings = replace(settings, precision=rule.precision, fusion=rule.fusion)
            second = _engine(folder / FALLBACK_FOLDER, settings, interface)
            engine = self.cascade = Cascade(engine, second, rule)
        elif (folder / ESCALATION_FILE).exists():
            engine = tempered(engine, Escalation.load(folder))
        super().__init__(engine, folder, interface, settings.max_batch_size, settings.streams)


def _engine(folder: Path, settings: Settings, interface: Interface) -> Engine:
    name = "parts" if (folder / PARTS_FOLDER).exists() else settings.runtime
    module = importlib.import_module(f".{name}_engine", __package__)
    engine: Engine = module.Engine(folder, settings, interface)
    if settings.precision != "fp16":
        return engine

    def refusing_overflow(feed: Feed) -> list[np.ndarray]:
        outputs = engine(feed)
        if not _finite(outputs) and _finite(feed):
            raise OverflowError(
                "These rows overflow fp16. Add rows like them to the data, and search again."
            )
        return outputs

    return refusing_overflow


def _finite(arrays: list[np.ndarray]) -> bool:
    return all(np.isfinite(each).all() for each in arrays)


def _load_pyfunc(data_path: str) -> Any:
    """MLflow's entry point."""
    model = Predictor(Path(data_path), Settings.load(Path(data_path)))

    def predict(data: Any) -> Any:
        return model.predict(data)

    # MLflow asks for the signature on every call, which is a third of its overhead.
    vars(predict)["__signature__"] = inspect.signature(predict)
    return SimpleNamespace(predict=predict, get_raw_model=lambda: model)
