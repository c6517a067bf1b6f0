"""Processes that one process forks for others, so that they start with its imports."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from multiprocessing import reduction
from multiprocessing.connection import Client, Connection
from pathlib import Path
from typing import NoReturn

from autotune.host.child import serve


class Fork:
    """Such a process, in a group of its own, with what a sandbox uses of `subprocess.Popen`."""

    def __init__(
        self, address: Path, pipe: int, log: int, cores: list[int], environment: dict[str, str]
    ) -> None:
        self.returncode: int | None = None
        self._keeper = Client(str(address))
        self._keeper.send((cores, environment))
        for descriptor in (pipe, log):
            reduction.send_handle(self._keeper, descriptor, 0)
        self.pid: int = self._keeper.recv()

    def poll(self, timeout: float | None = 0) -> int | None:
        if self.returncode is None and self._keeper.poll(timeout):
            self.returncode = -signal.SIGHUP  # if the keeper is gone
            with self._keeper, contextlib.suppress(EOFError, OSError):
                self.returncode = self._keeper.recv()
        return self.returncode

    def wait(self, timeout: float | None = None) -> None:
        if self.poll(timeout) is None:
            raise subprocess.TimeoutExpired(str(self.pid), timeout or 0)

    def send_signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.pid, number)


def fork_for_clients(listener: socket.socket) -> NoReturn:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # which reaps the keepers
    while True:
        with Connection(listener.accept()[0].detach()) as client:
            if not os.fork():
                try:
                    listener.close()
                    _keep(client)
                finally:
                    os._exit(1)


def _keep(client: Connection) -> None:
    """Only a parent learns how a process ended, so each has one that tells the client."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    cores, environment = client.recv()
    pipe, log = reduction.recv_handle(client), reduction.recv_handle(client)
    if pid := os.fork():
        os.close(pipe)
        os.setpgid(pid, pid)
        client.send(pid)
        client.send(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        return
    client.close()
    for stream in (sys.stdout, sys.stderr):
        os.dup2(log, stream.fileno())
    os.environ.update(environment)
    if torch := sys.modules.get("torch"):  # which read its variable when it was imported
        torch.set_num_threads(int(environment["OMP_NUM_THREADS"]))
    try:
        serve(pipe, cores)
    except SystemExit as ending:
        os._exit(ending.code if isinstance(ending.code, int) else 1)
