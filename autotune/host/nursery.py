"""A warmed-up process that sandboxes are forked from: imports take longer than most builds."""

import contextlib
import gc
import math
import socket
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from autotune.host.forks import fork_for_clients
from autotune.host.sandbox import Confines, Sandbox
from autotune.host.tether import scratch_folder


@contextlib.contextmanager
def nursery(confines: Confines, warm_up: Callable[[], None]) -> Iterator[Path]:
    """Gives its address at once. Should `warm_up` fail, sandboxes start afresh."""
    # A fork cannot use a pool of OpenMP threads that its parent has started, nor its GPU.
    confines = replace(confines, threads=1, gpu=None)
    with scratch_folder("/tmp") as folder, Sandbox(confines) as sandbox:  # only we may enter it
        sandbox.host(_listen, address := folder / "nursery")

        def start() -> None:
            try:
                sandbox.call(_warm_up, warm_up)
                sandbox.start_asking(fork_for_clients)
            except Exception:
                sandbox.close()

        (starting := threading.Thread(target=start, daemon=True)).start()
        try:
            yield address
        finally:
            sandbox.confines = replace(confines, deadline=-math.inf)  # which ends a wait
            starting.join()


def _listen(address: Path) -> socket.socket:
    return socket.create_server(str(address), family=socket.AF_UNIX)


def _warm_up(warm_up: Callable[[], None]) -> None:
    """The collector takes a third of the imports' time, and would go on visiting their objects."""
    gc.disable()
    warm_up()
    gc.freeze()
    gc.enable()
