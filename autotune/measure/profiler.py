"""Profiles the original, inside a sandbox."""

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, record_function

from autotune.measure import profile as stages
from autotune.measure.profile import Cost, Profile
from autotune.measure.timing import Stint, time_calls
from autotune.runtime.predictor import Predictor
from autotune.workload.bundle import Part

BATCH_SIZES, SHOWN = (1, 8, 32, 128), 12
MOST_TRACED_CALLS, MOST_TIMED_CALLS = 3, 200
WRAPPER_SHARE = 0.95  # of a module's time in one child, which then tells more
_MODULE = "module: "
_COPIES = ("aten::copy_", "aten::clone", "aten::_to_copy", "Memcpy")
_SYNCHRONISATIONS = ("aten::item", "aten::nonzero")
_GPU_READ = "Memcpy DtoH"  # one for each read, whichever operator asked for it


def profile(model: Predictor, rows: Part, loading_s: float, seconds: float, trace: Path) -> Profile:
    """Takes about `seconds`, or a few calls if those take longer."""
    flat = getattr(model.engine, "module", None)  # an ONNX graph has none
    root = flat.model if flat else torch.nn.Identity()
    on_gpu = any(each.is_cuda for each in root.parameters())

    def clock() -> float:
        if on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter()

    model.predict(rows.inputs([0]))
    stages_ms = _stages(model, root, rows, seconds / 3, clock)
    call_s = sum(stages_ms.values()) / 1000
    calls = max(1, min(MOST_TRACED_CALLS, int(seconds / 10 / call_s)))
    activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * on_gpu]
    with (
        _marked(root, on_gpu),
        torch.profiler.profile(activities=activities, profile_memory=True) as run,
    ):
        for row in range(calls):
            with record_function("predict"):
                model.predict(rows.inputs([row]))
    run.export_chrome_trace(str(trace))
    # A GPU's own events repeat the time of the operators and modules that launched them.
    events = [
        each
        for each in run.key_averages()
        if each.key != "predict" and (each.device_type == DeviceType.CPU or "Memcpy" in each.key)
    ]
    waits = _GPU_READ if on_gpu else _SYNCHRONISATIONS
    modules = [
        _cost(each, calls, on_gpu, own=False) for each in events if each.key.startswith(_MODULE)
    ]
    others = [
        _cost(each, calls, on_gpu, own=True) for each in events if not each.key.startswith(_MODULE)
    ]
    return Profile(
        {stages.LOADING: 1000 * loading_s, **stages_ms},
        operators=_costliest([each for each in others if "::" in each.name]),
        modules=_costliest([each for each in modules if not _only_wraps(each, modules)]),
        copies=[each for each in others if each.name.startswith(_COPIES)],
        synchronisations=[each for each in others if each.name.startswith(waits)],
        cold_start_ms=None,
        rows_per_s=_throughputs(model, rows, call_s, seconds / 2),
    )


def _stages(
    model: Predictor, root: torch.nn.Module, rows: Part, seconds: float, clock: Callable[[], float]
) -> dict[str, float]:
    marks: dict[str, float] = {}
    samples: list[tuple[float, ...]] = []
    engine = model.engine

    def timed_engine(feed: Any) -> Any:
        marks["fed"] = clock()
        outputs = engine(feed)
        marks["answered"] = clock()
        return outputs

    layers = [e for e in root.modules() if not list(e.children()) and list(e.parameters())]
    model.engine = timed_engine
    with contextlib.ExitStack() as stack:
        # A GPU that waited after every layer would be slower than it is.
        for last in _last_called(layers, lambda: model.predict(rows.inputs([0]))):
            stack.enter_context(last.register_forward_hook(lambda *_: marks.update(layers=clock())))
        stack.enter_context(root.register_forward_hook(lambda *_: marks.update(forward=clock())))
        deadline = clock() + seconds
        while not samples or (clock() < deadline and len(samples) < MOST_TIMED_CALLS):
            request = rows.inputs([len(samples)])
            marks.clear()
            started = clock()
            model.predict(request)
            ended = clock()
            late_s = marks["forward"] - marks["layers"] if "layers" in marks else 0.0
            working_s = marks["answered"] - marks["fed"] - late_s
            samples.append((marks["fed"] - started, working_s, late_s, ended - marks["answered"]))
    model.engine = engine
    names = (stages.PREPROCESSING, stages.MODEL, stages.IN_FORWARD, stages.POSTPROCESSING)
    means = (1000 * statistics.mean(each) for each in zip(*samples, strict=True))
    return dict(zip(names, means, strict=True))


def _last_called(layers: list[torch.nn.Module], run: Callable[[], Any]) -> list[torch.nn.Module]:
    called: list[torch.nn.Module] = []
    with contextlib.ExitStack() as stack:
        for layer in layers:
            stack.enter_context(layer.register_forward_hook(lambda each, *_: called.append(each)))
        run()
    return called[-1:]


@contextlib.contextmanager
def _marked(root: torch.nn.Module, nvtx: bool) -> Iterator[None]:
    """Each module is a range in the trace, and on a GPU in Nsight."""
    names = {layer: _MODULE + name for name, layer in root.named_modules() if name}
    ranges: list[contextlib.ExitStack] = []

    def enter(layer: torch.nn.Module, _: Any) -> None:
        ranges.append(contextlib.ExitStack())
        ranges[-1].enter_context(record_function(names[layer]))
        if nvtx:
            ranges[-1].enter_context(torch.cuda.nvtx.range(names[layer]))

    with contextlib.ExitStack() as stack:
        for layer in names:
            stack.enter_context(layer.register_forward_pre_hook(enter))
            stack.enter_context(layer.register_forward_hook(lambda *_: ranges.pop().close()))
        yield


def _cost(event: Any, calls: int, on_gpu: bool, own: bool) -> Cost:
    """An operator's `own` time leaves out those that it calls."""
    side = "device" if on_gpu else "cpu"
    microseconds = getattr(event, f"{'self_' * own}{side}_time_total")
    size = getattr(event, f"{side}_memory_usage")
    name = event.key.removeprefix(_MODULE).removeprefix("model.")
    return Cost(name, event.count / calls, microseconds / 1000 / calls, max(size, 0) / 1e6 / calls)


def _only_wraps(module: Cost, modules: list[Cost]) -> bool:
    return module.name == "model" or any(
        each.name.startswith(f"{module.name}.") and each.ms > WRAPPER_SHARE * module.ms
        for each in modules
    )


def _costliest(costs: list[Cost]) -> list[Cost]:
    return sorted(costs, key=lambda each: -each.ms)[:SHOWN]


def _throughputs(model: Predictor, rows: Part, call_s: float, seconds: float) -> dict[int, float]:
    found, each_s = {1: 1 / call_s}, seconds / len(BATCH_SIZES)
    for size in BATCH_SIZES:
        if size / max(found.values()) > seconds / 2:
            break
        requests = [rows.inputs(range(start, start + size)) for start in range(0, len(rows), size)]
        model.batch_size = size
        calls_ms = time_calls(model.predict, requests, Stint(each_s))
        found[size] = 1000 * size / statistics.mean(calls_ms[1:] or calls_ms)
    return found
