"""The errors that reach a user as one message."""

import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager

MAX_CAUSE_CHARACTERS = 300


class InputError(Exception):
    """The user's config, model or data cannot be used. Exit status 2."""


def summarise(error: BaseException) -> str:
    """An exception as one short line."""
    text = " ".join(str(error).split())
    return f"{type(error).__name__}: {text}"[:MAX_CAUSE_CHARACTERS].rstrip(": ")


@contextmanager
def as_input_error(context: str) -> Iterator[None]:
    """Blame whatever goes wrong in the block on the user's input."""
    try:
        yield
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"{context}: {summarise(error)}") from error


def require_extra(extra: str, *modules: str, needer: str = "This model") -> None:
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise InputError(
                f"{needer} needs {module}, from the '{extra}' extra. "
                f'In your autotune checkout, run: pip install ".[{extra}]"'
            )
