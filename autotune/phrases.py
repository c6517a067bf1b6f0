"""Numbers and names as people read them."""

from collections.abc import Sequence
from typing import Any


def figure(value: float) -> str:
    """Three significant digits, or all of the whole number."""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def listing(names: Sequence[Any], most: int = 8) -> str:
    shown = ", ".join(f"`{str(name)[:40]}`" for name in names[:most])
    return shown + (f" and {len(names) - most} more" if len(names) > most else "")
