"""A package's files, as `sha256sum` lists them."""

import hashlib
from pathlib import Path

from autotune.errors import Obstacle
from autotune.storage import files_in

FILE = "SHA256SUMS"


def write(package: Path) -> str:
    """Returns the list's own checksum, which the registry keeps."""
    files = [file for file in files_in(package) if file != package / FILE]
    lines = (f"{_sha256(file)}  {file.relative_to(package)}\n" for file in files)
    (package / FILE).write_text("".join(lines))
    return _sha256(package / FILE)


def verify(package: Path, expected: str) -> None:
    def require(name: str, checksum: str) -> None:
        if not (package / name).is_file() or _sha256(package / name) != checksum:
            raise Obstacle(
                f"The model's {name} is missing, or has changed since it was registered."
            )

    require(FILE, expected)
    for line in (package / FILE).read_text().splitlines():
        checksum, _, name = line.partition("  ")
        require(name, checksum)


def _sha256(file: Path) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()
