"""Finds the submodules that a runtime can take, and builds each as a model of its own.

Imported only inside build steps.
"""

import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from autotune.backends import modules
from autotune.backends.base import Build, Step
from autotune.compress.parts import hooked
from autotune.runtime.manifest import PARTS_FOLDER, Feed, Interface, Tensor, common_shape
from autotune.runtime.parts_engine import Layout, put_together, taken_apart
from autotune.runtime.torch_engine import to_tensors
from autotune.storage import copy_files
from autotune.workload.bundle import EXAMPLE_ROWS, Bundle

LEAST_SHARE, MOST_PARTS = 0.02, 24  # of the model's time
WATCHED_FEEDS, RECORDED_BYTES = 6, 1_000_000_000


@dataclass(frozen=True)
class _Call:
    feed: Feed
    layouts: tuple[Layout, Layout]  # of its arguments and its result
    left_inputs_alone: bool


class _Alone(nn.Module):
    """A submodule with tensors in and out, and without the hooks that its host will still run."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        arguments, keywords = put_together(inputs, vars(self.layer)["layouts"][0])
        return tuple(taken_apart(self.layer.forward(*arguments, **keywords))[0])


class _PartBundle(Bundle):
    """What the steps read of a workload, with a submodule's own inputs for rows."""

    def __init__(self, whole: Bundle, interface: Interface, calls: Sequence[_Call]) -> None:
        super().__init__(whole.folder)
        self.facts, self.interface = whole.facts, interface
        self._recorded = [call.feed for call in calls]

    def calibration_feeds(self, batch_size: int = 1) -> list[Feed]:
        return self._recorded

    def example_feed(self) -> Feed:
        feed = max(self._recorded, key=lambda each: min(each[0].shape))  # export fixes sizes of one
        return [each[np.arange(EXAMPLE_ROWS) % len(each)] for each in feed]


def split(build: Build) -> None:
    root = modules.load_module(build.source)
    feeds = _watched_feeds(build)
    shares = _shares_of_time(root, feeds[-1])
    # What exports whole is here because a later step refused one of its blocks.
    must_divide = _exports(build, root)
    weights = len(list(root.parameters()))

    def search(name: str, layer: nn.Module) -> Iterator[tuple[str, Interface]]:
        if sum(shares[each] for each in layer.modules()) < LEAST_SHARE:
            return
        if (
            name
            and layer in shares
            and not (must_divide and len(list(layer.parameters())) == weights)
        ):
            calls = _record(root, [layer], feeds)[layer]
            if interface := _interface(calls):
                vars(layer)["layouts"] = calls[0].layouts
                if _exports(
                    replace(build, bundle=_PartBundle(build.bundle, interface, calls)),
                    _Alone(layer),
                ):
                    yield name, interface
                    return
        for key, child in layer.named_children():
            yield from search(f"{name}.{key}".lstrip("."), child)

    found = dict(search("", root))
    if not found:
        raise ValueError("the model has no heavy submodule that can be exported")
    for name in sorted(found, key=lambda each: -shares[root.get_submodule(each)])[:MOST_PARTS]:
        (build.target / PARTS_FOLDER / name).mkdir(parents=True)
        found[name].save(build.target / PARTS_FOLDER / name)
    modules.save_eager(root, build)


def convert(build: Build, steps: Sequence[Step]) -> None:
    """A part that refuses a step keeps what the steps before it made, or stays eager."""
    root = modules.load_module(build.source)
    folders = {
        root.get_submodule(e.name): e for e in sorted((build.source / PARTS_FOLDER).iterdir())
    }
    feeds = build.bundle.calibration_feeds(batch_size=4) if len(steps) > 1 else []
    recorded, refusals = _record(root, list(folders), [*_watched_feeds(build), *feeds]), []
    for layer, folder in folders.items():
        interface = Interface.load(folder)
        calls = [e for e in recorded[layer] if _fits(e, interface, vars(layer)["layouts"])]
        with tempfile.TemporaryDirectory(dir=build.target.parent) as scratch:
            stages = [Path(scratch, str(at)) for at in range(len(steps) + 1)]
            copy_files(folder, stages[0])
            part = replace(build, bundle=_PartBundle(build.bundle, interface, calls))
            modules.save_eager(_Alone(layer).eval(), replace(part, target=stages[0]))
            for step, source, target in zip(steps, stages, stages[1:], strict=False):
                target.mkdir()
                interface.save(target)
                try:
                    step.function(replace(part, source=source, target=target), *step.settings)
                except Exception as error:
                    traceback.print_exc()
                    refusals.append(error)
                    target = source
                    break
            if target != stages[0]:
                copy_files(target, build.target / PARTS_FOLDER / folder.name)
    if len(refusals) == len(folders):
        raise refusals[0]
    modules.save_eager(root, build)


