"""Everything that touches Ray."""

import os
import sys


def is_shared() -> bool:
    """Whether the user has a cluster: in RAY_ADDRESS, or joined by the calling program."""
    joined = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    return joined or os.environ.get("RAY_ADDRESS", "") not in ("local", "")
