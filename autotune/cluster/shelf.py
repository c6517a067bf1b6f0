"""A state folder's entries, copied between machines that share no disk."""

import os
import shutil
import tempfile
from pathlib import Path

from autotune.storage import files_in, replace_folder, require_space, unfinished_name

CHUNK_BYTES = 16 * 2**20
Listing = list[tuple[Path, int, int]]  # each file's name, size and time of change


class Shelf:
    """Entries are folders, named by their path under the root."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def listing(self, entry: Path) -> Listing:
        folder = self._root / entry
        found = {file.relative_to(folder): file.stat() for file in files_in(folder)}
        return [(name, stat.st_size, int(stat.st_mtime)) for name, stat in found.items()]

    def read(self, file: Path, offset: int) -> bytes:
        with (self._root / file).open("rb") as opened:
            opened.seek(offset)
            return opened.read(CHUNK_BYTES)

    def stage(self, entry: Path) -> Path:
        (parent := (self._root / entry).parent).mkdir(parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(prefix=unfinished_name(), dir=parent), "new")

    def append(self, file: Path, content: bytes, changed_at: int) -> None:
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("ab") as opened:
            opened.write(content)
        os.utime(file, (changed_at, changed_at))

    def commit(self, staged: Path, entry: Path) -> None:
        require_space(staged)
        replace_folder(staged, self._root / entry)
        shutil.rmtree(staged.parent)


def mirror(entry: Path, source: Shelf, target: Shelf) -> None:
    """Unless the source lacks it, or the target has the same."""
    listing = source.listing(entry)
    if not listing or listing == target.listing(entry):
        return
    staged = target.stage(entry)
    for name, size, changed_at in listing:
        for offset in range(0, max(size, 1), CHUNK_BYTES):
            target.append(staged / name, source.read(entry / name, offset), changed_at)
    target.commit(staged, entry)
