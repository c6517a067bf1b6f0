"""Text files of any length, a piece at a time."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import TypeVar

from autotune.errors import InputError

Item = TypeVar("Item")
MAX_LINE_CHARACTERS = 50_000_000
CHUNK_BYTES = 20_000_000


def read_lines(path: Path) -> Iterator[str]:
    number = 0
    with path.open(encoding="utf-8-sig") as file:
        try:
            for number, line in enumerate(iter(partial(file.readline, MAX_LINE_CHARACTERS), ""), 1):
                if len(line) == MAX_LINE_CHARACTERS:
                    raise InputError(
                        f"{path}, line {number} is over the limit of {MAX_LINE_CHARACTERS:,} characters."
                    )
                yield line
        except UnicodeDecodeError as error:
            number += 1 + error.object[: error.start].count(b"\n")
            raise InputError(
                f"{path} is not UTF-8 (near line {number}). Save it as UTF-8."
            ) from None


def in_chunks(
    items: Iterable[Item], size_of: Callable[[Item], int], most: int | None = None
) -> Iterator[list[Item]]:
    chunk, size, most = [], 0, most or CHUNK_BYTES
    for item in items:
        chunk.append(item)
        if (size := size + size_of(item)) >= most:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk
