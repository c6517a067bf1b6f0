"""A fresh, supervised process: model libraries change global state, crash and hang."""

import contextlib
import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing import Pipe
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

import psutil

from autotune.host import lock
from autotune.host.forks import Fork
from autotune.host.tether import tether_group

Result = TypeVar("Result")
FailureKind = Literal["error", "crash", "timeout", "memory"]
POLL_S = 0.05
_PROJECT_ROOT = str(Path(__file__).parents[2])


class SandboxError(Exception):
    def __init__(self, kind: FailureKind, cause: str) -> None:
        super().__init__(cause)
        self.kind = kind

    def __reduce__(self) -> tuple[type["SandboxError"], tuple[FailureKind, str]]:
        return SandboxError, (self.kind, str(self))


@dataclass(frozen=True)
class Confines:
    """What a sandbox may use."""

    cores: list[int] = field(default_factory=lambda: sorted(os.sched_getaffinity(0)))
    threads: int | None = None  # default: one a core
    gpu: str | None = None
    memory_mb: float = math.inf
    timeout_s: float = math.inf  # of one call, not counting pauses
    deadline: float = math.inf  # on the time.monotonic clock
    log: Path = Path(os.devnull)


class Sandbox:
    def __init__(self, confines: Confines, nursery: Path | None = None) -> None:
        """With a nursery's address, it is forked from that, unless it uses a GPU."""
        self.confines = confines
        self._paused = False
        self._connection, far_end = Pipe()
        with far_end, confines.log.open("ab") as log:
            self._process = _start(confines, nursery, far_end.fileno(), log.fileno())
        self._tether = tether_group(self._process.pid)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def call(self, function: Callable[..., Result], *arguments: Any) -> Result:
        self._send("call", function, arguments)
        result: Result = self.wait()
        return result

    def host(
        self, factory: Callable[..., Any], *arguments: Any, timeout_s: float = math.inf
    ) -> None:
        """Make an object that stays in the sandbox, for `ask`."""
        self.start_hosting(factory, *arguments)
        self.wait(timeout_s)

    def ask(
        self, method: Callable[..., Result], *arguments: Any, timeout_s: float = math.inf
    ) -> Result:
        self._send("ask", method, arguments)
        result: Result = self.wait(timeout_s)
        return result

    def start_hosting(self, factory: Callable[..., Any], *arguments: Any) -> None:
        """Begin a `host` that `wait` ends."""
        self._send("host", factory, arguments)

    def start_asking(self, method: Callable[..., Any]) -> None:
        self._send("ask", method, ())

    def has_answered(self) -> bool:
        return self._connection.poll()

    def wait(self, timeout_s: float = math.inf) -> Any:
        timeout_s = min(timeout_s, self.confines.timeout_s)
        worked_s = 0.0
        try:
            while not self._connection.poll(POLL_S):
                worked_s += 0 if self._paused else POLL_S
                self._supervise(worked_s, timeout_s)
            outcome, result = self._connection.recv()
        except (EOFError, ConnectionError):
            raise self._crash() from None
        except BaseException:
            self.close()
            raise
        if outcome == "raised":
            raise result
        if outcome != "done":
            raise SandboxError(outcome, result)
        return result

    def pause(self, paused: bool = True) -> None:
        if paused != self._paused and self._process.returncode is None:
            self._paused = paused
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGSTOP if paused else signal.SIGCONT)

    def close(self) -> None:
        if self._connection.closed:
            return
        for process in self._family():  # some may have left the process group
            with contextlib.suppress(psutil.Error):
                process.kill()
        self._tether.communicate()
        self._process.wait()
        self._connection.close()

    def _send(self, verb: str, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        self.pause(False)
        try:
            self._connection.send((verb, function, arguments))
        except OSError:
            raise self._crash() from None

    def _supervise(self, worked_s: float, timeout_s: float) -> None:
        if self._process.poll() is not None:  # a child of its own may hold the pipe open
            raise EOFError
        if time.monotonic() > self.confines.deadline:
            raise lock.OutOfTime
        if worked_s > timeout_s:
            self._process.send_signal(signal.SIGUSR1)  # it logs where each thread stands
            time.sleep(POLL_S)
            raise SandboxError("timeout", f"no answer within {timeout_s:.0f} s")
        if psutil.Process(self._process.pid).memory_info().rss / 1e6 > self.confines.memory_mb:
            raise SandboxError("memory", f"out of memory: over {self.confines.memory_mb:.0f} MB")
        self.pause(lock.held_elsewhere())

    def _family(self) -> list[psutil.Process]:
        if self._process.returncode is None:
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(self._process.pid)
                return [process, *process.children(recursive=True)]
        return []

    def _crash(self) -> SandboxError:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout=2)
        self.close()
        status = self._process.returncode or 0
        if status == -signal.SIGKILL:
            return SandboxError("memory", "killed by the system, most likely out of memory")
        ending = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        return SandboxError("crash", f"the process crashed ({ending})")


def _start(
    confines: Confines, nursery: Path | None, pipe: int, log: int
) -> Fork | subprocess.Popen[bytes]:
    threads = str(confines.threads or len(confines.cores))
    environment = {
        "OMP_NUM_THREADS": threads,
        "MKL_NUM_THREADS": threads,
        "OPENBLAS_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": confines.gpu or "",
    }
    if nursery and not confines.gpu:
        with contextlib.suppress(EOFError, OSError):  # it has ended
            return Fork(nursery, pipe, log, confines.cores, environment)
    program = (
        f"import sys; sys.path.append({_PROJECT_ROOT!r}); "
        f"from autotune.host.child import serve; serve({pipe}, {confines.cores})"
    )
    return subprocess.Popen(
        [sys.executable, "-P", "-c", program],
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=log,
        env=os.environ | environment,
        pass_fds=[pipe],
        start_new_session=True,
    )
