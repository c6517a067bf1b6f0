"""Runs the model on a few rows, to learn its interface and to refuse what cannot be served."""

import copy
import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from autotune.errors import InputError, as_input_error
from autotune.phrases import listing
from autotune.runtime.feeds import feeder
from autotune.runtime.manifest import ANY_SIZE, Feed, Interface, Tensor, common_shape
from autotune.runtime.pickles import load_function
from autotune.runtime.pipeline import Pipeline
from autotune.runtime.torch_engine import to_array, to_tensors
from autotune.workload import boxes
from autotune.workload.adapters import LENGTHS, Flat
from autotune.workload.bundle import ONLY_OUTPUT, as_argument, by_name
from autotune.workload.corpus import Corpus
from autotune.workload.metrics import Outputs, all_finite
from autotune.workload.models.source import Source
from autotune.workload.signature import input_interface

SAMPLE_ROWS = 5
SAME_OUTPUT_TOLERANCE = 1e-2  # of the largest value; far above rounding, far below a real change
SAME_BOXES = 0.8  # a box near the threshold may come and go


def inspect_model(source: Source, corpus: Corpus, folder: Path) -> tuple[Flat, Interface, Outputs]:
    """`folder` holds the tokenizer and the functions. The outputs are those of the first rows.

    Sets the source's task where the outputs show it.
    """
    interface = input_interface(source, corpus)
    names = [tensor.name for tensor in interface.inputs]
    by_keyword = set(names) <= set(source.input_names) and source.form == "module"
    module = Flat(source.module, names if by_keyword else None).eval()
    indices = np.arange(SAMPLE_ROWS) % len(corpus)
    rows = as_argument(corpus.take(indices))
    singles = [as_argument(corpus.take([row])) for row in indices.tolist()]
    given = ", ".join(f"{each.name}: {each.dtype} {each.shape}" for each in interface.inputs)
    if corpus.columns:
        given += f", from the columns {listing(corpus.columns)}"
    with as_input_error(f"The model fails on its data ({given})"), torch.no_grad():
        feeds = [feed for _, feed in feeder(interface, folder).stream(rows, SAMPLE_ROWS)]
        interface = _with_outputs(interface, module, feeds, source.per_token)

        def engine(feed: Feed) -> list[np.ndarray]:
            return list(map(to_array, module(*to_tensors(feed))))

        unfinished = Pipeline(engine, folder, interface, SAMPLE_ROWS).unfinished
        together, alone = unfinished(rows), list(map(unfinished, singles))
        if source.library_predict and not source.preprocess:
            _check_against_library(source, singles, alone)
    if postprocess := load_function(folder, "postprocess"):
        takes_inputs = _required_arguments(postprocess) > 1
        with as_input_error("`postprocess` fails on the model's outputs"):
            finished = [
                postprocess(*(copy.deepcopy(each), data)[: 1 + takes_inputs])
                for each, data in zip([together, *alone], [rows, *singles], strict=True)
            ]
        scored = _can_be_scored(finished[0]) and not source.per_token
        interface = replace(interface, postprocess={"takes_inputs": takes_inputs, "scored": scored})
        together, *alone = finished if scored else [together, *alone]
    if boxes.are_boxes(together):
        source.task = "boxes"
        with torch.no_grad():
            interface = _with_any_image_size(interface, module, feeds[0])
    elif any(isinstance(each, list) for each in _values(together)):
        raise InputError(
            "The model's outputs change their shape from row to row, and are not boxes. "
            "Set `postprocess` to a function that makes arrays of one shape of them."
        )
    return module, interface, _checked(together, alone)


