"""Finds the fastest variant of a PyTorch model that keeps its accuracy."""

from autotune import runtime  # noqa: F401  (turns library telemetry off before any import)

__version__ = "0.1.0"
