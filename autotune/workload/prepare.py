"""A loaded model and its rows -> bundle."""

import math
import time
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from autotune.config import Config
from autotune.errors import InputError, as_input_error
from autotune.host.hardware import library_versions
from autotune.runtime.feeds import TextFeeder
from autotune.runtime.manifest import ANY_SIZE, Interface
from autotune.runtime.predictor import Predictor
from autotune.storage import digest, folder_mb, new_folder
from autotune.workload import eager, usercode
from autotune.workload.bundle import FORMAT, SEARCH_ROWS, Bundle, Facts, Part, clamp
from autotune.workload.corpus import Corpus
from autotune.workload.data.rows import MAX_BYTES, Inputs, stacked
from autotune.workload.fingerprint import structure_fingerprint
from autotune.workload.labels import UNSCORED, token_classes
from autotune.workload.loading import Loaded
from autotune.workload.metrics import Truth, all_finite
from autotune.workload.models.source import Source
from autotune.workload.splits import CALIBRATION_ROWS, Split, split_rows
from autotune.workload.task import choose_scoring, settle_scoring

# The original is slow, so the rows that it must score are sized to shares of the budget.
SEARCH_SHARE, HOLDOUT_SHARE, TRAINING_SHARE = 0.05, 0.3, 0.4
ENOUGH_TO_PROVE, FURTHER_HOLDOUT_SHARE = 800, 0.18  # at 99%; more admit bolder variants
ENOUGH_TO_RANK, ENOUGH_TO_COMPARE = 600, 200  # by decisions; by a distance from the original
TRAINING_ROWS = range(CALIBRATION_ROWS, 200_001)
LEAST_IMAGE_SIDE = 32
HOLDOUT_ROWS = range(32, 50_001)
PROBE_ROWS = 8
LONG_SAMPLE_S, TEXT_SAMPLE_SHARE = 0.5, 0.005  # of 8 rows; of the budget
PARTS = ("training", "search", "holdout", "probes")
REFERENCE_CALL_ROWS = 256


@dataclass(frozen=True)
class _Workload:
    source: Source
    corpus: Corpus
    labels: dict[int, Any]
    split: Split


