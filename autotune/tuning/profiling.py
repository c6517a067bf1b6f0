"""`autotune profile`: the original alone, with no search."""

import math
import tempfile
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from autotune.config import Config
from autotune.host import lock
from autotune.host.sandbox import Sandbox
from autotune.measure.profile import TRACE_FILE, Profile
from autotune.measure.server import Server
from autotune.runtime.predictor import Predictor
from autotune.state import State
from autotune.storage import unfinished_name
from autotune.tuning.loader import Loader
from autotune.tuning.preparation import blaming_the_model, choose_hardware, gathered
from autotune.workload.bundle import Bundle

SECONDS = 4


@dataclass(frozen=True)
class Profiled:
    profile: Profile
    run_id: str
    trace: Path


def profile(config: Config, state: State) -> Profiled:
    hardware = choose_hardware(config)
    confines = hardware.confines(state.log)
    trace = state.logs / f"{config.name}-{TRACE_FILE}"
    with (
        gathered(config, state) as (downloaded, _),
        tempfile.TemporaryDirectory(prefix=unfinished_name(), dir=state.cache) as scratch,
        Sandbox(confines) as loader,
        blaming_the_model(),
    ):
        loader.start_hosting(Loader, config, downloaded, hardware.target, Path(scratch), None)
        from autotune.tracking import runs, store  # while the model loads

        client, bundle = store.connect(state), Bundle(Path(scratch))
        loader.wait()
        load = partial(Predictor, bundle.original, loader.ask(Loader.settings))
        with lock.exclusive(math.inf):
            found = loader.ask(Loader.profile, SECONDS, trace)
            loader.close()
            with Sandbox(confines) as fresh:
                fresh.host(Server, load, bundle.calibration, 1)
                found = replace(found, cold_start_ms=fresh.ask(Server.report, [0.0]).cold_start_ms)
    settings = config.model_dump(exclude_none=True)
    run = runs.SearchRun(client, state, config.name, "", settings, hardware.describe(), "profile")
    run.log_profile(found.as_json(), trace)
    run.end()
    return Profiled(found, run.id, trace)