def _watched_feeds(build: Build) -> list[Feed]:
    """Of every size that the rows show, and last a batch."""
    bundle = build.bundle
    singles = bundle.calibration_feeds()
    by_shape = list({tuple(each.shape for each in feed): feed for feed in singles}.values())
    feeds = by_shape[:: -(-len(by_shape) // WATCHED_FEEDS)]
    if bundle.interface.inputs[0].shape[1:] == [-1, -1]:  # an image, of any size
        height, width = feeds[0][0].shape[2:]
        feeds.append([feeds[0][0][:, :, : height * 3 // 4, : width * 3 // 4]])
    return [*feeds, bundle.example_feed()]


@torch.no_grad()
def _shares_of_time(root: nn.Module, feed: Feed) -> Counter[Any]:
    """Of each module that is called and has weights, with all that it calls."""
    spent: dict[nn.Module, float] = {}

    def clock(sign: int, layer: nn.Module, *_: Any) -> None:
        spent[layer] = spent.get(layer, 0) + sign * time.thread_time()

    layers = [each for each in root.modules() if next(each.parameters(), None) is not None]
    root(*to_tensors(feed))
    starts = [each.register_forward_pre_hook(partial(clock, -1)) for each in layers]
    with hooked([*starts, *(each.register_forward_hook(partial(clock, 1)) for each in layers)]):
        root(*to_tensors(feed))
    return Counter({layer: seconds / max(spent[root], 1e-9) for layer, seconds in spent.items()})


@torch.no_grad()
def _record(
    root: nn.Module, layers: Sequence[nn.Module], feeds: Sequence[Feed]
) -> dict[nn.Module, list[_Call]]:
    calls: dict[nn.Module, list[_Call]] = {layer: [] for layer in layers}

    def recording(layer: nn.Module, forward: Any, *arguments: Any, **keywords: Any) -> Any:
        tensors, takes = taken_apart((arguments, keywords))
        before = [each.clone(memory_format=torch.contiguous_format) for each in tensors]
        result = forward(*arguments, **keywords)
        outputs, gives = taken_apart(result)
        alone = all(map(torch.equal, tensors, before)) and bool(outputs)
        calls[layer].append(_Call([each.numpy() for each in before], (takes, gives), alone))
        return result

    for layer in layers:
        layer.forward = partial(recording, layer, layer.forward)
    for at, feed in enumerate(feeds):
        held = sum(a.nbytes for each in calls.values() for call in each for a in call.feed)
        if held < RECORDED_BYTES or at <= WATCHED_FEEDS + 1:
            root(*to_tensors(feed))
    for layer in layers:
        del layer.forward
    return calls


def _interface(calls: list[_Call]) -> Interface | None:
    """Keeps the calls of the usual kind. Gives their inputs, if a graph can stand in."""
    calls[:] = [each for each in calls if _is_plain(each)]
    # A number in the result may follow from a size, and would be returned as it first was.
    if not calls or any(leaf is not None for e in calls for leaf in e.layouts[1][1].values()):
        return None
    usual = Counter(repr(each.layouts) for each in calls).most_common(1)[0][0]
    calls[:] = [each for each in calls if repr(each.layouts) == usual]
    inputs = list(zip(*(call.feed for call in calls), strict=True))
    if any(len({array.ndim for array in each}) > 1 for each in inputs):
        return None
    shapes = [common_shape(array.shape[1:] for array in each) for each in inputs]
    tensors = [Tensor(str(at), str(e[0].dtype), shapes[at]) for at, e in enumerate(inputs)]
    return Interface(tensors, [])


def _is_plain(call: _Call) -> bool:
    """Its tensors have rows, and it takes and gives no object that could hold state."""
    others = [each for _, leaves in call.layouts for each in leaves.values()]
    rows = {array.shape[:1] for array in call.feed}
    has_rows = len(rows) == 1 and rows.isdisjoint({(), (0,)})
    constant = all(isinstance(each, None | bool | int | float | str) for each in others)
    return call.left_inputs_alone and has_rows and constant


def _fits(call: _Call, interface: Interface, layouts: tuple[Layout, Layout]) -> bool:
    alike = _is_plain(call) and call.layouts == layouts
    return alike and all(
        t.fits(a.shape[1:]) for t, a in zip(interface.inputs, call.feed, strict=True)
    )


def _exports(build: Build, module: nn.Module) -> bool:
    try:
        modules.require_traceable(build, module)
    except Exception:
        return False
    return True
