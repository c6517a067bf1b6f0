"""CSV and TSV as people save them: any common separator, titles, empty rows, stray quotes."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from autotune.errors import InputError
from autotune.workload.data.rows import Rows, canonical, refuse_oversize

SEPARATORS = ("\t", ",", ";", "|")
SAMPLE_CHARACTERS = 1_000_000
SAMPLE_ROWS = 200
MAX_TITLE_ROWS = 10
_QUOTED = re.compile(r'"((?:[^"]|"")*)"')

Record = tuple[int, list[str]]  # a line number and its cells


def _read_text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path} is not UTF-8 (at byte {error.start}). Save it as UTF-8."
        ) from None
    refuse_oversize(str(path), rows=text.count("\n"))
    return text


def read_lines(path: Path) -> Rows:
    """One text a line."""
    return Rows(str(path), texts=[line for line in _read_text(path).split("\n") if line.strip()])


def read_delimited(path: Path, known_names: Collection[str]) -> pd.DataFrame:
    """Every cell as text, indexed by line number. `known_names` help to find the header."""
    text = _read_text(path)
    csv.field_size_limit(max(len(text), csv.field_size_limit()))
    text = re.sub(r'\A"?sep=."?(?=\n)', "", text)  # Excel's hint
    known = {canonical(name) for name in known_names}
    separator = _separator(text[:SAMPLE_CHARACTERS], known)
    records = _records(text, separator, path)
    if not records:
        raise InputError(f"{path} has no rows.")
    start = _header_position(records, known)
    header = [name.strip() for name in records[start][1]]
    body = [record for record in records[start + 1 :] if record[1] != records[start][1]]
    for line, cells in body:
        if len(cells) < _filled_width(header) or _filled_width(cells) > len(header):
            raise InputError(
                f"{path}, line {line}: {len(cells)} fields, where the header on line "
                f"{records[start][0]} has {len(header)}. Quote any text that holds the separator."
            )
    width = len(header)
    return pd.DataFrame(
        [(cells + [""] * width)[:width] if len(cells) != width else cells for _, cells in body],
        index=[line for line, _ in body],
        columns=header,
        dtype=object,
    )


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


def _records(text: str, separator: str | None, path: Path) -> list[Record]:
    if separator in (None, "\t"):
        # Such files are mostly written without quoting, and their text may start with a quote.
        literal = _filled(
            (number, [_unquote(cell) for cell in (line.split(separator) if separator else [line])])
            for number, line in enumerate(text.split("\n"), 1)
        )
        widths = {len(cells) for _, cells in itertools.dropwhile(lambda r: len(r[1]) < 2, literal)}
        if separator and len(widths) == 1:
            return literal
        try:
            return _filled(_quoted_records(text, separator or "\0", path))
        except InputError:
            return literal
    return _filled(_quoted_records(text, separator, path))


def _quoted_records(text: str, separator: str, path: Path) -> Iterator[Record]:
    padded = re.search(rf'{re.escape(separator)} "', text[:SAMPLE_CHARACTERS]) is not None
    reader = csv.reader(
        io.StringIO(text), delimiter=separator, strict=True, skipinitialspace=padded
    )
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


def _filled(records: Iterator[Record]) -> list[Record]:
    return [record for record in records if "".join(record[1]).strip()]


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
