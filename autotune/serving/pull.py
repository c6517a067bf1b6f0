"""A registered model as a folder."""

import tempfile
from pathlib import Path

from autotune.errors import InputError
from autotune.serving import triton
from autotune.storage import new_folder
from autotune.tracking import checksums
from autotune.tracking.registry import Registry, Version

_PACKAGE = {
    "MLmodel",
    "code",
    "data",
    "conda.yaml",
    "python_env.yaml",
    "requirements.txt",
    checksums.FILE,
}


def pull(registry: Registry, version: Version, destination: Path) -> None:
    """Replaces an earlier pull, and nothing else."""
    if destination.exists() and not _holds_only_a_pull(destination):
        raise InputError(f"{destination} holds other files. Give a new or empty folder.")
    with new_folder(destination) as folder:
        registry.download(version, folder)


def pull_for_triton(registry: Registry, version: Version, repository: Path) -> None:
    """Other models in the repository stay."""
    destination = repository / registry.name
    if repository.is_file() or (destination.exists() and not triton.is_ours(destination)):
        raise InputError(f"{destination} holds a model that autotune did not write.")
    with tempfile.TemporaryDirectory() as scratch:
        (package := Path(scratch, "package")).mkdir()
        registry.download(version, package)
        if reason := triton.refusal(version, package):
            raise InputError(
                f"Triton cannot run version {version.number}, {version.provenance.recipe}: {reason}. "
                "Serve it with `autotune serve`, or promote another trial."
            )
        with new_folder(destination) as folder:
            triton.write(registry.name, version, package, folder)


def _holds_only_a_pull(folder: Path) -> bool:
    if not folder.is_dir():
        return False
    names = {entry.name for entry in folder.iterdir()}
    return not names or (names <= _PACKAGE and any(folder.glob("code/autotune_runtime_*")))
