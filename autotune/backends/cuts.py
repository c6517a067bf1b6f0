"""The steps that make a module smaller, before any runtime sees it."""

import itertools
import time
import traceback
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from autotune.backends.base import Build, Step
from autotune.errors import only_saves_time
from autotune.recipe import Recipe, Round
from autotune.runtime.cpu import int8_can_saturate
from autotune.runtime.feeds import TextFeeder, feeder
from autotune.storage import copy_files, new_folder
from autotune.workload.bundle import Facts, clamp

if TYPE_CHECKING:
    from autotune.compress.legacy import Cuts

RANKINGS_FILE = "rankings.pt"
AUGMENTED_SHARE = 0.6  # or more, where there are few rows
ROWS_THAT_SUFFICE = 2000
BATCH_BYTES, BATCH_ROWS, BATCH_TEXTS = 5_000_000, range(4, 257), 32
CHECKED_ONE_IN, CHECKED_BATCHES = 8, 4
RECENTRING_ROWS = 192
SORTED_BATCHES = 8  # texts are drawn for this many batches at once, to match their lengths
# A survey reads rows for this share of the budget, by the original's speed.
SURVEY_SHARE, SURVEY_ROWS, SURVEY_MAX_S = 0.02, range(48, 8193), 20


def steps(recipe: Recipe, facts: Facts, by_size: bool) -> list[Step]:
    """Balancing is first, or it would move trained weights off their grid.

    Downsampling is next, since it decides what each layer costs and carries.
    """
    balanced = not facts.mostly_linear and (recipe.is_cut or recipe.quantization == "static")
    balanced &= facts.form == "module"
    found = [Step(balance)] if balanced else []
    found += [Step(downsample, (recipe.downsampling,))] if recipe.downsampling else []
    pruned = 0.0
    if recipe.inherited:
        found, pruned = [Step(inherit, (recipe.inherited,))], recipe.recovery[0].pruning
    for ratio, seconds, bits in (*recipe.recovery, Round(recipe.pruning, 0)):
        if ratio > pruned:
            further = round(1 - (1 - ratio) / (1 - pruned), 4)
            found += [Step(survey, (by_size,), awaited=True), Step(prune, (further,))]
            pruned = ratio
        if seconds:
            found.append(Step(recover, (seconds, bits, len(found)), recovery_s=seconds))
    return found + ([Step(sparsify, (recipe.sparsity,))] if recipe.sparsity else [])


def sparsify(build: Build, share: float) -> None:
    from autotune.backends import modules
    from autotune.compress.sparsity import zero_smallest

    modules.save_eager(zero_smallest(modules.load_module(build.source), share), build)


def downsample(build: Build, ratio: float) -> None:
    from autotune.backends import modules
    from autotune.compress import downsample as downsampling

    module = modules.load_module(build.source)
    way = downsampling.downsample(module, ratio, _sample(build), _logits(build), _fast_bf16(build))
    _save(module, build, replace(_cuts(build), downsampling=(ratio, way)))


def balance(build: Build) -> None:
    from autotune.backends import modules
    from autotune.compress import balance as balancing

    module, example = modules.load_module(build.source), modules.example(build)
    try:
        scales = balancing.balance(module, example, _sample(build))
    except Exception:  # it only refines int8, which must not be lost with it
        traceback.print_exc()
        module, scales = modules.load_module(build.source), {}
    _save(module, build, replace(_cuts(build), scales=scales))


