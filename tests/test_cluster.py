"""Machines that share no disk."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from autotune.cluster import shelf
from autotune.cluster.fleet import _difference
from autotune.host.hardware import library_versions
from tests.conftest import Project, until
from tests.network import Network

METRIC = "def hits(scores, labels): return (scores.argmax(1) == labels).mean()"
SPACE = {
    "runtime": "onnxruntime",
    "quantization": ["none", "dynamic"],
    "pruning": 0,
    "fusion": True,
    "threads": 1,
}


@given(st.dictionaries(st.sampled_from(["a", "b/c", "b/d e"]), st.binary(max_size=40), min_size=1))
def test_an_entry_is_copied_whole_and_once(tmp_path_factory, files):
    here, there, entry = (
        tmp_path_factory.mktemp("here"),
        tmp_path_factory.mktemp("there"),
        Path("cache/x"),
    )
    for root, contents in ((here, files), (there, {"stale": b""})):
        for name, content in contents.items():
            (root / entry / name).parent.mkdir(parents=True, exist_ok=True)
            (root / entry / name).write_bytes(content)
    source, target = shelf.Shelf(here), shelf.Shelf(there)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shelf, "CHUNK_BYTES", 7)
        shelf.mirror(entry, source, target)
        patch.delattr(shelf.Shelf, "read")
        shelf.mirror(entry, source, target)
    found = (file for file in there.rglob("*") if file.is_file())
    assert {str(file.relative_to(there / entry)): file.read_bytes() for file in found} == files


def test_a_node_with_other_libraries_is_left_out():
    ours = library_versions()
    cuda = {f"{name}-gpu" if name == "onnxruntime" else name: f"{v}+cu" for name, v in ours.items()}
    assert _difference(cuda) is None
    assert "it has torch 2.0" in _difference(ours | {"torch": "2.0"})


@pytest.mark.slow
def test_a_mixed_cluster_that_loses_a_node_has_a_champion_for_each_kind(tmp_path):
    (folder := tmp_path / "user").mkdir()
    project = Project(folder, space=SPACE, metric="metric.py:hits")
    (folder / "metric.py").write_text(METRIC)
    with Network(tmp_path) as network:
        project.environment = network.environment
        assert [each.wait() for each in (network.join(2, cpus=1), network.join(3, cpus=2))] == [
            0,
            0,
        ]
        search = project.start("search", "--budget", "5m", "--json", prefix=network.inside)
        said = []
        while " keeps " not in "".join(said):
            said.append(search.stderr.readline())
            assert said[-1], "".join(said)
        assert list(network.disk(3).glob("autotune-*/cache/workload-*/metric/metric.py"))
        network.kill(3)  # the only node of the champion's kind, in the middle of a trial
        network.join(4, cpus=2)
        printed, rest = search.communicate(timeout=320)
        assert search.returncode == 0, rest
        until(lambda: not list(network.disk(2).glob("autotune-*/")), 30)  # the user's rows

    report = json.loads(printed)
    [(kind, other)] = report["other_kinds"].items()
    assert ("left. Its trials will run again" in rest, "-1c-" in kind) == (True, True)
    for outcome in (report, other):
        assert (outcome["promoted"], outcome["trials"], outcome["failed_trials"]) == (True, 3, 0)
    aliases = project.aliases()
    [own] = {alias for alias in aliases if alias.startswith("champion-")} - {f"champion-{kind}"}
    assert aliases["champion"] == aliases[own] != aliases[f"champion-{kind}"]
    assert len(project.runs()[1]) == 6


@pytest.mark.slow
def test_cuts_recovery_checks_and_predict_run_on_nodes_that_lack_the_files(tmp_path):
    (folder := tmp_path / "user").mkdir()
    cuts = {"quantization": "none", "pruning": [0, 0.5, 0.9], "escalation": [0, 0.2]}
    project = Project(folder, space=SPACE | cuts)
    with Network(tmp_path) as network:
        project.environment, inside = network.environment, {"prefix": network.inside}
        starting = [network.join(number, cpus=1) for number in (2, 3)]
        assert [each.wait() for each in starting] == [0, 0]
        report = project.search("200s", **inside)
        assert (report["promoted"], report["failed_trials"]) == (True, 0)
        assert "pruned-" in project.said
        np.savez(folder / "many.npz", image=np.tile(project.images, (200, 1, 1, 1)))
        done = project.run("predict", "bars", "--data", "many.npz", "--out", "o.parquet", **inside)
        assert done.returncode == 0, done.stderr
        assert "-1c-" in project.run("doctor", **inside).stdout
        assert project.run("check", **inside).returncode == 0
        until(lambda: not list(network.disk(2).glob("autotune-*/")), 30)
    found = np.stack(pd.read_parquet(folder / "o.parquet")["output"]).argmax(1)
    assert (found == np.tile(project.labels, 200)).mean() > 0.95


@pytest.mark.slow
def test_a_new_version_inherits_the_champions_cut_on_a_node_that_lacks_it(tmp_path):
    (folder := tmp_path / "user").mkdir()
    project = Project(folder, space=SPACE | {"quantization": "none", "pruning": [0, 0.5]})
    with Network(tmp_path) as network:
        project.environment, inside = network.environment, {"prefix": network.inside}
        assert network.join(2, cpus=2).wait() == 0
        project.search("100s", **inside)
        trials = json.loads(project.run("trials", "--json").stdout)["trials"]
        cut = next(e for e in trials if e["recipe"].endswith("pruned-50% threads-1"))
        assert "Promoted" in project.run("promote", str(cut["trial"]), **inside).stdout
        project.configure(model="shapes.py:shifted")
        assert project.search("100s", **inside)["failed_trials"] == 0
    assert "pruned-50% inherited threads-1" in project.said
