"""Runs one job as the command that a user would type, so that nothing of it stays in the daemon."""

import contextlib
import json
import signal
import subprocess
import sys
import time
from typing import Any

from autotune.daemon.database import Job
from autotune.errors import last_message
from autotune.host.tether import tether_group
from autotune.state import State
from autotune.storage import write_json

REGRESSED = 3  # the exit status of `autotune check`
STOP_S = 15
OVERDUE_S = 120  # past its budget
_KEPT = (
    "promoted", "model_uri", "speedup", "trials", "withheld", "run_id",
    "version", "accuracy_kept", "regressions",
)  # fmt: skip


class Worker:
    def __init__(self, job: Job, state: State) -> None:
        self.job = job
        self._started = time.monotonic()
        self._log = state.log_of(f"job-{job.id}")
        self._config, self._result = (self._log.with_suffix(e) for e in (".yaml", ".json"))
        write_json(self._config, job.config)
        options = [
            "--json",
            "--budget",
            f"{job.budget_s:f}s",
            *["--unattended"] * (job.kind == "search"),
        ]
        with self._log.open("w") as log, self._result.open("w") as result:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "autotune", job.kind, self._config, *options],
                cwd=state.folder.parent,
                stdin=subprocess.DEVNULL,
                stdout=result,
                stderr=log,
                start_new_session=True,
            )
        self._tether = tether_group(self._process.pid)

    def has_ended(self) -> bool:
        overdue = time.monotonic() > self._started + self.job.budget_s + OVERDUE_S
        return self._process.poll() is not None or overdue

    def close(self) -> dict[str, Any] | str:
        """Stops it if need be. Gives its outcome, or the cause of its failure."""
        self._process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(STOP_S)
        self._tether.communicate()
        status, printed = self._process.wait(), self._result.read_text()
        self._config.unlink()
        self._result.unlink()
        if status in (0, REGRESSED):
            return {key: value for key, value in json.loads(printed).items() if key in _KEPT}
        if status < 0:
            return f"Its process ended: {signal.strsignal(-status)}."
        return last_message(self._log.read_text(errors="replace"))