def survey(build: Build, by_size: bool) -> None:
    import torch

    from autotune.backends import modules
    from autotune.compress.prune import rank_parts

    facts, module = build.bundle.facts, modules.load_module(build.source)
    row_s = _seconds_a_row_on_cpu(build, module) if build.hardware.gpu else facts.row_s
    rows = clamp(min(SURVEY_SHARE * facts.budget_s, SURVEY_MAX_S) / row_s, SURVEY_ROWS)
    batches = itertools.islice(_feeds(build, seed=0), -(-rows // _batch_rows(facts)))
    torch.set_flush_denormal(True)
    rankings = rank_parts(
        module, modules.example(build), batches, _logits(build), _fast_bf16(build), by_size
    )
    _save(module, build, _cuts(build))
    torch.save(rankings, build.target / RANKINGS_FILE)


def prune(build: Build, ratio: float) -> None:
    import torch

    from autotune.backends import modules
    from autotune.compress import prune as pruning

    rankings = torch.load(build.source / RANKINGS_FILE, weights_only=False, mmap=True)
    module = modules.load_module(build.source)
    mixtures = pruning.prune(module, ratio, modules.example(build), rankings)
    _save(module, build, _cuts(build).narrowed(mixtures))


def inherit(build: Build, name: str) -> None:
    from autotune.backends import modules
    from autotune.compress import legacy
    from autotune.compress.recentre import recentre

    module, folder = modules.load_module(build.source), build.legacy.with_name(name)
    legacy.inherit(module, modules.example(build), folder)
    if build.bundle.facts.can_cascade and _logits(build):
        recentre(module, *_answered_rows(build))
    _save(module, build, legacy.Cuts.load(folder))
    with new_folder(build.legacy) as handed_on:
        copy_files(folder, handed_on)


def _answered_rows(build: Build) -> tuple[list[Any], Any]:
    """Feeds of the first search rows, and the original's scores of them."""
    bundle, facts = build.bundle, build.bundle.facts
    rows = bundle.search.inputs(range(min(len(bundle.search), RECENTRING_ROWS)))
    batches = feeder(bundle.interface, bundle.original).batches(rows, _batch_rows(facts))
    order = np.concatenate([place for place, _ in batches])
    [wanted] = _tensors([bundle.search.truth().reference[facts.scoring.output][order]])
    return [_tensors(feed) for _, feed in batches], wanted


def recover(build: Build, seconds: int, bits: int | None, seed: int) -> None:
    import torch

    from autotune.backends import modules
    from autotune.compress import recover as recovery

    torch.set_flush_denormal(True)
    hardware, gpu = build.hardware, build.hardware.trainer
    if gpu and hardware.gpu_memory_mb:
        share = hardware.gpu_memory_mb * 1e6 / torch.cuda.get_device_properties(0).total_memory
        torch.cuda.set_per_process_memory_fraction(min(share, 1.0))
    known, size = build.bundle.training, _batch_rows(build.bundle.facts)
    checked = checked_rows(build.bundle.facts)
    rows = known.inputs(range(len(known) - checked, len(known)))
    checks = feeder(build.bundle.interface, build.bundle.original).batches(rows, size)
    course = recovery.Course(
        teacher=modules.load_module(build.bundle.original),
        feeds=_feeds(build, seed, len(known) - checked),
        checks=[_tensors(feed) for _, feed in checks],
        classes=_logits(build),
        seconds=seconds,
        device="cuda" if gpu else "cpu",
        bf16=(gpu or hardware).computes_in("bf16"),
        bits=bits,
        saturates=not hardware.gpu and int8_can_saturate(),
        checkpoint=build.checkpoint,
    )
    trained = recovery.recover(modules.load_module(build.source), course)
    _save(trained, build, cuts := _cuts(build))
    _bequeath(trained, build, cuts)
    build.checkpoint.unlink(missing_ok=True)


def _bequeath(trained: Any, build: Build, cuts: "Cuts") -> None:
    from autotune.backends import modules
    from autotune.compress import legacy

    original = modules.load_module(build.bundle.original)
    with only_saves_time():  # for a later search
        legacy.bequeath(trained, original, modules.example(build), cuts, build.legacy)


def _cuts(build: Build) -> "Cuts":
    from autotune.compress.legacy import Cuts

    return Cuts.load(build.source)


def _save(module: Any, build: Build, cuts: "Cuts") -> None:
    from autotune.backends import modules

    modules.save_eager(module, build)
    cuts.save(build.target)


def _feeds(build: Build, seed: int, first_rows: int | None = None) -> Iterator[Any]:
    """Batches of training rows, most of them augmented, without end."""
    from autotune.compress.augment import augment, lexicon

    bundle, generator = build.bundle, np.random.default_rng(seed)
    feeds, size = feeder(bundle.interface, bundle.original), _batch_rows(build.bundle.facts)
    known = first_rows or len(bundle.training)
    words = lexicon(feeds.tokenizer) if isinstance(feeds, TextFeeder) else []
    drawn = size * (SORTED_BATCHES if bundle.interface.text else 1)
    plain_share = (1 - AUGMENTED_SHARE) * min(1, known / ROWS_THAT_SUFFICE)
    for number in itertools.count():
        rows = bundle.training.inputs(generator.choice(known, drawn, known < drawn).tolist())
        unseen = number % 2 == 0 and number * drawn < 2 * known
        if not unseen and generator.random() > plain_share:
            rows = augment(rows, generator, words)
        batches = feeds.batches(rows, size)
        yield from (_tensors(batches[at][1]) for at in generator.permutation(len(batches)))


def _seconds_a_row_on_cpu(build: Build, module: Any) -> float:
    import torch

    feed = _sample(build)[0]
    started = time.thread_time()
    with torch.no_grad():
        module(*feed)
    return max(time.thread_time() - started, 1e-6) / len(feed[0])


def _sample(build: Build) -> list[Any]:
    return [_tensors(feed) for feed in build.bundle.calibration_feeds(batch_size=8)[:6]]


def _tensors(feed: Any) -> Any:
    from autotune.runtime.torch_engine import to_tensors

    return to_tensors(feed)


def checked_rows(facts: Facts) -> int:
    """Of the training rows, those that show whether a round of recovery helped."""
    return max(
        1, min(facts.rows["training"] // CHECKED_ONE_IN, CHECKED_BATCHES * _batch_rows(facts))
    )


def _batch_rows(facts: Facts) -> int:
    rows = clamp(BATCH_BYTES // max(facts.row_bytes, facts.output_bytes, 1), BATCH_ROWS)
    return rows if facts.row_bytes else min(rows, BATCH_TEXTS)


def _logits(build: Build) -> bool:
    """Whether the model's first output holds logits."""
    scoring, first = build.bundle.facts.scoring, build.bundle.interface.outputs[0]
    is_scored = scoring.output == first.name and not scoring.are_probabilities
    return scoring.task == "language" or (scoring.task == "classes" and is_scored)


def _fast_bf16(build: Build) -> bool:
    """On the CPU, where cuts are made whatever the target."""
    return replace(build.hardware, gpu=None).computes_in("bf16")
