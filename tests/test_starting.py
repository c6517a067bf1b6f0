"""The Python API's live objects, `init`, `doctor`, a search's bad input and the report's effects."""

import json
import subprocess
import sys

import numpy as np
import pytest

import autotune
from autotune.config import json_schema, load_config
from autotune.recipe import Recipe
from autotune.report.effects import effects
from tests.conftest import ROOT
from tests.figures import goal, result
from tests.servers import free_port

NOTEBOOK = """
import sys, torch, pathlib
from autotune.workload.models import given
class Net(torch.nn.Module):
    def forward(self, x):
        return x * SCALE
files = [pathlib.Path(sys.argv[1] + each) for each in "abc"]
for SCALE, file in zip((1, 1, 2), files):
    with file.open('wb') as opened:
        given.save(Net(), opened)
print(*(given.load(str(file)).settings[-1] for file in files))
"""


def test_a_live_modules_own_code_is_part_of_its_source(tmp_path):
    first, again, changed = subprocess.check_output(
        [sys.executable, "-c", NOTEBOOK, tmp_path / "m"]
    ).split()
    assert first == again != changed


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": 3, "data": ["a"]}, "must be an nn.Module"),
        ({"model": "timm:x", "data": 3}, "Dataset or DataLoader"),
        ({"model": "timm:x", "data": "x.csv", "objectve": "memory"}, "did you mean `objective`"),
    ],
)
def test_the_api_names_bad_input(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(autotune.InputError, match=message):
        autotune.search(**arguments)


def test_init_writes_a_config_that_loads_and_overwrites_none(project):
    arguments = ("init", "--model", "shapes.py:model", "--data", "data.npz")
    assert "exists already" in project.run(*arguments).stderr
    (file := project.folder / "autotune.yaml").unlink()
    assert "a classifier" in project.run(*arguments).stdout
    config = load_config(file, {})
    assert (config.metric, config.data) == ("accuracy", str(project.folder / "data.npz"))
    assert json.loads(
        (project.folder / file.read_text().split()[2].removeprefix("$schema=")).read_text()
    )


def test_the_published_schema_and_the_examples_are_current():
    assert json.loads((ROOT / "docs/autotune.schema.json").read_text()) == json_schema()
    assert len({load_config(each, {}).name for each in ROOT.glob("examples/*/autotune.yaml")}) == 3


@pytest.mark.slow
def test_doctor_names_a_broken_service_and_its_fix(project):
    project.environment["MLFLOW_TRACKING_URI"] = f"http://127.0.0.1:{free_port()}"
    done = project.run("doctor", "--json")
    [broken] = [each for each in json.loads(done.stdout)["findings"] if each["state"] == "broken"]
    assert (done.returncode, broken["subject"], "MLFLOW_TRACKING_URI" in broken["fix"]) == (
        1,
        "MLflow",
        True,
    )


def test_an_effect_comes_only_from_trials_that_differ_in_one_setting():
    timed = {
        Recipe(): 8,
        Recipe(threads=2): 4,
        Recipe(quantization="dynamic"): 2,
        Recipe(quantization="dynamic", threads=2): 0.25,
    }
    timed[Recipe("openvino", "int4", threads=4)] = 0.01
    found = effects([result(recipe, ms) for recipe, ms in timed.items()], goal())
    assert [(e.setting, e.after, round(e.gain), e.pairs) for e in found] == [
        ("quantization", "dynamic", 8, 2),
        ("threads", "2", 4, 2),
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--budget", "soon"], "--budget must be"),
        (["absent.yaml"], "does not exist"),
        (["--data", "absent.csv"], "absent.csv does not exist"),
        pytest.param(["--label", "y"], "has no `y`", marks=pytest.mark.slow),
        (["--data", "narrow.npz"], "fails on its data"),
        (["--budget", "2s"], "too short to measure the original"),
    ],
)
def test_bad_input_gets_one_message_and_status_2(project, arguments, message):
    np.savez(project.folder / "narrow.npz", image=project.images[:, :, :4])
    finished = project.run("search", *arguments, "--json")
    assert (finished.returncode, finished.stdout) == (2, "")
    assert message in finished.stderr.splitlines()[-1]
    assert "Traceback" not in finished.stderr
    assert not project.left_behind()
