"""Aliases, checksums and regressions, on a real store."""

import threading
import time
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from autotune.config import Config
from autotune.errors import InputError, Obstacle
from autotune.recipe import Recipe
from autotune.serving.pull import pull
from autotune.state import State
from autotune.tracking import by_hand, lease, store
from autotune.tracking.registry import Provenance, Registry
from autotune.tuning.check import regressions
from autotune.tuning.gate.hidden import index_harm
from autotune.tuning.promotion import Promoter
from autotune.workload.metrics import Scoring, Truth
from tests.conftest import empty_state
from tests.figures import turns


@pytest.fixture
def registry(tmp_path):
    empty_state(tmp_path)
    with store.connected(state := State(tmp_path / ".autotune")):
        registry = Registry(store.connect(state), "m")
        experiment = registry.client.create_experiment("m", (tmp_path / "artifacts").as_uri())
        run_id = registry.client.create_run(experiment).info.run_id

        def add(source, kind="small"):
            (package := tmp_path / f"{source}-{kind}/code/autotune_runtime_0").mkdir(parents=True)
            (package / "weights").write_text(source)
            made = Provenance(Recipe(), source, source + kind, "terms", "latency", "cpu")
            evidence = {"speedup": 4.0, "memory_mb": 100, "kind": kind, "source_version": source}
            return registry.register(package.parents[1], run_id, made, evidence)

        registry.add = add
        yield registry


def test_a_rollback_takes_every_kind_back_to_the_same_weights(registry):
    large = Registry(registry.client, "m", "large")
    for source in ("old", "new"):
        registry.crown(registry.add(source), mixed=True)
        large.crown(registry.add(source, "large"))
        if source == "old":
            with pytest.raises(InputError, match="no earlier champion"):
                by_hand.roll_back(registry)
    by_hand.roll_back(registry)
    champions = {
        alias: number for alias, number in registry.aliases().items() if "champion" in alias
    }
    assert champions == {"champion": 1, "champion-small": 1, "champion-large": 2}
    assert (registry.rolled_back_from(), large.rolled_back_from()) == ("new", "new")

    registry.set_alias("candidate", 3)
    assert by_hand.sign_off(registry).number == registry.aliases()["champion"] == 3
    assert (registry.rolled_back_from(), registry.aliased("candidate")) == (None, None)


def test_the_daemon_yields_to_a_rollback_to_another_search_and_to_a_moved_source(registry):
    first, second = registry.add("old"), registry.add("new")
    assert registry.find(second.provenance) == second
    registry.client.create_registered_model("net")
    registry.client.create_model_version("net", "s3://x/y")
    config = Config(model="models:/net/latest", data="d", name="m")
    promoter = Promoter(config, None, registry, "", {}, "models:/net/1", mixed=False)
    assert promoter._interference(first, first, "daemon") is None
    assert "changed" in promoter._interference(first, second, "search")
    registry.note_rollback("models:/net/1")
    assert "rolled back" in promoter._interference(first, first, "daemon")
    assert promoter._interference(first, first, "search") is None
    registry.client.create_model_version("net", "s3://x/y")
    with pytest.raises(Obstacle, match="moved during the search"):
        promoter._interference(first, first, "daemon")


def test_a_version_that_a_kill_left_undescribed_is_described_once(registry):
    version = registry.find(registry.add("one").provenance)
    for text in ("first", "second"):
        registry.describe(version, text)
    assert registry.client.get_model_version(registry.name, version.number).description == "first"


def test_a_lease_waits_for_a_living_holder_but_not_for_a_lapsed_one(registry):
    registry.add("a")
    theirs, entered = f"{lease.PREFIX}elsewhere-1-1", threading.Event()
    registry.client.set_registered_model_tag("m", theirs, str(time.time()))

    def enter():
        with registry.leased():
            entered.set()

    (thread := threading.Thread(target=enter)).start()
    assert not entered.wait(1)
    registry.client.set_registered_model_tag("m", theirs, str(time.time() - 2 * lease.LEASE_S))
    thread.join()
    assert list(registry.client.get_registered_model("m").tags) == ["autotune.format"]


def test_a_damaged_model_does_not_replace_an_earlier_pull(registry, tmp_path):
    pull(registry, registry.add("good"), tmp_path / "pulled")
    damaged = registry.add("damaged")
    [stored] = (e for e in (tmp_path / "artifacts").rglob("weights") if e.read_text() == "damaged")
    stored.write_text("dam")
    with pytest.raises(Obstacle, match="weights is missing, or has changed"):
        pull(registry, damaged, tmp_path / "pulled")
    assert [each.read_text() for each in (tmp_path / "pulled").rglob("weights")] == ["good"]


@pytest.mark.parametrize(("slowdown", "alerts"), [(1, 0), (1.2, 0), (2, 100)])
def test_a_regression_in_speed_is_told_from_noise(registry, slowdown, alerts):
    champion, draw = registry.add("a"), np.random.default_rng(0).lognormal
    races = ([turns(ms * draw(0, 0.2, (12, 1))) for ms in (slowdown, 4)] for _ in range(100))
    assert sum("speed" in regressions(champion, *race) for race in races) == pytest.approx(
        alerts, abs=5
    )


def test_a_regression_in_memory_counts_where_that_was_the_objective(registry):
    champion, race = registry.add("a"), (turns([[1], [1.1]], memory_mb=200), turns([[4], [4.1]]))
    small = replace(champion, provenance=replace(champion.provenance, objective="memory"))
    assert [list(regressions(each, *race)) for each in (champion, small)] == [[], ["memory"]]


def test_new_embeddings_are_compared_with_the_champions():
    draw = np.random.default_rng(0).normal
    vectors, scoring = draw(size=(200, 16)), Scoring("embeddings", "cosine", "v")
    rows = SimpleNamespace(truth=lambda: Truth({"v": vectors}, None, np.arange(200)))
    others = (vectors + draw(0, 0.02, vectors.shape), vectors[:, ::-1], vectors[:, :8], 2 * vectors)
    harms = [index_harm(scoring, rows, {"v": each}, 0.99) for each in others]
    assert [each and each.split()[1] for each in harms] == [None, "mean", "lengths", "norms"]
