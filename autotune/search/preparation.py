"""The start of a search. It imports little, so that the workload loads while the rest does."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import filelock

from autotune.backends import cache
from autotune.config import Config
from autotune.errors import InputError
from autotune.host.hardware import Hardware, detect_hardware
from autotune.host.lock import OutOfTime
from autotune.host.sandbox import Confines, Sandbox, SandboxError
from autotune.search.budget import Budget, format_duration
from autotune.search.space import Space, load_space
from autotune.state import State
from autotune.workload.bundle import Bundle

USABLE_MEMORY_SHARE = 0.9


@dataclass
class Preparation:
    config: Config
    budget: Budget
    state: State
    space: Space
    hardware: Hardware
    confines: Confines
    sandbox: Sandbox
    prepared: Bundle | None = None

    def raise_if_failed(self) -> None:
        if self.sandbox.has_answered():
            self.bundle()
        if self.budget.left_s <= 0:
            raise too_short(self.budget)

    def bundle(self) -> Bundle:
        if self.prepared is None:
            try:
                with self.sandbox:
                    self.prepared = Bundle(self.sandbox.wait())
            except OutOfTime:
                raise too_short(self.budget) from None
            except SandboxError as error:
                raise InputError(f"The model could not be run on its data: {error}") from None
        return self.prepared


def too_short(budget: Budget) -> InputError:
    return InputError(
        f"A budget of {format_duration(budget.seconds)} is too short to measure the original."
    )


@contextlib.contextmanager
def begin(config: Config, budget: Budget, state: State) -> Iterator[Preparation]:
    space = load_space(config.space)
    _check_files_exist(config)
    resources = config.resources
    if resources.gpus == 0 and config.target == "cuda":
        raise InputError("`target: cuda` needs a GPU, but `resources.gpus` is 0.")
    hardware = detect_hardware(
        config.target, resources.cores, resources.gpu_memory_mb, may_use_gpu=resources.gpus != 0
    )
    confines = Confines(
        cores=hardware.cores,
        gpu=hardware.gpu.uuid if hardware.gpu else None,
        memory_mb=USABLE_MEMORY_SHARE * hardware.memory_mb,
        deadline=budget.deadline,
        log=state.log,
    )
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(filelock.FileLock(state.folder / f"{config.name}.lock", timeout=0))
        except filelock.Timeout:
            raise InputError(
                f"A search for {config.name} is running in this folder already."
            ) from None
        for folder in (state.cache, state.recovered):
            stack.callback(cache.remove_unfinished, folder)
        sandbox = stack.enter_context(Sandbox(confines))
        sandbox.start(_prepare, config, state.cache, budget.seconds, hardware.target)
        yield Preparation(config, budget, state, space, hardware, confines, sandbox)


def _check_files_exist(config: Config) -> None:
    """Before a model is downloaded in vain."""
    for reference in (config.model, config.data, config.unlabelled, config.holdout, config.metric):
        if reference and Path(reference).is_absolute():
            path = Path(reference.rpartition(":")[0] if ".py:" in reference else reference)
            if not path.exists():
                raise InputError(f"{path} does not exist.")


def _prepare(config: Config, folder: Path, budget_s: float, device: str) -> Path:
    from autotune.workload.prepare import prepare

    return prepare(config, folder, budget_s, device)
