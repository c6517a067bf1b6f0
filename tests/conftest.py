import contextlib
import functools
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import hypothesis
import numpy as np
import psutil
import pytest
import yaml

from autotune.backends.builder import Builder
from autotune.bench import Bench
from autotune.config import load_config
from autotune.host.hardware import detect_hardware, gpu_at
from autotune.host.sandbox import Confines
from autotune.workload.bundle import Bundle

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")
for variable in (
    "MLFLOW_TRACKING_URI",
    "RAY_ADDRESS",
    "AUTOTUNE_DATABASE_URL",
):  # never real servers
    os.environ.pop(variable, None)
pytest.register_assert_rewrite("tests.contract")

PRIVACY = re.compile(r"^RAY_|TELEMETRY")
ROOT = Path(__file__).parents[1]
AUTOTUNE = str(Path(sys.executable).with_name("autotune"))


@functools.cache
def _empty_store():
    """MLflow takes seconds to make its tables."""
    from mlflow import MlflowClient

    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        uri = f"sqlite:///{folder}/mlflow.db"
        MlflowClient(uri, uri).search_registered_models()
        return Path(folder, "mlflow.db").read_bytes()


def empty_state(folder):
    (state := folder / ".autotune").mkdir()
    (state / "mlflow.db").write_bytes(_empty_store())


def until(found, seconds=180):
    deadline = time.monotonic() + seconds
    while not (answer := found()):
        assert time.monotonic() < deadline, "it did not happen"
        time.sleep(0.1)
    return answer


class Project:
    """A user's folder, with a model file, data and a config."""

    def __init__(self, folder, rows=900, **config):
        from tests.samples.shapes import bars

        self.folder = folder
        shutil.copy(ROOT / "tests/samples/shapes.py", folder)
        self.images, self.labels = bars(rows, seed=0)
        np.savez(folder / "data.npz", image=self.images, label=self.labels)
        self.config = {"name": "bars", "model": "shapes.py:model", "data": "data.npz"}
        self.configure(target="cpu", **config)
        self.environment = {}
        self.warm_store = True

    def configure(self, **config):
        if isinstance(config.get("space"), dict):
            space = {"options": [], "spared": 0} | config["space"]
            (self.folder / "space.yaml").write_text(yaml.safe_dump(space))
            config["space"] = "space.yaml"
        self.config |= config
        (self.folder / "autotune.yaml").write_text(yaml.safe_dump(self.config))

    def start(self, *arguments, prefix=(), program=AUTOTUNE, stderr=subprocess.PIPE):
        if self.warm_store and not (self.folder / ".autotune").exists():
            empty_state(self.folder)
        # The command must set these itself, as it does for a user who has never heard of them.
        shell = {key: value for key, value in os.environ.items() if not PRIVACY.search(key)}
        return subprocess.Popen(
            [*prefix, program, *arguments],
            cwd=self.folder,
            env=shell | self.environment | {"TEST_PROJECT": str(self.folder)},
            stdout=subprocess.PIPE,
            stderr=stderr,
            text=True,
            start_new_session=True,
        )

    def run(self, *arguments, **options):
        process = self.start(*arguments, **options)
        output, errors = process.communicate(timeout=400)
        return subprocess.CompletedProcess(arguments, process.returncode, output, errors)

    def search(self, budget="2m", prefix=()):
        finished = self.run("search", "--budget", budget, "--json", prefix=prefix)
        assert finished.returncode == 0, finished.stderr
        self.said = finished.stderr
        return json.loads(finished.stdout)

    def processes(self):
        """Everything that a command here started, however deep."""
        return [
            process
            for process in psutil.process_iter(["environ", "status"])
            if (process.info["environ"] or {}).get("TEST_PROJECT") == str(self.folder)
            and process.info["status"] != psutil.STATUS_ZOMBIE
        ]

    def left_behind(self):
        return psutil.wait_procs(self.processes(), timeout=10)[1] and self.processes()

    @property
    def mlflow(self):
        from mlflow import MlflowClient

        uri = f"sqlite:///{self.folder}/.autotune/mlflow.db"
        uri = self.environment.get("MLFLOW_TRACKING_URI", uri)
        return MlflowClient(uri, uri)

    def aliases(self):
        aliases = self.mlflow.get_registered_model(self.config["name"]).aliases
        return {alias: int(version) for alias, version in aliases.items()}

    def runs(self):
        """The searches and the trials."""
        experiment = self.mlflow.get_experiment_by_name(self.config["name"])
        runs = self.mlflow.search_runs([experiment.experiment_id])
        trials = [run for run in runs if "mlflow.parentRunId" in run.data.tags]
        return [run for run in runs if run not in trials], trials

    def prepare(self, budget_s=600, device="cpu", downloaded=None):
        """In this process, which saves starting torch again."""
        from autotune.tuning.loader import Loader

        config = load_config(self.folder / "autotune.yaml", {})
        modules, path = set(sys.modules), list(sys.path)
        try:
            self.loader = Loader(config, downloaded, device, self.folder / "cache", budget_s)
            return Bundle(self.loader.folder())
        finally:
            sys.path[:] = path
            for name in set(sys.modules) - modules:
                if str(vars(sys.modules[name]).get("__file__")).startswith(str(self.folder)):
                    del sys.modules[name]


def bench_for(bundle, target="cpu"):
    hardware = detect_hardware(may_use_gpu=False)
    if target == "cuda":  # this process may be using it, so it need not be idle
        hardware = replace(hardware, gpu=gpu_at(0), trainer=gpu_at(0))
    confines = Confines(hardware.cores, gpu=hardware.gpu and hardware.gpu.uuid, timeout_s=300)
    return Bench(Builder(bundle, hardware), confines, request_rows=1)


@pytest.fixture(autouse=True)
def denormals_restored():
    """Builds run in this process, and some flush them."""
    yield
    if torch := sys.modules.get("torch"):
        torch.set_flush_denormal(False)


@pytest.fixture(scope="session")
def bundle(tmp_path_factory):
    """To plan for."""
    return Project(tmp_path_factory.mktemp("planning"), rows=90).prepare()


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)
