"""Recovery: a compressed model learns the original's hidden states and outputs again."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from autotune.compress.parts import Feed, hooked
from autotune.compress.rounding import rounded
from autotune.workload.adapters import flatten

STEP_SIZE = 1.5e-3  # at its peak, as a share of each tensor's typical weight
WARM_UP_SHARE = 0.05
TEMPERATURE = 2.0
REPLAYED_SHARE = 0.3  # of the steps, which reuse a lesson and so need no teacher
KEPT_LESSONS_BYTES = 500e6
KEPT_SHARES = (0.0, 0.25, 0.5, 0.75, 1.0)  # of what training changed
CHECKPOINT_EVERY_S = 60


@dataclass(frozen=True)
class Lesson:
    feed: Feed
    outputs: list[torch.Tensor]
    hidden: dict[str, torch.Tensor]


@dataclass(frozen=True)
class Course:
    teacher: nn.Module
    feeds: Iterator[Feed]  # without end
    checks: Sequence[Feed]  # of rows that it does not train on
    classes: bool  # the first output holds logits
    seconds: float
    device: str = "cpu"
    bf16: bool = False
    bits: int | None = None  # to which the student rounds as it learns
    saturates: bool = False  # int8, where it will be served
    checkpoint: Path | None = None
    clock: Callable[[], float] = time.monotonic


def recover(student: nn.Module, course: Course) -> nn.Module:
    """Both stay in eval mode: dropout is not learnt, and BatchNorm keeps its statistics."""
    teacher = course.teacher.to(course.device).requires_grad_(False)
    student.to(course.device)
    if course.bf16:  # or autocast would convert its weights at every step
        for layer in teacher.modules():
            if isinstance(layer, nn.Linear | nn.Conv2d):
                layer.bfloat16()
    blocks = _blocks(teacher)
    run = partial(_run, blocks=blocks, course=course)
    checks = [run(teacher, feed) for feed in course.checks]

    def loss(lesson: Lesson) -> torch.Tensor:
        return _loss(run(student, lesson.feed), lesson, course)

    def checked_loss() -> float:
        return sum(float(loss(each)) for each in checks)

    with rounded(student, course.bits, course.saturates):
        weights = list(student.parameters())
        before = [each.detach().clone() for each in weights]
        _train(student, map(loss, _lessons(lambda: run(teacher, next(course.feeds)))), course)
        _keep_what_helps(weights, before, checked_loss)
    return student.cpu()


@torch.no_grad()
def _keep_what_helps(
    weights: Sequence[torch.Tensor], before: Sequence[torch.Tensor], loss: Callable[[], float]
) -> None:
    """On few rows a model forgets as it learns, and does best part of the way (WiSE-FT)."""
    after = [each.clone() for each in weights]

    def loss_at(share: float) -> float:
        for weight, start, end in zip(weights, before, after, strict=True):
            weight.copy_(start.lerp(end, share) if share else start)
        return loss()

    loss_at(min(KEPT_SHARES, key=loss_at))  # a loss of NaN is never less than the first


def _train(student: nn.Module, losses: Iterator[torch.Tensor], course: Course) -> None:
    optimizer, saved_s = _optimizer(student), 0.0
    if course.checkpoint and course.checkpoint.exists():
        weights, moments, saved_s = torch.load(course.checkpoint, map_location=course.device)
        student.load_state_dict(weights)
        optimizer.load_state_dict(moments)
    started = course.clock() - saved_s
    while (spent_s := course.clock() - started) < course.seconds:
        if course.checkpoint and spent_s - saved_s >= CHECKPOINT_EVERY_S:
            saved_s, unfinished = spent_s, course.checkpoint.with_suffix(".unfinished")
            torch.save((student.state_dict(), optimizer.state_dict(), saved_s), unfinished)
            unfinished.replace(course.checkpoint)
        done = spent_s / course.seconds
        for group in optimizer.param_groups:
            group["lr"] = group["peak"] * min(done / WARM_UP_SHARE + 0.1, 1 - done)
        next(losses).backward()
        optimizer.step()
        optimizer.zero_grad()


def _blocks(teacher: nn.Module) -> list[str]:
    """The outermost modules that repeat in a list."""
    names: list[str] = []
    for name, module in teacher.named_modules():
        if isinstance(module, nn.ModuleList | nn.Sequential) and not name.startswith(tuple(names)):
            kinds = [type(child) for child in module if next(child.children(), None) is not None]
            names += [
                f"{name}.{key}."
                for key, child in module.named_children()
                if kinds.count(type(child)) > 1
            ]
    return [name.removesuffix(".") for name in names]


def _run(model: nn.Module, feed: Feed, blocks: list[str], course: Course) -> Lesson:
    hidden: dict[str, torch.Tensor] = {}

    def keep(name: str, _: nn.Module, __: Any, output: Any) -> None:
        state = output if isinstance(output, torch.Tensor) else next(iter(flatten(output).values()))
        hidden[name] = state.clone()  # later code may change it in place

    handles = [model.get_submodule(n).register_forward_hook(partial(keep, n)) for n in blocks]
    with hooked(handles), torch.autocast(course.device, torch.bfloat16, enabled=course.bf16):
        outputs = model(*(each.to(course.device, copy=True) for each in feed))
    return Lesson(feed, [each.float() for each in outputs if each.is_floating_point()], hidden)


def _lessons(teach: Callable[[], Lesson]) -> Iterator[Lesson]:
    generator = np.random.default_rng(0)
    kept: list[Lesson] = []
    while True:
        lesson = teach()
        yield lesson
        size = sum(each.nbytes for each in [*lesson.feed, *lesson.hidden.values()])
        kept.append(lesson)
        if len(kept) * size > KEPT_LESSONS_BYTES:
            kept.pop(generator.integers(len(kept)))
        while kept and generator.random() < REPLAYED_SHARE:
            yield kept[generator.integers(len(kept))]


def _loss(found: Lesson, taught: Lesson, course: Course) -> torch.Tensor:
    losses = list(map(_relative_error, found.outputs, taught.outputs))
    if course.classes and found.outputs[0].shape[-1] > 1:
        ours, theirs = ((each.outputs[0] / TEMPERATURE).log_softmax(-1) for each in (found, taught))
        losses.append((theirs.exp() * (theirs - ours)).sum(-1).mean() * TEMPERATURE)
    hidden = [
        _relative_error(*pair)
        for name, state in found.hidden.items()
        if (pair := _comparable(state, taught.hidden[name]))
    ]
    losses += [each / len(hidden) for each in hidden]
    return torch.stack(losses).sum()


def _comparable(state: torch.Tensor, target: torch.Tensor) -> list[torch.Tensor]:
    """Of a smaller feature map only the means match, and of merged tokens nothing."""
    pair = [state, target]
    if state.shape != target.shape and state.ndim == 4:
        pair = [each.mean((2, 3)) for each in pair]
    return pair if pair[0].shape == pair[1].shape else []


def _relative_error(found: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    target = target.float()
    spread = (target - target.mean(0)).square().mean() + 1e-3 * target.square().mean()
    return nn.functional.mse_loss(found.float(), target) / spread.clamp(min=1e-12)


def _optimizer(student: nn.Module) -> torch.optim.Optimizer:
    """Embedding tables stay: they are large, and a sample touches few of their rows."""
    student.requires_grad_(True)
    for layer in student.modules():
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
            layer.requires_grad_(False)
    groups = [
        {
            "params": [each],
            "peak": STEP_SIZE * min(max(float(each.detach().std(correction=0)), 0.02), 0.2),
        }
        for each in student.parameters()
        if each.requires_grad
    ]
    return torch.optim.Adam(groups, betas=(0.9, 0.98), fused=True)
