"""A machine that runs `function(bench, ...)` as a Ray task: this one, or one with its own disk."""

import contextlib
import io
import pickle
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar, cast

import ray
from ray.exceptions import RayError, RayTaskError

from autotune.bench import Bench
from autotune.cluster.shelf import Shelf, mirror
from autotune.cluster.station import Introduction, work_at_home, work_away
from autotune.errors import Obstacle, summarise
from autotune.host.hardware import Hardware
from autotune.host.lock import OutOfTime
from autotune.recipe import Recipe
from autotune.storage import blames_the_disk

Answer = TypeVar("Answer")
POLL_S = 0.2
_at_home, _away = ray.remote(work_at_home), ray.remote(work_away)


class NodeLost(Exception):
    """The node, or its worker, went away."""


def pinned(node_id: str) -> dict[str, Any]:
    return {"label_selector": {"ray.io/node-id": node_id}}


class Node:
    """This machine, in a private cluster."""

    def __init__(self, hardware: Hardware, gpus: int = 1) -> None:
        self.hardware = hardware
        self.gpus = gpus
        self.is_lost = False

    def run(
        self,
        function: Callable[..., Answer],
        bench: Bench,
        recipes: Sequence[Recipe],
        arguments: Sequence[Any],
        stop: threading.Event,
    ) -> Answer:
        """`recipes` are those whose builds it reads or makes."""
        task = _at_home.remote(Path.home(), function, bench, *arguments)
        return cast(Answer, _unwrapped(*self._await(task, stop, bench.confines.deadline)))

    def _await(self, task: Any, stop: threading.Event, deadline: float) -> Any:
        try:
            while not ray.wait([task], timeout=POLL_S)[0]:
                if self.is_lost:
                    raise NodeLost
                if stop.is_set() or time.monotonic() > deadline:
                    raise OutOfTime
            return ray.get(task)
        except RayTaskError as error:
            if blames_the_disk(error):
                raise Obstacle("A Ray node's disk is full. The same command resumes.") from error
            raise
        except RayError as error:
            raise NodeLost(summarise(error)) from error
        except BaseException:
            with contextlib.suppress(ValueError):  # an actor's calls are short, and not forced
                ray.cancel(task, force=True)
            raise


class Member(Node):
    """A node of the user's cluster. It gets each file once, and sends back what it builds."""

    def __init__(
        self, node_id: str, station: Any, introduction: Introduction, gpus: int, home: Path
    ) -> None:
        super().__init__(introduction.hardware, gpus)
        self._id, self._station = node_id, station
        self._home, self._root = home, introduction.root
        self._copying = threading.Lock()

    def run(
        self,
        function: Callable[..., Answer],
        bench: Bench,
        recipes: Sequence[Recipe],
        arguments: Sequence[Any],
        stop: threading.Event,
    ) -> Answer:
        deadline, builder = bench.confines.deadline, bench.builder
        here = Shelf(self._home)
        there = cast(Shelf, _Calls(self._station, lambda task: self._await(task, stop, deadline)))
        packed, named = self._pack(function, bench, arguments)
        read = [builder.bundle.folder, *named, *(f for e in recipes for f in builder.needs(e))]
        made = [folder for each in recipes for folder in builder.makes(each)]
        try:
            with self._copying:
                for entry in self._entries(read):
                    mirror(entry, here, there)
                cast(Any, there).trim(self._entries([*read, *made]))
                nursery = cast(Any, there).nursery(packed) if made else None
            options = {"num_gpus": int(bool(self.hardware.gpu)), **pinned(self._id)}
            task = _away.options(**options).remote(packed, deadline - time.monotonic(), nursery)
            answer, error, logged = self._await(task, stop, deadline)
            with bench.confines.log.open("ab") as log:
                log.write(logged)
            for entry in self._entries([folder for folder in made if not folder.exists()]):
                mirror(entry, there, here)
        except NodeLost:
            self.is_lost = True
            raise
        return cast(Answer, _unwrapped(answer, error))

    def _entries(self, folders: Sequence[Path]) -> list[Path]:
        return [folder.relative_to(self._home) for folder in dict.fromkeys(folders)]

    def _pack(
        self, function: Callable[..., Any], bench: Bench, arguments: Sequence[Any]
    ) -> tuple[bytes, list[Path]]:
        """With this node's hardware and paths. Also gives the other folders that it names."""
        bundle, hardware = bench.builder.bundle, self.hardware
        home, root, named = self._home, self._root, []

        class Relocating(pickle.Pickler):
            def reducer_override(self, value: Any) -> Any:
                if not (isinstance(value, Path) and value.is_relative_to(home)):
                    return NotImplemented
                if value.is_dir() and not value.is_relative_to(bundle.folder):
                    named.append(value)
                return Path, (str(root / value.relative_to(home)),)

        moved = bundle.copied_to(root / bundle.folder.relative_to(home))
        builder = replace(bench.builder, bundle=moved, hardware=hardware)
        bench = replace(
            bench, builder=builder, confines=replace(bench.confines, cores=hardware.cores)
        )
        Relocating(buffer := io.BytesIO()).dump((function, bench, arguments))
        return buffer.getvalue(), named


class _Calls:
    """An actor whose methods answer as a local object's do."""

    def __init__(self, actor: Any, wait: Callable[[Any], Any]) -> None:
        self._actor, self._wait = actor, wait

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return lambda *arguments: self._wait(getattr(self._actor, method).remote(*arguments))


def _unwrapped(answer: Any, error: Exception | None) -> Any:
    if error:
        raise error
    return answer
