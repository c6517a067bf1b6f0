"""Ways to launch a model on a GPU. Each returns only when the outputs are on the host."""

import gc
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch

from .manifest import Feed, Interface, Settings, longest_text

Forward = Callable[[list[torch.Tensor]], list[torch.Tensor]]
WARM_UP_CALLS = 3  # TorchScript optimises, and libraries allocate, in the first few
LEAST_LENGTH_STEP = 8

# PyTorch's flags and a graph's capture are process-wide. Kernels run on after it is released.
_launching = threading.RLock()


class Launcher:
    def __init__(
        self, forward: Forward, folder: Path, settings: Settings, interface: Interface
    ) -> None:
        self._forward = forward
        self._settings = settings
        self._outputs = interface.outputs
        unpadded = not interface.text and any(each.varies for each in interface.inputs)
        if settings.launch in ("graphs", "autotuned") and (unpadded or interface.batch_limits):
            raise ValueError("its inputs cannot be padded to the few shapes that CUDA graphs need")
        self._padding: list[int] | None = None
        if interface.text:
            self._padding = [interface.text["padding"].get(e.name, 0) for e in interface.inputs]
            self._longest = longest_text(folder)
        self._lanes: queue.LifoQueue[_Lane] = queue.LifoQueue()
        for _ in range(settings.streams if settings.launch != "plain" else 0):
            self._lanes.put(_Lane())
        # The lanes do not wait for weights. Waiting for the whole GPU would spoil another's capture.
        torch.cuda.current_stream().synchronize()

    def __call__(self, feed: Feed) -> list[np.ndarray]:
        if self._settings.launch == "plain":
            outputs = self._launch([_shared(array).cuda() for array in feed])
            return [each.cpu().numpy() for each in outputs]
        lane = self._lanes.get()
        try:
            with torch.cuda.stream(lane.stream):
                run = self._pinned if self._settings.launch == "pinned" else self._replayed
                return run(feed, lane)
        finally:
            self._lanes.put(lane)

    def _launch(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        with _launching, _flags(self._settings):
            return self._forward(tensors)

    def _pinned(self, feed: Feed, lane: "_Lane") -> list[np.ndarray]:
        inputs = [_shared(array).pin_memory().cuda(non_blocking=True) for array in feed]
        outputs = [each.to("cpu", non_blocking=True) for each in self._launch(inputs)]
        lane.stream.synchronize()
        return [each.numpy().copy() for each in outputs]  # callers must not hoard pinned memory

    def _replayed(self, feed: Feed, lane: "_Lane") -> list[np.ndarray]:
        """A graph has fixed shapes, so calls are padded to a few, each captured when first met."""
        rows, length = len(feed[0]), feed[0].shape[1] if self._padding else None
        shape = (
            max(rows, min(1 << (rows - 1).bit_length(), self._settings.max_batch_size)),
            length and min(padded_length(length), self._longest),
        )
        if (graph := lane.graphs.get(shape)) is None:
            graph = _Graph(feed, *shape, self._padding)
            with _launching, _no_collection():
                graph.capture(self._launch, lane)
            lane.graphs[shape] = graph
        graph.fill(feed)
        graph.replay()
        lane.stream.synchronize()
        # Only spare rows are sliced off, since a model may squeeze its only row away.
        results = [array[:rows] for array in graph.results] if rows < shape[0] else graph.results
        return [
            (array[:, :length] if tensor.varies else array).copy()
            for array, tensor in zip(results, self._outputs, strict=True)
        ]


def padded_length(tokens: int) -> int:
    """At most a quarter longer, or one short step."""
    step = max(LEAST_LENGTH_STEP, (1 << (tokens - 1).bit_length()) // 8)
    return -(-tokens // step) * step


class _Lane:
    """Serves one call at a time, so its graphs can share their working memory."""

    def __init__(self) -> None:
        self.stream = torch.cuda.Stream()
        self.memory = torch.cuda.graph_pool_handle()
        self.graphs: dict[tuple[int, int | None], _Graph] = {}


class _Graph:
    """From pinned inputs to pinned outputs in one launch. Capture refuses a branch on a value."""

    def __init__(
        self, feed: Feed, rows: int, length: int | None, padding: Sequence[int] | None
    ) -> None:
        self._padding = padding
        self._inputs = [
            torch.empty(
                (rows, *([length] if length else array.shape[1:])),
                dtype=_shared(array).dtype,
                pin_memory=True,
            )
            for array in feed
        ]
        self._arrays = [each.numpy() for each in self._inputs]
        self.fill([array[np.arange(rows) % len(array)] for array in feed])
        self._graph = torch.cuda.CUDAGraph()
        self.replay = self._graph.replay

    def fill(self, feed: Feed) -> None:
        """Spare rows keep an earlier call's values, which no other row depends on."""
        for at, array in enumerate(feed):
            if self._padding:
                self._arrays[at][: len(array), : array.shape[1]] = array
                self._arrays[at][: len(array), array.shape[1] :] = self._padding[at]
            else:  # on all threads, unlike NumPy
                self._inputs[at][: len(array)].copy_(_shared(array))

    def capture(self, launch: Forward, lane: _Lane) -> None:
        def run() -> list[torch.Tensor]:
            return launch([each.cuda(non_blocking=True) for each in self._inputs])

        for _ in range(WARM_UP_CALLS):
            outputs = [torch.empty(e.shape, dtype=e.dtype, pin_memory=True) for e in run()]
        with torch.cuda.graph(
            self._graph, pool=lane.memory, stream=lane.stream, capture_error_mode="thread_local"
        ):
            for pinned, output in zip(outputs, run(), strict=True):
                pinned.copy_(output, non_blocking=True)
        self.results = [each.numpy() for each in outputs]


def _shared(array: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(array if array.flags.writeable else array.copy())


@contextmanager
def _no_collection() -> Iterator[None]:
    """Freeing a discarded model's graphs in the middle of a capture would spoil it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def _flags(settings: Settings) -> Iterator[None]:
    """Only for this launch, since other models may share the process."""
    wanted: list[tuple[object, str, object]] = []
    if settings.precision == "tf32":
        wanted.append((torch.backends.cuda.matmul, "fp32_precision", "tf32"))
    if settings.launch == "autotuned":
        wanted.append((torch.backends.cudnn, "benchmark", True))
    before = [(owner, name, getattr(owner, name)) for owner, name, _ in wanted]
    for flag in wanted:
        setattr(*flag)
    try:
        yield
    finally:
        for flag in before:
            setattr(*flag)
