"""Finds the fastest variant of a PyTorch model that keeps its accuracy."""

from typing import TYPE_CHECKING, Any

from autotune import runtime  # noqa: F401  (turns library telemetry off before any import)
from autotune.errors import InputError

if TYPE_CHECKING:
    from autotune.api import SearchResult, search

__all__ = ["InputError", "SearchResult", "search"]
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    """On first use, since every worker and `--help` import this package."""
    if name not in __all__:
        raise AttributeError(f"module 'autotune' has no attribute {name!r}")
    import importlib

    return getattr(importlib.import_module("autotune.api"), name)
