"""CSV and TSV as people save them: any common separator, titles, empty rows, stray quotes."""

import csv
import io
import itertools
import re
from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from autotune.errors import InputError
from autotune.workload.data.lines import MAX_LINE_CHARACTERS, in_chunks, read_lines
from autotune.workload.data.rows import canonical

SEPARATORS = ("\t", ",", ";", "|")
SAMPLE_CHARACTERS = 1_000_000
SAMPLE_ROWS = 200
MAX_TITLE_ROWS = 10
_QUOTED = re.compile(r'"((?:[^"]|"")*)"')
_EXCELS_HINT = re.compile(r'"?sep=."?\n')

Record = tuple[int, list[str]]  # a line number and its cells


def read_delimited(path: Path, known_names: Collection[str]) -> Iterator[pd.DataFrame]:
    """Every cell as text, indexed by line number. `known_names` help to find the header."""
    csv.field_size_limit(max(MAX_LINE_CHARACTERS, csv.field_size_limit()))
    known = {canonical(name) for name in known_names}
    sample = "".join(next(in_chunks(_lines(path), len, SAMPLE_CHARACTERS), []))
    records = _records(path, _separator(sample, known), sample)
    if not (first := list(itertools.islice(records, SAMPLE_ROWS))):
        return
    start = _header_position(first, known)
    header_line, spelled = first[start]
    header = [name.strip() for name in spelled]
    width, least = len(header), _filled_width(header)
    body = (each for each in itertools.chain(first[start + 1 :], records) if each[1] != spelled)
    for chunk in in_chunks(body, lambda record: len("".join(record[1])) + 50 * width):
        for line, cells in chunk:
            if len(cells) == width:
                continue
            if len(cells) < least or _filled_width(cells) > width:
                raise InputError(
                    f"{path}, line {line}: {len(cells)} fields, where the header on line "
                    f"{header_line} has {width}. Quote any text that holds the separator."
                )
            cells[:] = (cells + [""] * width)[:width]
        lines, rows = zip(*chunk, strict=True)
        yield pd.DataFrame(list(rows), index=list(lines), columns=header, dtype=object)


def _lines(path: Path) -> Iterator[str]:
    lines = read_lines(path)
    first = next(lines, "")
    return itertools.chain(["\n" if _EXCELS_HINT.fullmatch(first) else first], lines)


def _separator(sample: str, known: set[str]) -> str | None:
    """The one that cuts the rows into equally many cells; None for a single column."""
    best, best_evidence = None, (False, 0.0, 0, 0)
    for separator in SEPARATORS:
        quoting: Any = csv.QUOTE_NONE if separator == "\t" else csv.QUOTE_MINIMAL
        reader = csv.reader(io.StringIO(sample), delimiter=separator, quoting=quoting)
        rows = list(itertools.islice((row for row in reader if "".join(row).strip()), SAMPLE_ROWS))
        top = rows[: MAX_TITLE_ROWS + 1]
        named = next((row for row in top if _names_known(row, known)), None)
        if not rows or (named is not None and len(named) == 1):
            continue
        width = len(named) if named else Counter(map(len, rows)).most_common(1)[0][0]
        start = next((at for at, row in enumerate(top) if len(row) == width), None)
        if width == 1 or start is None:
            continue
        share = sum(len(row) == width for row in rows[start:]) / len(rows[start:])
        evidence = (named is not None, share, -start, width)
        if (named or start == 0 or share > 0.9) and evidence > best_evidence:
            best, best_evidence = separator, evidence
    return best


def _records(path: Path, separator: str | None, sample: str) -> Iterator[Record]:
    def literal() -> Iterator[Record]:
        lines = (line.removesuffix("\n") for line in _lines(path))
        split = (line.split(separator) if separator else [line] for line in lines)
        return _filled(enumerate((list(map(_unquote, cells)) for cells in split), 1))

    def quoted() -> Iterator[Record]:
        return _filled(_quoted_records(path, separator or "\0", sample))

    if separator not in (None, "\t"):
        return quoted()
    # Such files are mostly written without quoting, and their text may start with a quote.
    table = itertools.dropwhile(lambda record: len(record[1]) < 2, literal())
    if separator and len({len(cells) for _, cells in table}) == 1:
        return literal()
    try:
        deque(quoted(), maxlen=0)
    except InputError:
        return literal()
    return quoted()


def _quoted_records(path: Path, separator: str, sample: str) -> Iterator[Record]:
    padded = re.search(rf'{re.escape(separator)} "', sample) is not None
    reader = csv.reader(_lines(path), delimiter=separator, strict=True, skipinitialspace=padded)
    line = 1
    try:
        for cells in reader:
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line}: a quote is not closed properly ({error})."
        ) from None


def _unquote(cell: str) -> str:
    quoted = _QUOTED.fullmatch(cell) if cell.startswith('"') else None
    return quoted[1].replace('""', '"') if quoted else cell


def _filled(records: Iterable[Record]) -> Iterator[Record]:
    return (record for record in records if "".join(record[1]).strip())


def _filled_width(cells: list[str]) -> int:
    return next((at + 1 for at in reversed(range(len(cells))) if cells[at].strip()), 0)


def _names_known(cells: list[str], known: set[str]) -> bool:
    return any(canonical(cell.strip(' "')) in known for cell in cells)


def _header_position(records: list[Record], known: set[str]) -> int:
    """The first row that is about as full as the data. Titles above it fill fewer cells."""
    top = [cells for _, cells in records[: MAX_TITLE_ROWS + 1]]
    usual = Counter(_filled_width(cells) for _, cells in records[:SAMPLE_ROWS]).most_common(1)[0][0]
    full = [at for at, cells in enumerate(top) if _filled_width(cells) >= usual]
    return next((at for at in full if _names_known(top[at], known)), full[0] if full else 0)
