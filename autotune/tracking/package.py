"""An artifact as an MLflow model that needs no autotune."""

import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Any

import mlflow.pyfunc

from autotune import runtime
from autotune.runtime.manifest import FORMAT, Interface, Settings
from autotune.storage import digest

_VARIANT = "variant"


def save_package(
    path: Path, artifact: Path, settings: Settings, packages: Sequence[str], transform: Path
) -> None:
    interface = Interface.load(artifact)
    needed = {"mlflow", "numpy", *packages, *(["tokenizers"] if interface.text else [])}
    needed |= {"pillow"} if interface.detector else set()
    sources = sorted(Path(runtime.__file__).parent.glob("*.py"))
    # Named by its content, so that models from two releases load in one process.
    name = f"autotune_runtime_{digest(*(file.read_bytes() for file in sources))}"
    with tempfile.TemporaryDirectory() as scratch:
        code = Path(scratch, name)
        code.mkdir()
        for file in sources:
            shutil.copyfile(file, code / file.name)
        data = Path(scratch, _VARIANT)
        data.mkdir()
        settings.save(data)
        if transform.exists():
            shutil.copy(transform, data)
        mlflow.pyfunc.save_model(
            str(path),
            loader_module=f"{name}.predictor",
            data_path=str(data),
            code_paths=[str(code)],
            # A local tag such as +cpu names a build that an index does not have.
            pip_requirements=[
                f"{p}=={metadata.version(p).partition('+')[0]}" for p in sorted(needed)
            ],
            metadata={"autotune_format": FORMAT, "interface": asdict(interface)},
        )
    skipped = shutil.ignore_patterns("__pycache__")
    shutil.copytree(artifact, variant_of(path), ignore=skipped, dirs_exist_ok=True)


def variant_of(package: Path) -> Path:
    """The artifact inside it."""
    return package / "data" / _VARIANT


def load_package(path: Path | str) -> Any:
    """As a user loads it."""
    return mlflow.pyfunc.load_model(str(path))
