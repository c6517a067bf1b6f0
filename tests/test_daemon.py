"""The daemon and Ray Serve, on PostgreSQL, a shared MLflow server and Prometheus."""

import contextlib
import json
import signal
import threading
import urllib.error
from concurrent.futures import ThreadPoolExecutor

import pytest

from autotune.daemon.database import Job
from tests import registered
from tests.conftest import until
from tests.daemons import Site
from tests.servers import fetch, free_port, prometheus, serving

pytestmark = pytest.mark.alone


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Two sources in turn. The second's search is killed in three ways, last as it promotes."""
    with contextlib.ExitStack() as stack:
        site = Site(tmp_path_factory.mktemp("site"), stack, attempts=3)
        # So that no variant wins by luck, and each source makes one version.
        site.project.configure(limits={"memory_mb": 1})
        site.start()
        first = site.approve(seed=1)
        until(lambda: site.ended(first))
        site.seeds = [site.champions_seed()]
        second = site.approve(seed=2)
        until(lambda: site.kill("worker"))
        until(lambda: " keeps " in site.said(second))
        assert site.kill("search")
        until(lambda: "registering" in site.said(second))
        site.kill("daemon")
        assert site.champions_seed() in (1, 2)
        until(lambda: site.ended(second))
        yield site


def test_the_champion_follows_the_source_and_kills_lose_nothing(site):
    assert [*site.seeds, site.champions_seed()] == [1, 2]
    assert [(job.state, job.failures) for job in site.queue.jobs()] == [("done", 1), ("done", 0)]
    assert list(map(len, site.check_trials())) == [3, 3]
    assert site.registry.aliases() == {"champion": 2, "previous": 1}
    assert site.registry.aliased("champion").origin == "models:/net/2"


def test_the_server_needs_a_login_and_the_daemon_serves_two_paths(site):
    experiment = (
        f"http://127.0.0.1:{site.mlflow_port}/api/2.0/mlflow/experiments/get?experiment_id=0"
    )
    for url, status in ((experiment, "401"), (f"http://127.0.0.1:{site.port}/", "404")):
        with pytest.raises(urllib.error.HTTPError, match=status):
            fetch(url)
    assert fetch(f"http://127.0.0.1:{site.port}/healthz") == "ok\n"


def test_a_failing_job_is_parked_and_a_regression_raises_an_alert(site):
    submitted = site.project.run("submit", "--name", "broken", "--data", "gone.npz", "--json")
    broken = json.loads(submitted.stdout)["job"]
    assert "gone.npz does not exist" in until(lambda: site.events("job_parked"))[0]["cause"]
    site.stop()
    site.registry.client.set_model_version_tag("bars", "2", "speedup", "50")
    site.configure(check_every="1s")
    with prometheus(site.project.folder / "prometheus", f"127.0.0.1:{site.port}") as address:
        site.start()
        until(lambda: "AutotuneChampionRegressed" in fetch(f"{address}/api/v1/alerts"))
        alerts = json.loads(fetch(f"{address}/api/v1/alerts"))["data"]["alerts"]
    firing = {
        (e["labels"]["model"], e["labels"].get("aspect")) for e in alerts if e["state"] == "firing"
    }
    assert firing == {("bars", "speed"), ("broken", None)}
    until(lambda: site.queue.latest(Job.state == "running"))
    site.stop()
    assert site.queue.latest().state == "queued"
    listed = site.project.run("status").stdout
    assert all(words in listed for words in ("parked", "gone.npz", "Regressed", "bars: finished"))
    assert [site.project.run("cancel", str(broken)).returncode for _ in "12"] == [0, 2]


def test_ray_serve_follows_a_rollback_and_a_promotion_with_no_failed_request(site):
    port, stop, seen = free_port(), threading.Event(), []
    server = site.project.start("serve", "bars", "--port", str(port))
    with serving(server, port) as address, ThreadPoolExecutor(3) as threads:

        def ask(rows):
            while not stop.wait(0.02):
                answer = fetch(
                    f"{address}/invocations", {"inputs": registered.ROWS[:rows].tolist()}
                )
                outputs = json.loads(answer)["predictions"]
                assert len(outputs) == rows
                seen.append(registered.seed_of(outputs))

        load = [threads.submit(ask, rows) for rows in (1, 2, 5)]
        try:
            until(lambda: seen[-1:] == [2])
            assert "version 1 again" in site.project.run("rollback").stdout
            until(lambda: seen[-1:] == [1], 30)
            site.registry.set_alias("candidate", 2)
            assert "Version 2" in site.project.run("promote", "candidate").stdout
            until(lambda: seen[-1:] == [2], 30)
            for wrong in ({"inputs": [[1, 2]]}, {"inputs": 3}, []):
                with pytest.raises(urllib.error.HTTPError, match="400"):
                    fetch(f"{address}/invocations", wrong)
        finally:
            stop.set()
        assert [each.result() for each in load] == [None] * 3
        server.send_signal(signal.SIGTERM)
        assert server.wait(60) == 0
    assert not site.project.left_behind()
