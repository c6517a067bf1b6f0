"""The tensors that a model takes, as its rows show them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from autotune.errors import InputError, as_input_error
from autotune.runtime.manifest import ANY_SIZE, Interface, Tensor, common_shape
from autotune.workload.bundle import as_argument
from autotune.workload.corpus import Corpus
from autotune.workload.data.rows import stacked
from autotune.workload.models.source import Source

MEASURED_ROWS, MEASURED_IMAGES = 256, 24


def input_interface(source: Source, corpus: Corpus) -> Interface:
    if source.text:
        tensors = [Tensor(name, "int64", [ANY_SIZE]) for name in source.text.names]
        text: dict[str, Any] = {"padding": source.text.padding, "prompt": source.text.prompt}
        if corpus.pairs and (source.per_token or source.task == "embeddings"):
            raise InputError("This model takes one text a row. Set `inputs:` to one column.")
        return Interface(tensors, [], text=text | ({"pairs": corpus.pairs} if corpus.pairs else {}))
    if source.detector:
        sides = [source.detector["size"].get(side, ANY_SIZE) for side in ("height", "width")]
        return Interface(
            [Tensor("pixel_values", "float32", [3, *sides])], [], detector=source.detector
        )
    count = min(len(corpus), MEASURED_IMAGES if corpus.has_images else MEASURED_ROWS)
    rows = np.linspace(0, len(corpus) - 1, count).astype(int)
    arrays: Any = _preprocessed(source, corpus, rows) if source.preprocess else corpus.take(rows)
    tensors = [
        Tensor(name, str(each[0].dtype), common_shape(map(np.shape, each)))
        for name, each in arrays.items()
    ]
    omitted = [name for name in source.input_names if name not in arrays]
    return Interface(
        tensors, [], columns=corpus.columns, omitted=omitted, batch_limits=source.batch_limits
    )


def _preprocessed(source: Source, corpus: Corpus, rows: np.ndarray) -> dict[str, np.ndarray]:
    """Each row alone, since a batch may be padded to one size."""
    assert source.preprocess is not None
    found: dict[str, list[np.ndarray]] = {}
    for row in rows:
        with as_input_error("`preprocess` fails on the data"):
            ready = source.preprocess(as_argument(corpus.take([row])))
        if not isinstance(ready, Mapping):
            values = ready if isinstance(ready, tuple) else [ready]
            ready = {f"input_{at}": each for at, each in enumerate(values)}
            ready = dict(zip([*source.input_names, *ready], ready.values(), strict=False))
        for name, each in ready.items():
            if np.shape(each)[:1] != (1,) or np.asarray(each).dtype.kind not in "biuf":
                raise InputError("`preprocess` must return arrays of numbers, with an entry a row.")
            found.setdefault(name, []).append(np.asarray(each)[0])
    return source.as_arguments(
        {name: stacked(each) for name, each in found.items()}, "`preprocess`"
    )