def _with_outputs(
    interface: Interface, module: Flat, feeds: list[Feed], per_token: bool
) -> Interface:
    """From a batch of several rows, and one row of each other shape."""
    feed, others = feeds[0], feeds[1:]
    if len(feed[0]) == 1 and not interface.batch_limits:
        feed = [each.repeat(2, axis=0) for each in feed]
    module.listed = not interface.batch_limits and _is_listed(module, feed)
    samples = [module.named_outputs(*to_tensors(each)) for each in (feed, *others)]
    if not samples[0]:
        raise InputError("The model's forward returns no tensor.")
    module.output_names = list(samples[0])
    tensors = []
    for name, tensor in samples[0].items():
        if tensor.shape[:1] != (len(feed[0]),) and not module.listed:
            raise InputError(
                f"The model's output {name or 'tensor'} must have one entry a row, "
                f"but {len(feed[0])} rows gave shape {tuple(tensor.shape)}."
            )
        shape = common_shape(
            each[name].shape[1:] for each in samples if each[name].ndim == tensor.ndim
        )
        shape = [ANY_SIZE, *shape[1:]] if per_token else shape
        if name != LENGTHS:
            tensors.append(Tensor(name or ONLY_OUTPUT, str(to_array(tensor).dtype), shape))
    named = "" not in samples[0]
    return replace(interface, outputs=tensors, named_outputs=named, listed_outputs=module.listed)


def _is_listed(module: Flat, feed: Feed) -> bool:
    """Whether forward returns a list with an entry a row, and not a fixed number of outputs."""

    def has_an_entry_a_row(feed: Feed) -> bool:
        output = module.call(*to_tensors(feed))
        return isinstance(output, list) and len(output) == len(feed[0])

    return has_an_entry_a_row([each[:1] for each in feed]) and has_an_entry_a_row(feed)


def _with_any_image_size(interface: Interface, module: Flat, feed: Feed) -> Interface:
    """A detector may take sizes that its data does not show."""
    [image, *others] = interface.inputs
    if others or len(image.shape) != 3 or image.shape[0] > 4 or not interface.listed_outputs:
        return interface
    height, width = feed[0].shape[2:]
    try:
        module(*to_tensors([feed[0][:1, :, : height * 3 // 4, : width * 7 // 8]]))
    except Exception:
        return interface
    return replace(interface, inputs=[replace(image, shape=[image.shape[0], ANY_SIZE, ANY_SIZE])])


def _check_against_library(source: Source, singles: list[Any], ours: list[Any]) -> None:
    assert source.library_predict is not None
    theirs = list(map(source.library_predict, singles))
    found, expected = ([by_name(each)[ONLY_OUTPUT] for each in side] for side in (ours, theirs))
    if not _same_rows(found, expected, bool(source.detector)):
        raise InputError("This model preprocesses its rows in a way that autotune cannot serve.")


def _checked(together: Any, alone: list[Any]) -> Outputs:
    outputs = by_name(together)
    if not all_finite(outputs):
        raise InputError("The model fails on its data: it gives NaN or infinity.")
    for name, array in outputs.items():
        expected = [by_name(each)[name] for each in alone]
        if not _same_rows(np.split(array, SAMPLE_ROWS), expected, boxes.are_boxes(together)):
            raise InputError(
                "The model gives a row different outputs alone and in a batch, even in eval "
                "mode, so no variant can be checked against it. Is dropout or sampling still on?"
            )
    return outputs


def _same_rows(found: list[np.ndarray], expected: list[np.ndarray], are_boxes: bool) -> bool:
    if are_boxes:
        agreement = boxes.agreement(np.concatenate(found), np.concatenate(expected))
        return agreement(np.arange(len(found))) >= SAME_BOXES
    return all(map(_same, found, expected))


def _same(in_batch: np.ndarray, alone: np.ndarray) -> bool:
    """A row in a batch may have padding after its own values."""
    expected = alone.astype(float).ravel()
    difference = np.abs(np.ravel(in_batch)[: expected.size] - expected)
    return bool((difference <= SAME_OUTPUT_TOLERANCE * np.abs(expected).max() + 1e-6).all())


def _required_arguments(function: Callable[..., Any]) -> int:
    parameters = inspect.signature(function).parameters.values()
    return sum(e.default is e.empty and e.kind <= e.POSITIONAL_OR_KEYWORD for e in parameters)


def _values(outputs: Any) -> list[Any]:
    return list(outputs.values()) if isinstance(outputs, Mapping) else [outputs]


def _can_be_scored(finished: Any) -> bool:
    """Boxes or floats are. Names and class numbers would hide how near a change came."""
    return boxes.are_boxes(finished) or all(
        isinstance(each, np.ndarray | torch.Tensor)
        and np.asarray(each).dtype.kind == "f"
        and each.shape[:1] == (SAMPLE_ROWS,)
        for each in _values(finished)
    )
