"""The daemon's parts, in this process."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from mlflow import MlflowClient

from autotune.backends import cache
from autotune.daemon import database, queue
from autotune.daemon.database import Job
from autotune.daemon.settings import load_settings
from autotune.daemon.watcher import Watcher
from autotune.errors import InputError
from autotune.host.owner import is_known_dead, own_name
from autotune.state import State
from autotune.tracking import store
from tests.conftest import empty_state
from tests.servers import postgres

ELSEWHERE = "another machine-1-1"


@pytest.fixture(scope="module")
def server():
    with postgres() as url:
        yield url


@pytest.fixture(params=["sqlite", "postgresql"])
def state(request, tmp_path, monkeypatch):
    state = State(tmp_path)
    if request.param == "postgresql":
        monkeypatch.setenv(database.URL_VARIABLE, request.getfixturevalue("server"))
    yield state
    with database.sa.create_engine(
        os.environ.get(database.URL_VARIABLE, "sqlite://")
    ).begin() as connection:
        for table in ("autotune_jobs", database.VERSION_TABLE):
            connection.exec_driver_sql(f"DROP TABLE IF EXISTS {table}")


def job(name="a", **fields):
    return Job(name, "search", {}, 60, "test", **fields)


def test_migrations_make_the_table_that_the_code_uses_and_refuse_a_newer_one(state):
    with database.connect(state).begin() as connection:
        context = MigrationContext.configure(
            connection, opts={"version_table": database.VERSION_TABLE}
        )
        assert compare_metadata(context, database.Table.metadata) == []
        connection.exec_driver_sql(f"UPDATE {database.VERSION_TABLE} SET version_num = '99'")
    with pytest.raises(InputError, match="newer autotune"):
        database.connect(state)


def test_daemons_never_share_a_job_or_a_model(state):
    first = queue.Queue(database.connect(state))
    for number in range(30):
        first.submit(job("abc"[number % 3]))
    done, working = [], set()

    def work(number):
        own = queue.Queue(database.connect(state))
        while own.unfinished():
            if claimed := own.claim(f"daemon {number}-1-1"):
                assert claimed.name not in working
                working.add(claimed.name)
                time.sleep(0.005)
                done.append(claimed.id)
                working.remove(claimed.name)
                own.release(claimed, state="done")

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))
    assert sorted(done) == list(range(1, 31))


def test_a_job_passes_on_when_its_daemon_is_dead_or_silent(state, monkeypatch):
    dead = subprocess.check_output(
        [sys.executable, "-c", "from autotune.host.owner import *; print(own_name())"], text=True
    ).strip()
    assert [is_known_dead(each) for each in (dead, own_name(), ELSEWHERE)] == [True, False, False]
    jobs = queue.Queue(database.connect(state))
    jobs.submit(job())
    assert jobs.claim(dead)
    silent = jobs.claim(ELSEWHERE) or jobs.claim(ELSEWHERE)
    assert (silent.failures, jobs.claim(own_name())) == (0, None)
    monkeypatch.setattr(queue, "LEASE_S", -1)
    taken = jobs.claim(own_name())
    assert not jobs.keep(silent)
    jobs.release(silent, state="done")
    assert jobs.keep(taken)


def test_a_cancelled_job_holds_its_model_until_it_has_stopped(state):
    jobs = queue.Queue(database.connect(state))
    assert [jobs.submit(each) for each in (job(occasion="x"), job(occasion="x"), job())] == [
        True,
        False,
        True,
    ]
    running = jobs.claim(own_name())
    assert jobs.cancel(jobs.latest(Job.id == running.id), "no")
    assert (jobs.keep(running), jobs.claim(own_name())) == (False, None)
    jobs.release(running)
    assert (running.state, jobs.claim(own_name()).id > running.id) == ("cancelled", True)


@pytest.fixture
def watching(tmp_path):
    empty_state(tmp_path)
    state = State(tmp_path / ".autotune")
    uri = f"sqlite:///{state.mlflow_database}"
    client, jobs = MlflowClient(uri, uri), queue.Queue(database.connect(state))
    client.create_registered_model("net")
    for tags in ({}, {}, {"autotune.format": "1"}):
        client.create_model_version("net", str(tmp_path), tags=tags)

    def look(model, more=""):
        (tmp_path / "a.yaml").write_text(f"model: {model}\ndata: d.csv\n{more}")
        watcher = Watcher(load_settings(tmp_path / "a.yaml", {}), state, jobs)
        watcher.look()
        return [(each.origin[-1], each.state) for each in jobs.jobs()[::-1]] or watcher.problems

    with store.connected(state):
        yield client, look


def test_the_watcher_follows_the_alias_forth_and_back(watching, monkeypatch):
    client, look = watching
    client.set_registered_model_alias("net", "best", "3")
    assert "other than those that autotune made" in str(look("models:/net@best"))
    for version in "1121":
        client.set_registered_model_alias("net", "best", version)
        found = look("models:/net@best")
    assert found == [("1", "cancelled"), ("2", "cancelled"), ("1", "queued")]
    monkeypatch.setattr("autotune.daemon.watcher.library_versions", lambda: {"torch": "9"})
    assert look("models:/net@best")[2:] == [("1", "cancelled"), ("1", "queued")]
    monkeypatch.setattr("autotune.daemon.watcher.installed_gpus", lambda: ["new"])
    assert len(look("models:/net@best")) == len(look("models:/net@best")) == 5


def test_latest_is_the_latest_that_autotune_did_not_make(watching):
    assert watching[1]("models:/net/latest") == [("2", "queued")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model: models:/net\ndata: d", "models:/NAME@ALIAS"),
        ("model: hf:bert\ndata: d", "autotune submit"),
        ("watch: gone.yaml", "does not exist"),
        ("poll: 5", "`poll`.*like 90s"),
        ("budgt: 5m", "did you mean `budget`"),
    ],
)
def test_bad_settings(tmp_path, text, message):
    (tmp_path / "daemon.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_settings(tmp_path / "daemon.yaml", {})


def test_old_cache_entries_go_unless_a_search_is_running(tmp_path):
    for name in ("old", "new"):
        (tmp_path / name).mkdir()
    (tmp_path / "build.lock").touch()
    os.utime(tmp_path / "old", (0, 0))
    with cache.in_use(tmp_path):
        cache.clean(tmp_path, 100, unused_s=3600)
    assert len(list(tmp_path.iterdir())) == 3
    cache.clean(tmp_path, 100, unused_s=3600)
    assert [each.name for each in tmp_path.iterdir()] == ["new"]
