"""The real command, on real Ray and MLflow."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time

import pytest

from autotune.tracking import precedents
from tests import squares
from tests.conftest import ROOT, Project
from tests.servers import browse, free_port, serving

pytestmark = pytest.mark.alone
EXACT = {
    "runtime": "onnxruntime",
    "quantization": "none",
    "pruning": 0,
    "fusion": True,
    "threads": 1,
}
WITH_INT8 = EXACT | {"quantization": ["none", "dynamic"]}
ONLY_THE_ORIGINAL = {
    "runtime": "torch",
    "quantization": "none",
    "pruning": 0,
    "precision": "fp32",
    "fusion": False,
    "threads": 1,
}


def predict(project, python, model, then=""):
    """In another process and folder. Returns the accuracy on the project's rows."""
    code = (
        "import mlflow, numpy as np, sys\n"
        f"mlflow.set_tracking_uri({project.mlflow.tracking_uri!r})\n"
        f"model = mlflow.pyfunc.load_model({str(model)!r})\n"
        f"rows = np.load('{project.folder}/data.npz')\n"
        "print((model.predict(rows['image']).argmax(1) == rows['label']).mean())\n"
        f"assert 'autotune' not in sys.modules\n{then}"
    )
    return float(subprocess.check_output([python, "-c", code], cwd="/"))


@pytest.fixture(scope="module")
def searched(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("searched"), space=WITH_INT8)
    project.warm_store = False
    (project.folder / "pyproject.toml").write_text("private")
    (project.folder / "uv.lock").write_text("private")
    project.trace = project.folder / "network.txt"
    strace = [
        "strace",
        "-f",
        "--seccomp-bpf",
        "-e",
        "trace=connect,bind,sendto,sendmsg",
        "-o",
        project.trace,
    ]
    project.report = project.search(prefix=strace if shutil.which("strace") else ())
    return project


def test_a_faster_variant_is_promoted_and_the_search_ends_early(searched):
    report = searched.report
    assert (report["promoted"], report["trials"], report["exhausted"]) == (True, 3, True)
    assert report["model_uri"] == "models:/bars@champion"
    assert searched.aliases() == {"champion": 1}
    assert predict(searched, sys.executable, report["model_uri"]) > 0.95
    assert not searched.left_behind()
    version = searched.mlflow.get_model_version("bars", "1")
    assert (float(version.tags["speedup"]), version.tags["holdout_walks"]) == (
        report["speedup"],
        "1",
    )


def test_the_terminal_holds_only_autotunes_words(searched):
    assert all(
        words in searched.said for words in ("left]", "best so far", "Pareto", "load_model(")
    )
    assert not re.search(r"INFO|WARN|Warning|Traceback|pid=", searched.said)
    made = {entry.name for entry in searched.folder.iterdir() if entry.is_dir()}
    assert made - {"__pycache__", "pulled", "venv"} == {".autotune"}