def prepare(config: Config, loaded: Loaded, cache: Path, budget_s: float, device: str) -> Path:
    source, corpus, interface, sample = (
        loaded.source,
        loaded.corpus,
        loaded.interface,
        loaded.sample,
    )
    scoring, labels = choose_scoring(config, source, corpus, sample)
    strata = np.array([_stratum(labels.get(row)) for row in range(len(corpus))])
    split = split_rows(corpus.keys, corpus.files, corpus.groups, strata, bool(labels))
    workload = _Workload(source, corpus, labels, split)
    parts = [_content(workload, rows) for rows in (split.calibration, split.search, split.holdout)]
    first_row = corpus.take(split.calibration[:1])  # shows a changed image transform
    stored = [a[0].tobytes() for a in first_row.values()] if isinstance(first_row, dict) else []
    source_key = digest(loaded.fingerprint, parts, interface, *stored, *loaded.additions)
    metric_files = _metric_files(config)
    metric_code = sorted(digest(file.read_bytes()) for file in metric_files)
    key = digest(FORMAT, source_key, scoring, metric_code, library_versions(), device)
    destination = cache / f"workload-{key}"
    if destination.exists() and _still_fits(Bundle(destination).facts, budget_s):
        return destination

    with new_folder(destination) as folder:
        bundle = Bundle(folder)
        loaded.save_original(bundle)
        eager.save_transform(source, bundle.transform)
        if metric_files:
            root = usercode.split_reference(config.metric)[0].parent
            eager.copy_code(metric_files, root, bundle.metric_code)
        with as_input_error("The model does not load again"):
            original = Predictor(bundle.original, loaded.settings(device))
        bundle.calibration.save_inputs(corpus.take(split.calibration[:CALIBRATION_ROWS]))
        row_s = _seconds_a_row(original, bundle.calibration, device, budget_s)
        affordable = budget_s / row_s
        if affordable * HOLDOUT_SHARE < min(HOLDOUT_ROWS.start, len(split.holdout)):
            raise InputError(
                f"The budget is too short to measure the original, which takes {row_s:.1f} s a row."
            )
        storable = MAX_BYTES / max(sum(map(len, stored)), 1)
        ranking_rows = max(ENOUGH_TO_RANK, len(split.search) // 2)  # the rest is for recovery
        if scoring.task != "classes" and not labels:
            ranking_rows = max(ENOUGH_TO_COMPARE, len(split.search) // 4)
        ration = partial(_ration, split, storable, ranking_rows, config.accuracy_floor)
        search, training, holdout = ration(affordable)
        bundle.training.save_inputs(corpus.take(training))
        started = _work_s(device)
        search_truth = _write_rows(bundle.search, search, workload, original)
        truth = _write_rows(bundle.holdout, holdout, workload, original)
        # A slow moment can triple the first figure, by which rounds of recovery are sized.
        row_s = min(row_s, (_work_s(device) - started) / (len(search) + len(holdout)))
        any_size = interface.inputs[0].shape[1:] == [ANY_SIZE] * 2
        _write_probes(bundle.probes, holdout[:PROBE_ROWS], workload, original, any_size)
        scoring = settle_scoring(scoring, truth)
        started = time.perf_counter()
        original_score = scoring.score(truth.reference, truth)
        scoring_s = time.perf_counter() - started
        [(_, feed)] = original.feeder.batches(bundle.calibration.inputs([0]), 1)
        is_plain = not interface.batch_limits and not (interface.postprocess or {}).get("scored")
        bundle.save_facts(
            Facts(
                source=source_key,
                holdout_key=parts[-1],
                unheld_keys=parts[:-1],
                structure=structure_fingerprint(
                    source, asdict(interface), bundle.longest_text, library_versions()
                ),
                scoring=scoring,
                labelled=truth.labels is not None,
                search_labelled=search_truth.labels is not None,
                rows={name: len(getattr(bundle, name)) for name in PARTS},
                holdout_available=min(len(split.holdout), clamp(storable, HOLDOUT_ROWS)),
                budget_s=budget_s,
                row_bytes=0 if interface.text else sum(each[0].nbytes for each in feed),
                output_bytes=sum(each[0].nbytes for each in sample.values()),
                form=source.form,
                layers=_notable_layers(source.module),
                linear_share=source.linear_share or _linear_share(source.module),
                weights_mb=_weights_mb(source, bundle),
                row_s=row_s,
                can_downsample=_takes_one_image(interface) and scoring.task != "boxes",
                can_cascade=scoring.task == "classes"
                and len(interface.outputs) == 1
                and not source.per_token
                and is_plain,
                original_score=original_score,
                scoring_s=scoring_s,
                sampled=corpus.sampled,
                rationed=list(map(len, ration(math.inf))) != list(map(len, ration(affordable))),
            )
        )
    return destination


def _ration(
    split: Split, storable: float, ranking_rows: int, floor: float, affordable: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The search's, recovery's and the gate's rows, if the budget would score `affordable` in all."""
    search = split.search[
        : clamp(min(affordable * SEARCH_SHARE, storable, ranking_rows), SEARCH_ROWS)
    ]
    training = split.training(len(search))
    training = training[: clamp(min(affordable * TRAINING_SHARE, storable), TRAINING_ROWS)]
    # A stricter floor needs more rows to prove as much.
    enough = ENOUGH_TO_PROVE * max(1, 0.01 / max(1 - floor, 1e-6))
    held = min(affordable * HOLDOUT_SHARE, max(enough, affordable * FURTHER_HOLDOUT_SHARE))
    return search, training, split.holdout[: clamp(min(held, storable), HOLDOUT_ROWS)]


def _takes_one_image(interface: Interface) -> bool:
    [first, *others] = interface.inputs
    is_image = len(first.shape) == 3 and min(first.shape[1:]) >= LEAST_IMAGE_SIDE
    return is_image and first.dtype.startswith("float") and not others


def _weights_mb(source: Source, bundle: Bundle) -> float:
    weights = sum(weight.numel() for weight in source.module.parameters())
    return folder_mb(bundle.original) if source.onnx_file else weights * 4 / 1e6


def _notable_layers(module: torch.nn.Module) -> list[str]:
    kinds = {
        "convolution": torch.nn.Conv2d,
        "batch norm": torch.nn.BatchNorm2d,
        "layer norm": torch.nn.LayerNorm,
    }
    return [n for n, kind in kinds.items() if any(isinstance(e, kind) for e in module.modules())]


def _stratum(label: Any) -> float:
    return (
        float(np.ravel(label)[0])
        if isinstance(label, np.number | np.ndarray) and np.size(label)
        else 0.0
    )


def _content(workload: _Workload, rows: np.ndarray) -> str:
    """A hash of these rows, their labels and which of them belong together."""
    texts = workload.corpus.take(rows) if workload.source.text else None  # keys ignore case
    keys = [workload.corpus.keys[row] for row in rows]
    labels = [np.asarray(workload.labels.get(row)).tolist() for row in rows]
    spelled = sorted(texts) if texts else None
    return digest(keys, labels, spelled, len(np.unique(workload.split.units[rows])))


def _metric_files(config: Config) -> set[Path]:
    if ".py:" not in config.metric:
        return set()
    return usercode.imported_by(usercode.split_reference(config.metric)[0])[0]


def _still_fits(facts: Facts, budget_s: float) -> bool:
    return budget_s == facts.budget_s or (budget_s > facts.budget_s and not facts.rationed)


def _work_s(device: str) -> float:
    """A clock of CPU time, which a pause does not move."""
    threads = torch.get_num_threads() if device == "cpu" else 1  # one spins while a GPU works
    return time.process_time() / threads


def _seconds_a_row(original: Predictor, part: Part, device: str, budget_s: float) -> float:
    # A few texts are mostly padding, and would cost the search two thirds of its rows.
    spare_s = TEXT_SAMPLE_SHARE * budget_s if isinstance(original.feeder, TextFeeder) else 0
    with as_input_error("The model fails on its data"):
        original.predict(part.inputs(range(1 if device == "cpu" else 64)))  # loads its kernels
        for rows in (2, 8, 64):
            started = _work_s(device)
            original.predict(part.inputs(range(rows)))
            seconds = max(_work_s(device) - started, 1e-6)
            if seconds > max(LONG_SAMPLE_S, spare_s) * max(1, 8 / rows):
                break
    return seconds / rows


def _linear_share(module: torch.nn.Module) -> float:
    """Embedding tables are left out: they cost no arithmetic."""
    sizes = {
        layer: sum(weight.numel() for weight in layer.parameters(recurse=False))
        for layer in module.modules()
        if not isinstance(layer, torch.nn.Embedding)
    }
    linear = sum(size for layer, size in sizes.items() if isinstance(layer, torch.nn.Linear))
    return linear / max(sum(sizes.values()), 1)


def _write_rows(part: Part, rows: np.ndarray, workload: _Workload, original: Predictor) -> Truth:
    labelled = all(row in workload.labels for row in rows)
    labels = [workload.labels[row] for row in rows] if labelled else None
    inputs = workload.corpus.take(rows)
    return _write(part, inputs, labels, workload.split.units[rows], workload.source, original)


def _write_probes(
    part: Part, rows: np.ndarray, workload: _Workload, original: Predictor, any_size: bool
) -> None:
    inputs = workload.corpus.take(rows)
    if isinstance(inputs, list):
        pairs = not isinstance(inputs[0], str)
        joined = " ".join(each[0] if pairs else each for each in inputs)
        odd = ["", joined[:3], joined[:600], (joined + " more") * (1 + 4000 // (len(joined) + 5))]
        if workload.source.text:  # a `preprocess` of the user's may refuse what the data lacks
            inputs += zip(odd, odd[::-1], strict=True) if pairs else odd
    elif workload.source.task == "boxes" and len(inputs) == 1 and any_size:
        [(name, images)] = inputs.items()
        cropped = [each[:, : each.shape[1] * 3 // 4] for each in images[:2]]
        inputs = {name: stacked([*images[:2], *cropped])}
    count = len(inputs if isinstance(inputs, list) else next(iter(inputs.values())))
    # Together, all texts would be padded to the longest.
    call_rows = 1 if isinstance(inputs, list) else REFERENCE_CALL_ROWS
    _write(part, inputs, None, np.arange(count), workload.source, original, call_rows)


def _write(
    part: Part,
    inputs: Inputs,
    labels: Any,
    units: np.ndarray,
    source: Source,
    original: Predictor,
    call_rows: int = REFERENCE_CALL_ROWS,
) -> Truth:
    part.save_inputs(inputs)
    if source.per_token and isinstance(original.feeder, TextFeeder) and isinstance(inputs, list):
        if labels and source.preprocess:
            raise InputError("`preprocess` would move the words from under their tags.")
        feeder, is_language = original.feeder, source.task == "language"
        encodings = feeder.tokenizer.encode_batch(inputs) if labels else feeder.encode(inputs)
        classes = np.full((len(inputs), max(map(len, encodings))), UNSCORED)
        for row, encoding in enumerate(encodings):
            if is_language:
                classes[row, : len(encoding.ids[1:])] = encoding.ids[1:]
            else:
                found = token_classes(inputs[row], encoding, labels[row]) if labels else 0
                classes[row, : len(encoding)] = found
        scored = classes != UNSCORED
        part.save_scored_tokens(scored, classes if is_language else None)
        labels, units = labels and classes[scored], np.repeat(units, scored.sum(axis=1))
    with as_input_error("The model fails on its data"):
        reference = part.collect(original.scored_instead or original.predict, call_rows)
    if not all_finite(reference):
        raise InputError("The model fails on its data: some rows give NaN or infinity.")
    truth = Truth(reference, None if labels is None else np.asarray(labels), units)
    part.save_truth(truth)
    return truth
