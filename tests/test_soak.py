"""The long trials of endurance."""

import collections
import contextlib
import itertools
import random
import re
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from autotune.daemon.database import Job
from autotune.storage import folder_mb
from tests.conftest import ROOT, Project, until
from tests.daemons import Site
from tests.test_search import WITH_INT8

pytestmark = pytest.mark.slow
KILLS, JOBS = 50, 200


@pytest.fixture
def site(tmp_path):
    with contextlib.ExitStack() as stack:
        site = Site(tmp_path, stack, attempts=100, retry_after="0.001s", cache_gb=0.0005)
        site.start()
        yield site


def test_fifty_kills_lose_nothing(site):
    draw, killed, seeds = random.Random(0), collections.Counter(), itertools.count(2)
    job, serving, finished = site.approve(1), 1, []
    until(lambda: site.ended(job))
    while killed.total() < KILLS:
        seed = next(seeds)
        job, lines = site.approve(seed), set()
        plan = [("worker", "searching")] * 3
        plan += [
            (draw.choice(["daemon", "search"]), phase)
            for phase in ("loading", " keeps ", "registering", "registering")
        ]
        for victim, phase in plan:
            until(lambda job=job, phase=phase: phase in site.said(job) or site.ended(job))
            time.sleep(draw.uniform(0, 0.6 if phase == "registering" else 1.5))
            lines |= set(re.findall(r"% +(\w.*threads-\d)\n", site.said(job)))
            starts = len(site.events("job_started"))
            if killed.total() < KILLS and not site.ended(job) and site.kill(victim):
                killed[victim, phase.strip()] += 1
                assert site.champions_seed() in (serving, seed)
                if victim != "worker":
                    until(
                        lambda job=job, starts=starts: (
                            len(site.events("job_started")) > starts or site.ended(job)
                        )
                    )
                    time.sleep(0.2)
        assert until(lambda job=job: site.ended(job)).state == "done"
        serving = seed
        assert site.champions_seed() == seed
        finished.append(lines)
    site.stop()
    recipes = site.check_trials()
    assert len(recipes) == len(site.queue.jobs()) == serving
    assert all(len(each) == 3 for each in recipes) and all(
        each <= set(recipes[0]) for each in finished
    )
    print(
        killed,
        len(site.registry.client.search_model_versions("name = 'bars'")),
        "versions of",
        serving,
    )


def test_a_search_outlasts_a_minute_without_its_server(site):
    job = site.approve(1)
    until(lambda: "searching" in site.said(job))
    site.server.close()
    time.sleep(60)
    assert site.said(job).count(" ms a row ") >= 3
    site.start_mlflow()
    done = until(lambda: site.ended(job))
    assert (done.state, done.failures, list(map(len, site.check_trials()))) == ("done", 0, [3])


def test_new_embeddings_and_a_rollback_are_left_to_a_person(site):
    site.project.configure(metric="cosine")
    for seed in (1, 2):
        job = site.approve(seed)
        outcome = until(lambda job=job: site.ended(job)).outcome
    assert ("break an index" in outcome["withheld"], site.champions_seed()) == (True, 1)
    assert site.project.run("promote", "candidate").returncode == 0
    assert site.champions_seed() == 2
    assert site.project.run("rollback").returncode == 0
    site.project.configure(metric="relative_error")  # which starts another search of that source
    again = until(lambda: site.queue.latest(Job.id > job.id, Job.state == "done"))
    assert ("rolled back" in again.outcome["withheld"], site.champions_seed()) == (True, 1)


def test_the_daemon_stays_flat_over_many_jobs_and_rests_between_them(site):
    """One job in twenty is a search of new weights. The others fail at their first step."""
    site.stop()
    site.configure(attempts=1, cache_gb=0.0002, poll="5s")
    site.start()
    daemon, cache, samples = (
        psutil.Process(site.daemon.pid),
        site.project.folder / ".autotune/cache",
        [],
    )
    for seed in range(1, 1 + JOBS // 20):
        for number in range(19):
            site.queue.submit(
                Job(f"m{number}", "search", {"model": "a.onnx", "data": "a.csv"}, 60, "test")
            )
        site.approve(seed)
        until(lambda: not site.queue.unfinished())
        time.sleep(1)
        samples.append((daemon.memory_info().rss / 1e6, daemon.num_fds(), folder_mb(cache)))
    memory_mb, files, cache_mb = zip(*samples[2:], strict=True)
    print(samples)
    assert (
        memory_mb[-1] < 1.02 * memory_mb[0],
        files[-1] <= files[0] + 2,
        max(cache_mb) <= 0.2,
    ) == (True,) * 3
    site.stop()
    site.configure(poll="30s")
    site.start()
    time.sleep(5)
    (idle := psutil.Process(site.daemon.pid)).cpu_percent()
    time.sleep(60)
    print("idle:", idle.cpu_percent(), "% of a core")


def test_a_full_disk_is_named_and_the_search_resumes(tmp_path):
    project, state = Project(tmp_path, space=WITH_INT8), tmp_path / ".autotune"
    state.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=200m", "test", state]).returncode:
        pytest.skip("needs the right to mount")
    try:
        search = project.start("search", "--budget", "3m")
        next(line for line in search.stderr if " keeps " in line)
        subprocess.run(["dd", "if=/dev/zero", f"of={state}/filler", "bs=4k"], capture_output=True)
        said = search.communicate()[1]
        assert (search.returncode, said.splitlines()[-1][:24]) == (1, "Error: The disk is full.")
        (state / "filler").unlink()
        report = project.search()
        assert ("Resuming" in project.said, report["trials"], report["failed_trials"]) == (
            True,
            3,
            0,
        )
    finally:
        subprocess.run(["umount", "--lazy", state])


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_searches_outside_the_checkout(project, tmp_path, source):
    """On this environment's libraries, which are gigabytes."""
    python, libraries = tmp_path / "venv/bin/python", Path(psutil.__file__).parents[1]
    subprocess.run([sys.executable, "-m", "venv", python.parents[1]], check=True)
    [site] = python.parents[1].glob("lib/*/site-packages")
    (site / "libraries.pth").write_text(str(libraries))
    wanted = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        subprocess.run(
            [python, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, ROOT], check=True
        )
        [wanted] = tmp_path.glob("*.whl")
    subprocess.run(
        [python, "-m", "pip", "install", "-q", "--no-deps", "--ignore-installed", wanted],
        check=True,
    )
    installed = {"program": python.with_name("autotune")}
    assert (
        str(site)
        in project.run("-c", "import autotune; print(autotune.__file__)", program=python).stdout
    )
    done = project.run("search", "--space", "quick", "--budget", "70s", **installed)
    assert (done.returncode, "Promoted" in done.stdout) == (0, True), done.stderr
    assert [project.run(each, **installed).returncode for each in ("report", "submit")] == [0, 0]
