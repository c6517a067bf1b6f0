"""A table file as a stream of DataFrames, indexed by line or row number, or as a sample of them."""

import json
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from autotune.errors import as_input_error
from autotune.workload.data.delimited import read_delimited
from autotune.workload.data.lines import CHUNK_BYTES, in_chunks, read_lines

# A search uses no more.
SAMPLE_ROWS, SAMPLE_BYTES = 300_000, 2_000_000_000


def _numbered_lines(path: Path) -> Iterator[dict[int, str]]:
    filled = (each for each in enumerate(read_lines(path), 1) if each[1].strip())
    return map(dict, in_chunks(filled, lambda each: len(each[1]) + 200))


def _read_texts(path: Path, _: Collection[str]) -> Iterator[pd.DataFrame]:
    for lines in _numbered_lines(path):
        texts = [line.removesuffix("\n") for line in lines.values()]
        yield pd.DataFrame({"text": texts}, index=list(lines), dtype=object)


def _read_json_lines(path: Path, _: Collection[str]) -> Iterator[pd.DataFrame]:
    for lines in _numbered_lines(path):
        records = []
        for number, line in lines.items():
            with as_input_error(f"{path}, line {number} is not a JSON object"):
                records.append({**json.loads(line)})
        yield pd.DataFrame(records, index=list(lines), dtype=object)


def _read_parquet(path: Path, _: Collection[str]) -> Iterator[pd.DataFrame]:
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(path) as file:
        layout, first = file.metadata, 1
        size = sum(layout.row_group(at).total_byte_size for at in range(layout.num_row_groups))
        rows = max(1, min(SAMPLE_ROWS // 4, CHUNK_BYTES * layout.num_rows // max(size, 1)))
        for batch in file.iter_batches(rows):
            yield batch.to_pandas().set_axis(range(first, first := first + len(batch)))


READERS: dict[str, Callable[[Path, Collection[str]], Iterator[pd.DataFrame]]] = {
    ".csv": read_delimited,
    ".tsv": read_delimited,
    ".jsonl": _read_json_lines,
    ".ndjson": _read_json_lines,
    ".parquet": _read_parquet,
    ".txt": _read_texts,
}


def sample(chunks: Iterable[pd.DataFrame]) -> tuple[pd.DataFrame, int]:
    """All rows, or as many as a search uses, drawn evenly. Also gives how many there were."""
    held: list[pd.DataFrame] = []
    lots: list[np.ndarray] = []
    random, total, most, highest = np.random.default_rng(0), 0, SAMPLE_ROWS, 1.0

    def thin_out() -> float:
        table, drawn = pd.concat(held), np.concatenate(lots)
        kept = np.sort(np.argsort(drawn)[:most])
        held[:], lots[:] = [table.iloc[kept]], [drawn[kept]]
        return float(lots[0].max())

    for chunk in chunks:
        total += len(chunk)
        row_bytes = chunk.head(100).memory_usage(deep=True).sum() / len(chunk.head(100))
        most = min(most, max(1, int(SAMPLE_BYTES / row_bytes)))
        drawn = random.random(len(chunk))
        held.append(chunk[drawn <= highest])
        lots.append(drawn[drawn <= highest])
        if sum(map(len, lots)) > 1.5 * most:
            highest = thin_out()
    if held:
        thin_out()
    return held[0] if held else pd.DataFrame(), total