def test_mlflow_has_a_parent_and_a_child_for_each_trial(searched):
    [parent], trials = searched.runs()
    assert len(trials) == 3
    for trial in trials:
        assert trial.data.tags["mlflow.parentRunId"] == parent.info.run_id
        assert {"latency_ms", "throughput_rows_per_s", "memory_mb"} <= set(trial.data.metrics)
        assert ("accuracy" in trial.data.metrics) != ("stopped" in trial.data.tags)
        assert {"runtime", "quantization", "pruning", "precision", "threads"} <= set(
            trial.data.params
        )
        assert {"cpu", "version.torch", "version.onnxruntime"} <= set(trial.data.tags)


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_nothing_connects_or_listens_beyond_loopback(searched):
    addresses = set(re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', searched.trace.read_text()))
    assert "127.0.0.1" in addresses or "::ffff:127.0.0.1" in addresses
    assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


def test_the_search_explains_itself(searched):
    explained, listed = (searched.run(command).stdout for command in ("explain", "trials"))
    assert "bars: finished, with 3 trials" in explained and len(explained.splitlines()) < 30
    assert "Nothing: all that is plausible" in explained
    assert all(run.data.tags["reason"] in listed for run in searched.runs()[1])


@pytest.mark.slow
def test_the_champion_runs_on_its_requirements_alone(searched):
    pulled = searched.folder / "pulled"
    assert searched.run("pull", "bars", "--to", pulled).returncode == 0
    assert not {"uv.lock", "pyproject.toml"} & {file.name for file in pulled.rglob("*")}
    environment = searched.folder / "venv"
    subprocess.run(
        [ROOT / "deploy/serving-env.sh", pulled, environment],
        check=True,
        env=os.environ | {"PYTHON": sys.executable},
    )
    absent = "import importlib.util as u; assert not u.find_spec('torch') and not u.find_spec('autotune')"
    assert predict(searched, environment / "bin/python", pulled, absent) > 0.95


def test_pull_overwrites_nothing_but_an_earlier_pull(searched, tmp_path):
    assert [searched.run("pull", "bars@champion", "--to", tmp_path).returncode for _ in "12"] == [
        0,
        0,
    ]
    (tmp_path / "notes.txt").write_text("mine")
    for name, message in (
        ("bars", "other files"),
        ("bars@nope", "no alias"),
        ("x", "no registered"),
    ):
        refused = searched.run("pull", name, "--to", tmp_path)
        assert (refused.returncode, message in refused.stderr) == (2, True)
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_its_winner_is_remembered_for_such_hardware(searched):
    [parent] = [run for run in searched.runs()[0] if precedents.TAG in run.data.tags]
    [(name, _, _, recipe)] = precedents.find(searched.mlflow, parent.data.tags)
    assert (name, str(recipe)) == ("bars", searched.report["champion"]["label"])
    assert not list(precedents.find(searched.mlflow, parent.data.tags | {"cpu_flags": "sse"}))


def test_the_ui_shows_the_champion_and_how_to_load_it(searched, tmp_path):
    port = free_port()
    with serving(searched.start("ui", "--port", str(port)), port) as address:
        page, _ = browse(f"{address}/#/models/bars/versions/1", tmp_path)
    assert "models:/bars/1" in page and "champion" in page


def test_a_model_of_another_maker_or_target_is_not_touched(searched):
    searched.mlflow.create_registered_model("theirs")
    refused = searched.run("search", "--name", "theirs")
    assert (refused.returncode, "other than autotune" in refused.stderr) == (2, True)
    assert not searched.mlflow.search_model_versions("name='theirs'")
    searched.mlflow.set_model_version_tag("bars", "1", "autotune.target", "cuda")
    refused = searched.run("search")
    searched.mlflow.set_model_version_tag("bars", "1", "autotune.target", "cpu")
    assert (refused.returncode, "built for cuda" in refused.stderr) == (2, True)


@pytest.mark.slow
def test_the_champion_stays_until_its_source_changes(searched, tmp_path):
    project = Project(tmp_path, space=WITH_INT8)
    shutil.copytree(searched.folder / ".autotune", tmp_path / ".autotune")
    again = project.search()
    assert (again["study"], again["trials"]) == (searched.report["study"], 3)
    assert project.aliases()["champion"] == 1 + again["promoted"]
    assert again["champion"]["recipe"]["runtime"] == "onnxruntime"

    # Nothing in this space beats the original, which still supersedes the faster old weights.
    project.configure(model="shapes.py:retrained", space=ONLY_THE_ORIGINAL, resources={"cores": 1})
    changed = project.search()
    assert changed["study"] != again["study"]
    assert (changed["promoted"], changed["speedup"]) == (False, 1)
    assert project.aliases() == {
        "champion": 2 + again["promoted"],
        "previous": 1 + again["promoted"],
    }
    (tmp_path / "shapes.py").unlink()
    assert predict(project, sys.executable, "models:/bars@champion") > 0.95


@pytest.mark.slow
def test_stopped_searches_resume_with_no_trial_lost(project):
    project.configure(space=WITH_INT8 | {"fusion": [True, False]})
    finished = []
    for stop in (signal.SIGINT, signal.SIGKILL):
        process = project.start("search", "--budget", "2m")
        finished.append(next(line for line in process.stderr if " keeps " in line))
        os.killpg(process.pid, stop) if stop == signal.SIGINT else process.kill()
        errors = process.communicate()[1]
        if stop == signal.SIGINT:
            assert (process.returncode, "resumes" in errors, "Traceback" in errors) == (
                1,
                True,
                False,
            )
        assert not project.left_behind()
    report = project.search()
    searches, trials = project.runs()
    assert "Resuming" in project.said
    assert (report["promoted"], report["trials"], len(trials)) == (True, 5, 5)
    assert sorted(run.info.status for run in searches) == ["FINISHED", "KILLED", "KILLED"]
    for line in finished:
        assert line.partition("%")[2] not in project.said


@pytest.mark.slow
def test_trials_that_hang_crash_or_exhaust_memory_are_recorded_and_the_budget_holds(project):
    space = {"quantization": "none", "pruning": 0, "fusion": False, "threads": 1}
    project.configure(
        model="shapes.py:treacherous", space=space | {"runtime": ["torch", "onnxruntime"]}
    )
    started = time.monotonic()
    report = project.search("110s")
    assert time.monotonic() - started < 120
    failures = [
        run.data.tags["failure"] for run in project.runs()[1] if run.info.status == "FAILED"
    ]
    assert sorted(failures) == ["crash", "memory", "timeout"]
    assert (report["failed_trials"], project.aliases()) == (3, {"champion": 1})
    assert not project.left_behind()


REGISTER = """import mlflow, shapes
mlflow.pytorch.log_model(shapes.model().eval(), name="net", input_example=shapes.bars(1, 0)[0],
    registered_model_name="net", pip_requirements=[])
mlflow.MlflowClient().set_registered_model_alias("net", "best", 1)"""


@pytest.mark.slow
def test_a_shared_server_holds_the_source_and_a_candidate_to_sign_off(tmp_path):
    project = Project(
        tmp_path,
        model="models:/net@best",
        space=EXACT | {"batch_size": [32, 256]},
        promote="candidate",
        objective="throughput",
    )
    port = free_port()
    environment = os.environ | {"PYTHON": sys.executable}
    command = [ROOT / "mlflow/server.sh", tmp_path / "server", str(port)]
    with serving(
        subprocess.Popen(command, env=environment, start_new_session=True), port
    ) as address:
        project.environment["MLFLOW_TRACKING_URI"], project.warm_store = address, False
        register = [sys.executable, "-c", REGISTER]
        subprocess.run(register, cwd=tmp_path, env=os.environ | project.environment, check=True)
        report = project.search()
        assert not report["failed_trials"] and "needs modules" in report["left_out"]["pruning"]
        assert (report["promoted"], report["model_uri"]) == (False, "models:/bars@candidate")
        assert project.aliases() == {"candidate": 1}
        assert predict(project, sys.executable, report["model_uri"]) > 0.95
    assert not (tmp_path / ".autotune/mlflow.db").exists()


@pytest.mark.slow
def test_a_detector_of_several_files_is_served_after_they_are_deleted(project):
    squares.lay_out(project, 30)
    project.configure(space=EXACT | {"options": ["parts"]})
    report = project.search()
    assert "parts" in str(report["front"]) and "The bottleneck is" in project.said
    shutil.rmtree(project.folder / "finder")
    (project.folder / "main.py").unlink()
    code = f"""import mlflow, numpy as np
mlflow.set_tracking_uri({project.mlflow.tracking_uri!r})
photo = np.zeros((90, 23, 3), np.uint8)
photo[70:79, 5:14, 1] = 255
print(mlflow.pyfunc.load_model("models:/bars@champion").predict([photo])[0]["boxes"].tolist())"""
    found = subprocess.check_output([sys.executable, "-c", code], cwd="/")
    assert found == b"[[5.0, 70.0, 14.0, 79.0]]\n"


SCRIPT = """import autotune, json, mlflow, os, shapes, torch
from torch.utils.data import DataLoader, TensorDataset
class Mine(shapes.Net): pass
model, (images, labels) = shapes._trained(Mine()), map(torch.from_numpy, shapes.bars(90, 0))
before = {name: each.clone() for name, each in model.state_dict().items()}
loader = DataLoader(TensorDataset(images, labels), batch_size=16, shuffle=True)
result = autotune.search(model, loader, budget="2m", name="bars", space="space.yaml", target="cpu")
assert model.training and all(map(torch.equal, before.values(), model.state_dict().values()))
assert (result.load().predict(images.numpy()).argmax(1) == labels.numpy()).mean() > 0.95
assert list(result.trials["quantization"].sort_index()) in (["none", "dynamic"], ["dynamic", "none"])
assert not mlflow.is_tracking_uri_set() and not os.path.exists("mlflow.db")
print(json.dumps(result.summary))"""


def test_thin_data_through_the_api_gives_a_candidate_and_leaves_the_original_serving(tmp_path):
    project = Project(tmp_path, space=EXACT | {"quantization": "dynamic"})
    done = project.run("-c", SCRIPT, program=sys.executable)
    assert done.returncode == 0, done.stderr
    report, project.said = json.loads(done.stdout), done.stderr
    assert (report["promoted"], report["champion"]["recipe"]["runtime"]) == (False, "torch")
    assert report["candidate"]["recipe"]["quantization"] == "dynamic"
    assert f"about {report['rows_needed']} would settle it" in project.said
    assert f"About {report['rows_needed']} holdout rows" in project.run("explain").stdout
    chosen = project.run("promote", "1")
    assert (chosen.returncode, "Nothing was promoted" in chosen.stdout) == (0, True)
    assert project.aliases()["champion"] == report["champion"]["version"]
