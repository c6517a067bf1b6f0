"""Hashes, and writes that a kill cannot leave half done."""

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

UNFINISHED_PREFIX = ".unfinished-"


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
        yield folder
        if destination.exists():
            destination.rename(Path(scratch, "old"))
        shutil.move(folder, destination)


def copy_files(source: Path, target: Path) -> None:
    """Not hard links: ONNX refuses to read weights from a file that has several."""
    shutil.copytree(source, target, dirs_exist_ok=True)


def folder_digest(folder: Path) -> str:
    return digest(*(digest(file.read_bytes()) for file in _files(folder)))


def folder_mb(folder: Path) -> float:
    return sum(file.stat().st_size for file in _files(folder)) / 1e6


def compressed_mb(folder: Path) -> float:
    """As gzip would send it."""
    return sum(len(zlib.compress(file.read_bytes(), level=1)) for file in _files(folder)) / 1e6


def _files(folder: Path) -> list[Path]:
    return sorted(f for f in folder.rglob("*") if f.is_file() and "__pycache__" not in f.parts)
