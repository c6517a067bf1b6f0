"""Hashes, and writes that a kill cannot leave half done."""

import hashlib
import json
import os
import shutil
import tempfile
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


def link_files(source: Path, target: Path) -> None:
    """Give `target` the files of `source` that it lacks, without a second copy on disk."""
    for file in _files(source):
        if not (link := target / file.relative_to(source)).exists():
            link.parent.mkdir(parents=True, exist_ok=True)
            link.hardlink_to(file)


def folder_digest(folder: Path) -> str:
    return digest(*(digest(file.read_bytes()) for file in _files(folder)))


def folder_mb(folder: Path, split_links: bool = False) -> float:
    """With `split_links`, a file's size is shared among the folders that hold it."""
    found = [file.stat() for file in _files(folder)]
    return sum(each.st_size / (each.st_nlink if split_links else 1) for each in found) / 1e6


def _files(folder: Path) -> list[Path]:
    return sorted(f for f in folder.rglob("*") if f.is_file() and "__pycache__" not in f.parts)
