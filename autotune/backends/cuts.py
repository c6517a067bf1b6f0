"""The steps that make a module smaller, before any runtime sees it."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from autotune.backends.base import Build, Step
from autotune.recipe import Recipe, Round
from autotune.workload.bundle import Facts, clamp

RANKINGS_FILE = "rankings.pt"
AUGMENTED_SHARE = 0.6  # or more, where there are few rows
ROWS_THAT_SUFFICE = 2000
BATCH_BYTES, BATCH_ROWS, BATCH_TEXTS = 5_000_000, range(4, 257), 32
SORTED_BATCHES = 8  # texts are drawn for this many batches at once, to match their lengths
# A survey reads rows for this share of the budget, by the original's speed.
SURVEY_SHARE, SURVEY_ROWS, SURVEY_MAX_S = 0.02, range(48, 8193), 20


def steps(recipe: Recipe, facts: Facts, by_size: bool) -> list[Step]:
    """Balancing is first, or it would move trained weights off their grid.

    Downsampling is next, since it decides what each layer costs and carries.
    """
    balanced = not facts.mostly_linear and (recipe.is_cut or recipe.quantization == "static")
    found = [Step(balance)] if balanced else []
    found += [Step(downsample, (recipe.downsampling,))] if recipe.downsampling else []
    pruned = 0.0
    for ratio, seconds, bits in (*recipe.recovery, Round(recipe.pruning, 0)):
        if ratio > pruned:
            further = round(1 - (1 - ratio) / (1 - pruned), 4)
            found += [Step(survey, (by_size,)), Step(prune, (further,))]
            pruned = ratio
        if seconds:
            found.append(Step(recover, (seconds, bits, len(found)), recovery_s=seconds))
    return found


def downsample(build: Build, ratio: float) -> None:
    from autotune.backends import modules
    from autotune.compress import downsample as downsampling

    module = modules.load_module(build.source)
    smaller = downsampling.downsample(
        module, ratio, _sample(build), _logits(build), _fast_bf16(build)
    )
    modules.save_eager(smaller, build)


def balance(build: Build) -> None:
    from autotune.backends import modules
    from autotune.compress import balance as balancing

    module, example = modules.load_module(build.source), modules.example(build)
    modules.save_eager(balancing.balance(module, example, _sample(build)), build)


def survey(build: Build, by_size: bool) -> None:
    import torch

    from autotune.backends import modules
    from autotune.compress.prune import rank_parts

    facts = build.bundle.facts
    rows = clamp(min(SURVEY_SHARE * facts.budget_s, SURVEY_MAX_S) / facts.row_s, SURVEY_ROWS)
    batches = itertools.islice(_feeds(build, seed=0), -(-rows // _batch_rows(build)))
    module = modules.load_module(build.source)
    torch.set_flush_denormal(True)
    rankings = rank_parts(
        module, modules.example(build), batches, _logits(build), _fast_bf16(build), by_size
    )
    modules.save_eager(module, build)
    torch.save(rankings, build.target / RANKINGS_FILE)


def prune(build: Build, ratio: float) -> None:
    import torch

    from autotune.backends import modules
    from autotune.compress import prune as pruning

    rankings = torch.load(build.source / RANKINGS_FILE, weights_only=False, mmap=True)
    module = modules.load_module(build.source)
    modules.save_eager(pruning.prune(module, ratio, modules.example(build), rankings), build)


def recover(build: Build, seconds: int, bits: int | None, seed: int) -> None:
    import torch

    from autotune.backends import modules
    from autotune.compress import recover as recovery

    torch.set_flush_denormal(True)
    course = recovery.Course(
        teacher=modules.load_module(build.bundle.original),
        feeds=_feeds(build, seed),
        classes=_logits(build),
        seconds=seconds,
        device=build.hardware.target,
        bf16=build.hardware.computes_in("bf16"),
        bits=bits,
        checkpoint=build.checkpoint,
    )
    modules.save_eager(recovery.recover(modules.load_module(build.source), course), build)
    build.checkpoint.unlink(missing_ok=True)


def _feeds(build: Build, seed: int) -> Iterator[Any]:
    """Batches of training rows, most of them augmented, without end."""
    from autotune.compress.augment import augment, lexicon
    from autotune.runtime.feeds import TextFeeder, feeder

    bundle, generator = build.bundle, np.random.default_rng(seed)
    feeds, size, known = (
        feeder(bundle.interface, bundle.original),
        _batch_rows(build),
        bundle.training,
    )
    words = lexicon(feeds.tokenizer) if isinstance(feeds, TextFeeder) else []
    drawn = size * (SORTED_BATCHES if bundle.interface.text else 1)
    plain_share = (1 - AUGMENTED_SHARE) * min(1, len(known) / ROWS_THAT_SUFFICE)
    for number in itertools.count():
        rows = known.inputs(generator.choice(len(known), drawn, len(known) < drawn).tolist())
        unseen = number % 2 == 0 and number * drawn < 2 * len(known)
        if not unseen and generator.random() > plain_share:
            rows = augment(rows, generator, words)
        batches = feeds.batches(rows, size)
        yield from (_tensors(batches[at][1]) for at in generator.permutation(len(batches)))


def _sample(build: Build) -> list[Any]:
    return [_tensors(feed) for feed in build.bundle.calibration_feeds(batch_size=8)[:6]]


def _tensors(feed: Any) -> Any:
    from autotune.runtime.torch_engine import to_tensors

    return to_tensors(feed)


def _batch_rows(build: Build) -> int:
    if not (row_bytes := build.bundle.facts.row_bytes):
        return BATCH_TEXTS
    return clamp(BATCH_BYTES // row_bytes, BATCH_ROWS)


def _logits(build: Build) -> bool:
    """Whether the model's first output holds logits."""
    scoring, first = build.bundle.facts.scoring, build.bundle.interface.outputs[0]
    return (
        scoring.task == "classes" and not scoring.are_probabilities and scoring.output == first.name
    )


def _fast_bf16(build: Build) -> bool:
    return not build.hardware.gpu and build.hardware.computes_in("bf16")
