"""The inside of a sandbox: runs what its parent sends."""

import contextlib
import faulthandler
import os
import signal
import traceback
from multiprocessing.connection import Connection
from pathlib import Path

from autotune.errors import InputError, Obstacle, summarise
from autotune.storage import blames_the_disk, disk_full


def serve(descriptor: int, cores: list[int]) -> None:
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    os.sched_setaffinity(0, cores)
    os.set_inheritable(descriptor, False)
    with contextlib.suppress(OSError):  # when memory runs out, the kernel should end this first
        Path("/proc/self/oom_score_adj").write_text("1000")
    parent = Connection(descriptor)
    resident = None
    while True:
        try:
            verb, function, arguments = parent.recv()
            if verb == "host":
                resident, result = function(*arguments), None
            else:
                result = function(resident, *arguments) if verb == "ask" else function(*arguments)
            parent.send(("done", result))
        except Exception as error:
            with contextlib.suppress(OSError):
                traceback.print_exc()
            if blames_the_disk(error):
                parent.send(("raised", disk_full()))
            elif isinstance(error, InputError | Obstacle):
                parent.send(("raised", error))
            else:
                parent.send(("memory" if _is_out_of_memory(error) else "error", summarise(error)))


def _is_out_of_memory(error: Exception) -> bool:
    # Each runtime has its own exception for it.
    phrases = ("out of memory", "allocate memory", "bad_alloc", "failed to allocate")
    return isinstance(error, MemoryError) or any(words in str(error).lower() for words in phrases)
