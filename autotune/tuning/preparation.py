"""The start of a search. It imports little, so that the workload loads while the rest does."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import filelock

from autotune import cluster
from autotune.backends import cache
from autotune.config import MLFLOW_SCHEMES, Config
from autotune.errors import InputError
from autotune.host import lock
from autotune.host.hardware import Hardware, detect_hardware
from autotune.host.lock import OutOfTime
from autotune.host.sandbox import Sandbox, SandboxError
from autotune.measure.profile import Profile
from autotune.state import State
from autotune.storage import unfinished_name
from autotune.tuning.budget import Budget, format_duration
from autotune.tuning.loader import Loader
from autotune.tuning.space import Space, load_space
from autotune.workload.bundle import Bundle

if TYPE_CHECKING:
    from autotune.cluster.fleet import Fleet

PROFILE_SHARE, MOST_PROFILE_S = 0.005, 3  # of the budget


@dataclass
class Preparation:
    config: Config
    budget: Budget
    state: State
    space: Space
    hardware: Hardware  # of this machine
    sandbox: Sandbox
    origin: str | None  # the model's version, if it came from the registry
    prepared: Bundle | None = None

    def fleets(
        self, notice: Callable[[str], None]
    ) -> contextlib.AbstractContextManager[list["Fleet"]]:
        """Where variants are measured: first on the config's target."""
        from autotune.cluster import fleet

        if cluster.is_shared():
            return fleet.of_cluster(self.config, self.state, self.hardware, notice)
        return contextlib.nullcontext([fleet.Fleet(self.hardware)])

    def raise_if_failed(self) -> None:
        if self.sandbox.has_answered():
            self.bundle()
        if self.budget.left_s <= 0:
            raise too_short(self.budget)

    def bundle(self) -> Bundle:
        if self.prepared is None:
            try:
                with blaming_the_model():
                    self.sandbox.wait()
                    self.prepared = Bundle(self.sandbox.ask(Loader.folder))
            except OutOfTime:
                raise too_short(self.budget) from None
        return self.prepared

    def profile(self, trace: Path) -> Profile:
        """The last thing that the loaded model is needed for."""
        seconds = min(PROFILE_SHARE * self.budget.seconds, MOST_PROFILE_S)
        try:
            with self.sandbox, lock.exclusive(self.budget.deadline):
                timeout_s = self.budget.trial_timeout_s
                return self.sandbox.ask(Loader.profile, seconds, trace, timeout_s=timeout_s)
        except OutOfTime:
            raise too_short(self.budget) from None


@contextlib.contextmanager
def blaming_the_model() -> Iterator[None]:
    try:
        yield
    except SandboxError as error:
        raise InputError(f"The model could not be run on its data: {error}") from None


def too_short(budget: Budget) -> InputError:
    return InputError(
        f"A budget of {format_duration(budget.seconds)} is too short to measure the original."
    )


def choose_hardware(config: Config) -> Hardware:
    most, target = config.resources, config.target
    if most.gpus == 0 and target == "cuda":
        raise InputError("`target: cuda` needs a GPU, but `resources.gpus` is 0.")
    if target == "cuda" and cluster.is_shared():  # another node may have it
        target = "auto"
    return detect_hardware(target, most.cores, most.gpu_memory_mb, may_use_gpu=most.gpus != 0)


@contextlib.contextmanager
def gathered(config: Config, state: State) -> Iterator[tuple[Path | None, str | None]]:
    """Checks the user's files before any download. Gives an MLflow model's folder and version."""
    functions = (config.metric, config.preprocess, config.postprocess)
    for reference in (config.model, config.data, config.unlabelled, config.holdout, *functions):
        if reference and Path(reference).is_absolute():
            path = Path(reference.rpartition(":")[0] if ".py:" in reference else reference)
            if not path.exists():
                raise InputError(f"{path} does not exist.")
    if not config.model.startswith(MLFLOW_SCHEMES):
        yield None, None
        return
    from autotune.tracking import store

    with tempfile.TemporaryDirectory(prefix=unfinished_name(), dir=state.cache) as scratch:
        yield store.download(config.model, state, Path(scratch))


@contextlib.contextmanager
def begin(
    config: Config, budget: Budget, state: State, sized_for_s: float | None = None
) -> Iterator[Preparation]:
    """The rows in use are sized for the budget, or for an earlier search's."""
    space = load_space(config.space)
    hardware = choose_hardware(config)
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(filelock.FileLock(state.folder / f"{config.name}.lock", timeout=0))
        except filelock.Timeout:
            raise InputError(
                f"A search for {config.name} is running in this folder already."
            ) from None
        stack.enter_context(cache.in_use(state.cache))
        for folder in (state.cache, state.recovered):
            stack.callback(cache.remove_unfinished, folder)
        downloaded, origin = stack.enter_context(gathered(config, state))
        sandbox = stack.enter_context(Sandbox(hardware.confines(state.log, budget.deadline)))
        sandbox.start_hosting(
            Loader, config, downloaded, hardware.target, state.cache, sized_for_s or budget.seconds
        )
        yield Preparation(config, budget, state, space, hardware, sandbox, origin)
