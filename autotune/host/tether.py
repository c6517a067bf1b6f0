"""Clean-up that happens however this process ends, even by kill -9."""

import contextlib
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path


def tether(command: str, *arguments: str) -> subprocess.Popen[bytes]:
    """A shell that runs the command once its input closes: by `communicate`, or as we end."""
    return subprocess.Popen(
        ["sh", "-c", f"read _; {command}", "sh", *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )


def tether_group(leader: int) -> subprocess.Popen[bytes]:
    return tether(f"kill -9 -{leader}")


@contextlib.contextmanager
def scratch_folder(parent: str | None = None) -> Iterator[Path]:
    folder = tempfile.mkdtemp(prefix="autotune-", dir=parent)
    # It waits for dying processes, which could write there again.
    with tether('sleep 1; rm -rf "$1"', folder) as cleaner:
        try:
            yield Path(folder)
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            cleaner.kill()
