"""A daemon on real servers, and the ways to hurt it."""

import contextlib
import json
import os
import signal
import tempfile
from pathlib import Path

import numpy as np
import psutil
import pytest
import sqlalchemy
import yaml

from autotune.daemon.database import Job
from autotune.daemon.queue import Queue
from autotune.measure.server import load_packaged
from autotune.tracking.registry import Registry
from autotune.tuning import study
from tests import registered
from tests.conftest import Project, until
from tests.servers import LOGIN, free_port, postgres, shared_mlflow

SETTINGS = {"watch": "autotune.yaml", "budget": "5m", "poll": "1s", "retry_after": "0.1s"}


class Site:
    def __init__(self, folder, stack, **settings):
        self.project = project = Project(
            folder, 3, model="models:/net@approved", space=registered.SPACE
        )
        np.savez(folder / "data.npz", x=registered.ROWS)
        self.database, self.mlflow_port, self.port = (
            stack.enter_context(postgres()),
            free_port(),
            free_port(),
        )
        self.server = stack.enter_context(contextlib.ExitStack())
        project.environment = LOGIN | {
            "MLFLOW_TRACKING_URI": self.start_mlflow(),
            "AUTOTUNE_DATABASE_URL": self.database,
        }
        project.warm_store = False
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        for name, value in project.environment.items():
            patch.setenv(name, value)
        self.registry = Registry(project.mlflow, "bars")
        self.queue = Queue(sqlalchemy.create_engine(self.database))
        self.log, self.daemon = folder / "daemon.log", None
        self.configure(**settings)
        stack.callback(lambda: [each.kill() for each in project.processes()])

    def start_mlflow(self):
        folder = self.project.folder / "server"
        return self.server.enter_context(shared_mlflow(folder, self.database, self.mlflow_port))

    def configure(self, **settings):
        settings = SETTINGS | {"port": self.port} | settings
        (self.project.folder / "daemon.yaml").write_text(yaml.safe_dump(settings))

    def start(self):
        self.log.touch()
        starts = len(self.events("started"))
        with self.log.open("a") as log:
            self.daemon = self.project.start("daemon", stderr=log)
        until(lambda: len(self.events("started")) > starts)

    def stop(self):
        self.daemon.terminate()
        assert self.daemon.wait(60) == 0
        assert not self.project.left_behind()

    def events(self, name):
        lines = self.log.read_text().split("\n")[:-1]
        return [each for each in map(json.loads, lines) if each["event"] == name]

    def approve(self, seed):
        """Returns the job that follows."""
        version, last = registered.register(self.registry.client, seed), self.queue.latest()
        self.registry.client.set_registered_model_alias("net", "approved", version)
        return until(
            lambda: self.queue.latest(Job.id > (last.id if last else 0), Job.origin.is_not(None))
        )

    def ended(self, job):
        return self.queue.latest(Job.id == job.id, Job.state.in_(("done", "parked", "cancelled")))

    def said(self, job):
        with contextlib.suppress(OSError):
            return (self.project.folder / f".autotune/logs/job-{job.id}.log").read_text()
        return ""

    def champions_seed(self):
        with tempfile.TemporaryDirectory() as scratch:
            (package := Path(scratch, "package")).mkdir()
            self.registry.download(self.registry.required("champion"), package)
            return registered.seed_of(load_packaged(package).predict(registered.ROWS), range(100))

    def kill(self, victim):
        """False if there is none. A daemon is started again, once all that it ran has gone."""
        if victim == "daemon":
            self.daemon.kill()
            self.daemon.communicate()
            assert not self.project.left_behind()
            self.start()
            return True
        mark = {"search": "--unattended", "worker": "ray::work_at_home"}[victim]
        for process in psutil.Process(self.daemon.pid).children(recursive=True):
            with contextlib.suppress(psutil.Error, ProcessLookupError):
                if mark in " ".join(process.cmdline()):
                    os.kill(process.pid, signal.SIGKILL)
                    return True
        return False

    def check_trials(self):
        """Each finished trial stands once in its study, and once in MLflow. Gives their recipes."""
        database = self.project.folder / ".autotune/studies.db"
        runs = [
            (e.data.tags["autotune.study"], int(e.data.tags["autotune.trial"]))
            for e in self.project.runs()[1]
        ]
        studies = {name: study.read(database, name)[0] for name, _ in runs}
        assert sorted(runs) == sorted((name, e.number) for name in studies for e in studies[name])
        recipes = [[str(entry.result.recipe) for entry in entries] for entries in studies.values()]
        assert all(len(each) == len(set(each)) for each in recipes)
        return recipes
