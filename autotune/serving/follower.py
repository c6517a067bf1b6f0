"""Whatever an alias points to now, loaded."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from autotune.host.tether import scratch_folder
from autotune.measure.server import load_packaged
from autotune.runtime.manifest import Interface, Settings
from autotune.state import State
from autotune.tracking import store
from autotune.tracking.package import variant_of
from autotune.tracking.registry import Registry, Version


class Served:
    def __init__(self, registry: Registry, version: Version) -> None:
        self.number = version.number
        self._lifetime = contextlib.ExitStack()  # an engine may read its files later
        (package := self._lifetime.enter_context(scratch_folder()) / "package").mkdir()
        try:
            registry.download(version, package)
            self._model = load_packaged(package)
        except BaseException:
            self.close()
            raise
        interface = Interface.load(variant_of(package))
        self.batch_size = Settings.load(variant_of(package)).batch_size
        # Padding, or the user's own function, could show one caller something of another's rows.
        padded = interface.text and any(each.varies for each in interface.outputs)
        self._joins = not padded and not interface.postprocess

    def close(self) -> None:
        self._lifetime.close()

    def answer(self, requests: Sequence[Any]) -> list[Any]:
        """The outputs or the error of each. Several make one call, unless one of them is bad."""
        if self._joins and len(requests) > 1:
            with contextlib.suppress(Exception):
                return _parted(
                    self._model.predict(_joined(requests)), list(map(count_rows, requests))
                )
        return list(map(self._alone, requests))

    def _alone(self, request: Any) -> Any:
        try:
            return self._model.predict(request)
        except Exception as error:
            return error


@dataclass(frozen=True)
class Follower:
    name: str
    alias: str
    folder: Path  # of the state
    environment: dict[str, str]  # MLflow's address and credentials

    def newer_than(self, served: Served | None) -> Served | None:
        os.environ.update(self.environment)
        registry = Registry(store.connect_existing(State(self.folder)), self.name)
        version = registry.required(self.alias)
        return None if served and served.number == version.number else Served(registry, version)


def count_rows(request: Any) -> int:
    return len(next(iter(request.values())) if isinstance(request, Mapping) else request)


def _joined(requests: Sequence[Any]) -> Any:
    if not isinstance(requests[0], Mapping):
        return [row for each in requests for row in each[:]]
    if any(
        each.keys() != requests[0].keys() or len(set(map(len, each.values()))) > 1
        for each in requests
    ):
        raise ValueError("They do not fit together.")
    return {name: _joined([each[name] for each in requests]) for name in requests[0]}


def _parted(outputs: Any, counts: list[int]) -> list[Any]:
    if isinstance(outputs, Mapping):
        parts = zip(*(_parted(each, counts) for each in outputs.values()), strict=True)
        return [dict(zip(outputs, each, strict=True)) for each in parts]
    return [
        outputs[end - count : end] for count, end in zip(counts, np.cumsum(counts), strict=True)
    ]
