"""Clean-up that happens however this process ends, even by kill -9."""

import contextlib
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path


def tether_group(leader: int) -> subprocess.Popen[bytes]:
    """Ends that process group once its input closes: by `communicate`, or as we end."""
    return _shell(f"read _; kill -9 -{leader}")


@contextlib.contextmanager
def scratch_folder(parent: str | None = None) -> Iterator[Path]:
    folder = tempfile.mkdtemp(prefix="autotune-", dir=parent)
    # As an orphan, since Ray kills a worker's children. It waits for others that are dying there.
    cleaner = _shell('exec 3<&0; (read _ <&3 || { sleep 1; rm -rf "$1"; }) &', folder)
    try:
        yield Path(folder)
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        cleaner.communicate(b"\n")


def _shell(script: str, *arguments: str) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        ["sh", "-c", script, "sh", *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
