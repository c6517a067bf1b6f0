"""Runs the model on a few rows, to learn its interface and to refuse what cannot be served."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from autotune.errors import InputError, as_input_error
from autotune.runtime.feeds import Feed, feeder
from autotune.runtime.manifest import TOKEN_AXIS, Interface, Tensor
from autotune.runtime.torch_engine import to_array, to_tensors
from autotune.workload.adapters import Flat
from autotune.workload.bundle import ONLY_OUTPUT
from autotune.workload.corpus import Corpus
from autotune.workload.data.rows import Inputs, listing
from autotune.workload.metrics import Outputs
from autotune.workload.models.source import Source

SAMPLE_ROWS = 5
SAME_OUTPUT_TOLERANCE = 1e-2  # of the largest value; far above rounding, far below a real change


def inspect_model(source: Source, corpus: Corpus, folder: Path) -> tuple[Flat, Interface, Outputs]:
    """`folder` holds the tokenizer. The outputs are those of the first rows."""
    rows = corpus.take(np.arange(SAMPLE_ROWS) % len(corpus))
    interface = _inputs(source, rows, corpus.columns)
    names = [tensor.name for tensor in interface.inputs]
    by_keyword = set(names) <= set(source.input_names)
    module = Flat(source.module, names if by_keyword else None).eval()
    feeds = feeder(interface, folder)
    [(order, feed)] = feeds.batches(rows, SAMPLE_ROWS)
    given = ", ".join(f"{name}: {a.dtype} {a.shape}" for name, a in zip(names, feed, strict=True))
    if corpus.columns:
        given += f", from the columns {listing(corpus.columns)}"
    with as_input_error(f"The model fails on its data ({given})"):
        together = _run(module, feed)
        alone = [_run(module, each) for _, each in feeds.batches(rows, 1)]
    if not together:
        raise InputError("The model's forward returns no tensor.")
    for name, array in together.items():
        if array.shape[:1] != (SAMPLE_ROWS,):
            raise InputError(
                f"The model's output {name or 'tensor'} must have one entry a row, "
                f"but {SAMPLE_ROWS} rows gave shape {array.shape}."
            )
        if not np.isfinite(array).all():
            raise InputError("The model fails on its data: it gives NaN or infinity.")
        if not all(_same(row, each[name]) for row, each in zip(array, alone, strict=True)):
            raise InputError(
                "The model gives a row different outputs alone and in a batch, even in eval "
                "mode, so no variant can be checked against it. Is dropout or sampling still on?"
            )
    if source.library_predict and isinstance(rows, list) and isinstance(order, list):
        with torch.inference_mode():
            expected = [np.asarray(source.library_predict([rows[row]])) for row in order]
        if not all(map(_same, together[""], expected)):
            raise InputError("This model preprocesses text in a way that autotune cannot serve.")
    module.output_names = list(together)
    outputs = {name or ONLY_OUTPUT: array for name, array in together.items()}
    tensors = [
        Tensor(
            name, str(a.dtype), [TOKEN_AXIS, *a.shape[2:]] if source.per_token else [*a.shape[1:]]
        )
        for name, a in outputs.items()
    ]
    return module, replace(interface, outputs=tensors, named_outputs="" not in together), outputs


def _inputs(source: Source, rows: Inputs, columns: list[str] | None) -> Interface:
    if isinstance(rows, dict):
        tensors = [Tensor(name, str(a.dtype), list(a.shape[1:])) for name, a in rows.items()]
        return Interface(tensors, [], columns=columns)
    assert source.text is not None
    tensors = [Tensor(name, "int64", [TOKEN_AXIS]) for name in source.text.names]
    return Interface(
        tensors, [], text={"padding": source.text.padding, "prompt": source.text.prompt}
    )


def _run(module: Flat, feed: Feed) -> Outputs:
    with torch.no_grad():
        return {name: to_array(t) for name, t in module.named_outputs(*to_tensors(feed)).items()}


def _same(in_batch: np.ndarray, alone: np.ndarray) -> bool:
    """A row in a batch may have padding after its own values."""
    expected = alone.astype(float).ravel()
    difference = np.abs(np.ravel(in_batch)[: expected.size] - expected)
    return bool((difference <= SAME_OUTPUT_TOLERANCE * np.abs(expected).max() + 1e-6).all())
