"""The README's commands, with a small model in place of its own, and what a user does next."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml

from tests import hub
from tests.conftest import ROOT, Project
from tests.servers import browse, fetch, free_port, serving

pytestmark = pytest.mark.alone
BLOCKS = "".join(re.findall(r"```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL))
COMMANDS = [shlex.split(each, comments=True) for each in BLOCKS.replace("\\\n", " ").splitlines()]
SPACE = {
    "runtime": "onnxruntime",
    "quantization": "none",
    "pruning": 0,
    "fusion": True,
    "threads": 1,
    "options": [],
}
TEXTS = hub.sentences(300)


def command(verb, *more):
    [[_, *arguments]] = [each for each in COMMANDS if each[:2] == ["autotune", verb]]
    return ["hf:bert" if each.startswith("hf:") else each for each in arguments] + list(more)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    project = Project(folder := tmp_path_factory.mktemp("readme"), rows=3)
    (folder / "autotune.yaml").unlink()
    model, tokenizer = hub.save_bert(folder / "bert", "BertForSequenceClassification")
    with torch.no_grad():
        project.logits = model(**tokenizer(TEXTS, padding=True, return_tensors="pt")).logits.numpy()
    pd.DataFrame({"text": TEXTS}).to_csv(folder / "reviews.csv", index=False)
    (folder / "space.yaml").write_text(yaml.safe_dump(SPACE))
    done = project.run(*command("search", "--space", "space.yaml", "--budget", "2m"))
    assert (done.returncode, "Promoted" in done.stdout) == (0, True), done.stderr
    return project


def test_the_readme_shows_only_commands_that_these_tests_or_ci_run():
    run = {
        "make": {"install", "test", "demo"},
        "autotune": {"search", "serve", "report", "predict"},
    }
    assert all(each[0] == "source" or each[1] in run[each[0]] for each in COMMANDS if each)


def test_a_hub_model_and_a_csv_are_served_in_two_commands(project):
    port = free_port()
    with serving(project.start(*command("serve", "--port", str(port))), port) as address:
        answer = json.loads(fetch(f"{address}/invocations", {"inputs": TEXTS[:3]}))
    np.testing.assert_allclose(answer["predictions"], project.logits[:3], atol=1e-4)
    assert not project.left_behind()


def test_mlflow_serves_texts(project):
    port, program = free_port(), Path(sys.executable).with_name("mlflow")
    arguments = ["models", "serve", "-m", "models:/sentiment@champion", "--env-manager", "local"]
    settings = [
        "MLFLOW_DISABLE_TELEMETRY=true",
        "MLFLOW_TRACKING_URI=sqlite:///.autotune/mlflow.db",
    ]
    prefix = ["env", *settings, f"PATH={program.parent}:/usr/bin:/bin"]
    with serving(
        project.start(*arguments, "-p", str(port), program=program, prefix=prefix), port
    ) as address:
        table = {"columns": ["text"], "data": [[each] for each in TEXTS[:3]]}
        for request in ({"inputs": TEXTS[:3]}, {"dataframe_split": table}):
            answer = json.loads(fetch(f"{address}/invocations", request))
            np.testing.assert_allclose(answer["predictions"], project.logits[:3], atol=1e-4)


def test_predict_keeps_the_order_of_the_rows(project):
    pd.DataFrame({"Text": TEXTS * 100}).to_csv(project.folder / "new.csv", sep=";")
    done = project.run(*command("predict"))
    assert done.returncode == 0, done.stderr
    found = pd.read_csv(project.folder / "scores.csv", index_col="row")
    np.testing.assert_allclose(found, np.tile(project.logits, (100, 1)), atol=1e-4)
    assert (list(found.index), project.left_behind()) == (list(range(30_000)), [])


def test_the_report_draws_its_charts_and_keeps_text_as_text(project, tmp_path):
    file = project.folder / ".autotune/searches/sentiment.json"
    file.write_text(
        json.dumps(json.loads(file.read_text()) | {"profile": ["<img src=x onerror=boom()>"]})
    )
    assert project.run(*command("report")).returncode == 0
    page, console = browse((project.folder / "sentiment-report.html").as_uri(), tmp_path)
    assert (console, "&lt;img src=x" in page) == ([], True)
    assert "x the original's speed, with 100.00% of its agreement" in page
    assert (
        re.search(r'<text class="legendtext"[^>]*>Champion', page)
        and page.count('class="point"') >= 4
    )
    project.config["name"] = "sentiment"
    [search] = project.runs()[0]
    assert "report.html" in [
        each.path for each in project.mlflow.list_artifacts(search.info.run_id)
    ]
    compared = json.loads(project.run("compare", "0", "1", "--json").stdout)
    assert compared["differ"] == ["runtime", "fusion", "threads"]


def test_the_demo_is_ready_to_search(tmp_path):
    recipe = subprocess.check_output(
        ["make", "--dry-run", "--old-file=.venv/base", "demo"], cwd=ROOT, text=True
    )
    _, verb, config, *options = next(
        e for e in recipe.splitlines() if "autotune search" in e
    ).split()
    done = Project(tmp_path, rows=3).run(verb, ROOT / config, *options, "--dry-run")
    assert (done.returncode, "recipes" in done.stdout) == (0, True), done.stderr
    assert not (tmp_path / ".autotune/studies.db").exists()
