"""The machines of one kind, whose timings share a front."""

import contextlib
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import ray
from ray.exceptions import RayError

from autotune.bench import Bench
from autotune.cluster import connection
from autotune.cluster.nodes import POLL_S, Answer, Member, Node, NodeLost, pinned
from autotune.cluster.station import Station
from autotune.config import Config
from autotune.errors import InputError
from autotune.host.hardware import Hardware, library_versions
from autotune.host.lock import OutOfTime
from autotune.recipe import Recipe
from autotune.state import State

MAX_SLOTS = 4  # of a machine: timings take turns, so more builds than this would only wait
MUSTER_EVERY_S, INTRODUCTION_S = 2, 60


class Fleet:
    """This machine alone."""

    def __init__(self, hardware: Hardware) -> None:
        self.hardware = hardware
        self.stop = threading.Event()  # set when the search ends
        self._node = Node(hardware)

    def nodes(self) -> Sequence[Node]:
        return [self._node]

    def for_trials(self) -> contextlib.AbstractContextManager[None]:
        """Ray runs only this long, so that the gate has the machine to itself."""
        return connection.connect(MAX_SLOTS)

    def warmed(self, bench: Bench) -> contextlib.AbstractContextManager[Bench]:
        return bench.warmed()

    def run(
        self,
        function: Callable[..., Answer],
        bench: Bench,
        recipes: Sequence[Recipe],
        *arguments: Any,
    ) -> Answer:
        """`function(bench, *arguments)` on one machine, which gets the builds of `recipes`."""
        return function(bench, *arguments)


class _Kind(Fleet):
    def __init__(self, hardware: Hardware, roll: "_Roll") -> None:
        super().__init__(hardware)
        self.stop, self._roll = roll.stop, roll

    def nodes(self) -> Sequence[Node]:
        return [each for each in self._roll.members() if each.hardware.kind == self.hardware.kind]

    def for_trials(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def warmed(self, bench: Bench) -> contextlib.AbstractContextManager[Bench]:
        """Each node warms its own, once it has the model."""
        return contextlib.nullcontext(bench)

    def run(
        self,
        function: Callable[..., Answer],
        bench: Bench,
        recipes: Sequence[Recipe],
        *arguments: Any,
    ) -> Answer:
        while time.monotonic() < bench.confines.deadline:
            for node in self.nodes():
                with contextlib.suppress(NodeLost, OutOfTime):
                    return node.run(function, bench, recipes, arguments, self.stop)
            if self.stop.wait(POLL_S):  # which the gate must not take for the budget's end
                raise KeyboardInterrupt
        raise OutOfTime


class _Roll:
    """The cluster's usable nodes, as they join and leave."""

    def __init__(self, config: Config, state: State, notice: Callable[[str], None]) -> None:
        self.stop = threading.Event()
        self._most, self._home, self._notice = config.resources, state.folder, notice
        self._members: dict[str, Member | None] = {}  # None: it was left out
        offers = connection.working_nodes().values()
        if config.target == "cpu" and all(each.get("GPU") for each in offers):
            self._most = self._most.model_copy(update={"gpus": 0})

    def members(self) -> list[Member]:
        return [each for each in list(self._members.values()) if each and not each.is_lost]

    def keep(self) -> None:
        while not self.stop.wait(MUSTER_EVERY_S):
            self.muster()

    def muster(self) -> None:
        offers = connection.working_nodes()
        for node_id, member in list(self._members.items()):
            if member and (member.is_lost or node_id not in offers):
                member.is_lost = True
                del self._members[node_id]
                self._notice(f"The Ray node {node_id[:8]} left. Its trials will run again.")
        actor = ray.remote(Station)
        new = {
            e: actor.options(num_cpus=0, **pinned(e)).remote()
            for e in offers.keys() - self._members
        }
        asked = {e: new[e].introduce.remote(self._most, offers[e]) for e in new}  # type: ignore[attr-defined]
        deadline = time.monotonic() + INTRODUCTION_S
        while asked and time.monotonic() < deadline and not self.stop.is_set():
            ready, _ = ray.wait(list(asked.values()), timeout=0.2)
            for node_id in [each for each in asked if asked[each] in ready]:
                self._members[node_id] = self._enlist(
                    node_id, new[node_id], asked.pop(node_id), offers
                )

    def _enlist(
        self, node_id: str, station: Any, asked: Any, offers: dict[str, dict[str, float]]
    ) -> Member | None:
        try:
            introduction = ray.get(asked)
            fault = _difference(introduction.libraries)
        except RayError as error:
            fault = f"autotune does not run there: {str(error).strip().splitlines()[-1][:200]}"
        if fault:
            self._notice(f"The Ray node {node_id[:8]} is left out, since {fault}.")
            return None
        gpus = int(offers[node_id].get("GPU", 0))
        member = Member(
            node_id, station, introduction, min(gpus, self._most.gpus or gpus), self._home
        )
        if not member.hardware.gpu:  # Ray has not set its GPU aside for us
            member.hardware = replace(member.hardware, trainer=None)
        self._notice(f"The Ray node {node_id[:8]} joins as {member.hardware.kind}.")
        return member


def _difference(libraries: dict[str, str]) -> str | None:
    """Builds move between machines, so their libraries must agree, though not on CUDA."""

    def plain(versions: dict[str, str]) -> dict[str, str]:
        found = {name.removesuffix("-gpu"): v.partition("+")[0] for name, v in versions.items()}
        return found | {"python": found["python"].rpartition(".")[0]}

    theirs = plain(libraries)
    for name, version in plain(library_versions()).items():
        if theirs.get(name) != version:
            return f"it has {name} {theirs.get(name, 'missing')}, and this machine {version}"
    return None


@contextlib.contextmanager
def of_cluster(
    config: Config, state: State, own: Hardware, notice: Callable[[str], None]
) -> Iterator[list[Fleet]]:
    """One for each kind of hardware, and first that of the config's target."""
    with connection.connect():
        roll = _Roll(config, state, notice)
        roll.muster()
        kinds = {each.hardware.kind: each.hardware for each in roll.members()}
        counts = Counter(each.hardware.kind for each in roll.members())
        has_gpu = any(each.gpu for each in kinds.values())
        target = config.target if config.target != "auto" else "cuda" if has_gpu else "cpu"
        ordered = sorted(
            kinds.values(),
            key=lambda e: (
                e.target != target,
                e.kind != own.kind,
                -counts[e.kind],
                -len(e.cores),
                e.kind,
            ),
        )
        if not ordered or ordered[0].target != target:
            raise InputError(f"The Ray cluster has no usable node for `target: {target}`.")
        keeper = threading.Thread(target=roll.keep, daemon=True)
        keeper.start()
        try:
            yield [_Kind(each, roll) for each in ordered]
        finally:
            roll.stop.set()
            keeper.join()
