"""Numbers as people read them."""


def figure(value: float) -> str:
    """Three significant digits, or all of the whole number."""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
