"""The errors that reach a user as one message."""

import importlib.util
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

MAX_CAUSE_CHARACTERS = 300


class InputError(Exception):
    """The user's config, model or data cannot be used. Exit status 2."""


class Obstacle(Exception):
    """The machine or a service stands in the way, through no fault of a recipe. Exit status 1."""


def summarise(error: BaseException) -> str:
    """An exception as one short line."""
    text = " ".join(str(error).split())
    return f"{type(error).__name__}: {text}"[:MAX_CAUSE_CHARACTERS].rstrip(": ")


def last_message(said: str) -> str:
    """A command's one message, which follows its progress."""
    return f"\n{said}".rpartition("\nError: ")[2].strip()[-1000:]


@contextmanager
def as_input_error(context: str) -> Iterator[None]:
    """Blame whatever goes wrong in the block on the user's input."""
    try:
        yield
    except (InputError, Obstacle):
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


@contextmanager
def only_saves_time() -> Iterator[None]:
    """Logs a failure and goes on, for work that nothing depends on."""
    try:
        yield
    except Exception:
        traceback.print_exc()
