"""The user's own code, which is pickled by value."""

import json
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .manifest import FUNCTIONS_FOLDER

CODE_FOLDER = "code"
ENVIRONMENT_FILE = "environment.json"


def python_version() -> str:
    return f"{sys.version_info.major}.{sys.version_info.minor}"


def admit(folder: Path) -> None:
    """Call it before loading a pickle from this folder."""
    needed = json.loads((folder / ENVIRONMENT_FILE).read_text())["python"]
    if needed != python_version():  # it holds bytecode
        raise RuntimeError(f"This model's own code needs Python {needed}, not {python_version()}.")
    if (code := folder / CODE_FOLDER).is_dir() and str(code) not in sys.path:
        sys.path.append(str(code))  # for imports inside functions


def load_function(artifact: Path, name: str) -> Callable[..., Any] | None:
    file = artifact / FUNCTIONS_FOLDER / f"{name}.pickle"
    if not file.exists():
        return None
    admit(file.parent)
    function: Callable[..., Any] = pickle.loads(file.read_bytes())
    return function
