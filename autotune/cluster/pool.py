"""Running trials, each awaited by a thread that also moves its files."""

import contextlib
import queue
import threading
from typing import Self

from autotune.bench import Bench
from autotune.cluster.nodes import Node, NodeLost
from autotune.host.lock import OutOfTime
from autotune.recipe import Recipe
from autotune.trial import Result, Shortcuts, run_trial


class Pool:
    def __init__(self) -> None:
        self._running: dict[Recipe, tuple[Node, threading.Thread]] = {}
        self._ended: queue.SimpleQueue[tuple[Recipe, Result | Exception]] = queue.SimpleQueue()
        self._stop = threading.Event()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        for _node, thread in self._running.values():
            thread.join()

    @property
    def running(self) -> list[Recipe]:
        return list(self._running)

    def running_on(self, node: Node) -> list[Recipe]:
        return [recipe for recipe, (where, _) in self._running.items() if where is node]

    def submit(self, node: Node, bench: Bench, recipe: Recipe, shortcuts: Shortcuts) -> None:
        def work() -> None:
            try:
                result = node.run(run_trial, bench, [recipe], (recipe, shortcuts), self._stop)
                self._ended.put((recipe, result))
            except Exception as error:
                self._ended.put((recipe, error))

        self._running[recipe] = node, threading.Thread(target=work, daemon=True)
        self._running[recipe][1].start()

    def collect(self, timeout_s: float) -> Result | None:
        """The next trial to end. One whose node was lost leaves no result, and may run again."""
        with contextlib.suppress(queue.Empty):
            recipe, ending = self._ended.get(timeout=timeout_s)
            del self._running[recipe]
            if isinstance(ending, Result):
                return ending
            if not isinstance(ending, NodeLost | OutOfTime):
                raise ending
        return None
