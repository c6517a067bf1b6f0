"""Hashes, and writes that a kill cannot leave half done."""

import ctypes
import hashlib
import json
import os
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from autotune.errors import Obstacle

UNFINISHED_PREFIX = ".unfinished-"
LEAST_FREE_BYTES = 1_000_000
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def digest(*parts: Any) -> str:
    """A short stable hash of buffers and JSON-like values."""
    hasher = hashlib.sha256()
    for part in parts:
        if not isinstance(part, bytes | memoryview):
            part = json.dumps(part, sort_keys=True, default=str).encode()
        hasher.update(hashlib.sha256(part).digest())
    return hasher.hexdigest()[:20]


def unfinished_name(name: str = "") -> str:
    """Holds the writer's process ID, which tells whether anyone will still finish it."""
    return f"{UNFINISHED_PREFIX}{os.getpid()}-{name}"


def write_json(path: Path, content: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(unfinished_name(path.name))
    unfinished.write_text(json.dumps(content, indent=1))
    unfinished.replace(path)


@contextmanager
def new_folder(destination: Path) -> Iterator[Path]:
    """A folder to fill, which appears at `destination` whole or not at all."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=unfinished_name(), dir=destination.parent) as scratch:
        folder = Path(scratch, "new")
        folder.mkdir()
        try:
            yield folder
        finally:  # some libraries write half a file without a word
            require_space(folder)
        replace_folder(folder, destination)


def replace_folder(folder: Path, destination: Path) -> None:
    """In one step, where the file system can exchange two folders."""
    names = _AT_FDCWD, bytes(folder), _AT_FDCWD, bytes(destination)
    if not destination.exists():
        folder.rename(destination)
    elif ctypes.CDLL(None).renameat2(*names, _RENAME_EXCHANGE):
        destination.rename(folder.with_name("old"))
        folder.rename(destination)


def is_full(folder: Path) -> bool:
    return shutil.disk_usage(folder).free < LEAST_FREE_BYTES


def require_space(folder: Path) -> None:
    if is_full(folder):
        raise disk_full()


def disk_full() -> Obstacle:
    return Obstacle("The disk is full. Free some space, and the same command resumes.")


def blames_the_disk(error: BaseException) -> bool:
    """In the words of the system, SQLite and PyTorch."""
    phrases = ("no space left", "quota exceeded", "disk is full", "file write failed")
    return any(words in str(error).lower() for words in phrases)


def copy_files(source: Path, target: Path) -> None:
    """Not hard links: ONNX refuses to read weights from a file that has several."""
    shutil.copytree(source, target, dirs_exist_ok=True)


def folder_digest(folder: Path) -> str:
    return digest(*(digest(file.read_bytes()) for file in files_in(folder)))


def folder_mb(folder: Path) -> float:
    return sum(file.stat().st_size for file in files_in(folder)) / 1e6


def compressed_mb(folder: Path) -> float:
    """As gzip would send it."""
    return sum(len(zlib.compress(file.read_bytes(), level=1)) for file in files_in(folder)) / 1e6


def files_in(folder: Path) -> list[Path]:
    return sorted(f for f in folder.rglob("*") if f.is_file() and "__pycache__" not in f.parts)
