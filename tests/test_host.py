import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import psutil
import pytest

from autotune.backends import cache
from autotune.errors import Obstacle
from autotune.host import lock
from autotune.host.nursery import nursery
from autotune.host.sandbox import Confines, Sandbox, SandboxError
from autotune.storage import new_folder

pytestmark = pytest.mark.alone


@pytest.fixture(scope="module", params=["fresh", "forked"])
def origin(request):
    with nursery(Confines(), int) as address:
        yield address if request.param == "forked" else None


def hoard():
    kept = b"x" * 400_000_000
    time.sleep(60)
    return kept


@pytest.mark.parametrize(
    ("call", "confines", "kind", "cause"),
    [
        ((int, "x"), {}, "error", "ValueError"),
        ((os.abort,), {}, "crash", "Aborted"),
        ((sys.exit, 3), {}, "crash", "exit status 3"),
        ((time.sleep, 60), {"timeout_s": 1}, "timeout", "no answer"),
        ((hoard,), {"memory_mb": 300}, "memory", "over 300 MB"),
        ((bytes, 10**15), {}, "memory", "MemoryError"),
    ],
)
def test_a_failure_comes_with_its_cause(origin, call, confines, kind, cause):
    with (
        Sandbox(Confines(**confines), origin) as sandbox,
        pytest.raises(SandboxError, match=cause) as caught,
    ):
        sandbox.call(*call)
    assert caught.value.kind == kind


def test_the_deadline_ends_a_call():
    with Sandbox(Confines(deadline=time.monotonic())) as sandbox, pytest.raises(lock.OutOfTime):
        sandbox.call(time.sleep, 60)


def detach_a_child():
    return subprocess.Popen(["sleep", "60"], start_new_session=True).pid


def gone(process):
    for _ in range(200):
        if not process.is_running() or process.status() == psutil.STATUS_ZOMBIE:
            return True
        time.sleep(0.05)
    return False


def test_closing_ends_even_a_detached_child(origin):
    with Sandbox(Confines(), origin) as sandbox:
        child = psutil.Process(sandbox.call(detach_a_child))
    assert gone(child)


def other_process(code):
    imports = "import os, time; from autotune.host import lock; from autotune.host.sandbox import *"
    return subprocess.Popen([sys.executable, "-uc", f"{imports}\n{code}"], stdout=subprocess.PIPE)


def test_a_paused_sandbox_dies_with_its_killed_parent(origin):
    code = f"box = Sandbox(Confines(), {origin and str(origin)!r}); pid = box.call(os.getpid)"
    code += "; box.pause(); print(pid); time.sleep(60)"
    with other_process(code) as parent:
        child = psutil.Process(int(parent.stdout.readline()))
        parent.kill()
    assert gone(child)


def count_slowly():
    for _ in range(20):
        time.sleep(0.02)
    return time.monotonic()


def test_a_hang_leaves_its_place_in_the_log(tmp_path, origin):
    with Sandbox(Confines(log=tmp_path / "log"), origin) as sandbox, pytest.raises(SandboxError):
        sandbox.call(int)
        sandbox.host(time.sleep, 60, timeout_s=0.2)
    assert "in serve" in (tmp_path / "log").read_text()


def test_work_waits_for_another_process_that_is_timing(origin):
    code = "with lock.exclusive(1e99):\n print(); time.sleep(3); print(time.monotonic())"
    with Sandbox(Confines(timeout_s=2.5), origin) as sandbox:
        sandbox.call(count_slowly)
        with other_process(code) as timer:
            timer.stdout.readline()
            with pytest.raises(lock.OutOfTime), lock.exclusive(time.monotonic()):
                pass
            assert sandbox.call(count_slowly) > float(timer.stdout.readline())


def multiply():
    import torch

    inherited = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64 if inherited == torch.float32 else torch.float32)
    assert (torch.ones(900, 900) @ torch.ones(900, 900)).sum() > 0
    return str(inherited), torch.get_num_threads()


def test_forks_get_the_warm_up_and_their_threads_but_nothing_of_each_other():
    with nursery(Confines(), multiply) as address:
        for threads in (2, 1):
            with Sandbox(Confines(threads=threads, timeout_s=30), address) as sandbox:
                assert sandbox.call(multiply) == ("torch.float64", threads)


@pytest.mark.parametrize("warm_up", [os.abort, partial(int, "x"), partial(time.sleep, 60)])
def test_sandboxes_start_afresh_if_the_warm_up_fails(warm_up):
    with nursery(Confines(timeout_s=2), warm_up) as address, Sandbox(Confines(), address) as box:
        assert box.call(os.getppid) == os.getpid()


def test_a_nursery_ends_in_the_middle_of_its_warm_up():
    before = set(psutil.Process().children())
    with nursery(Confines(), partial(time.sleep, 3600)) as address:
        started = set(psutil.Process().children()) - before
    assert started
    assert all(map(gone, started))
    assert not address.exists()


def test_the_cache_drops_the_oldest_that_is_not_in_use(tmp_path):
    for age, name in enumerate(["used", "old", "new"]):
        (tmp_path / name).mkdir()
        (tmp_path / name / "weights").write_bytes(bytes(10**6))
        os.utime(tmp_path / name, (age, age))
    cache.trim(tmp_path, {tmp_path / "used"}, cap_mb=2.5)
    assert {entry.name for entry in tmp_path.iterdir()} == {"used", "new"}


def test_a_folder_appears_whole_or_not_at_all(tmp_path):
    with pytest.raises(OSError, match="full"), new_folder(tmp_path / "a") as folder:
        Path(folder, "half").touch()
        raise OSError("full")
    assert not list(tmp_path.iterdir())


def test_a_full_disk_is_not_held_against_the_work():
    with Sandbox(Confines()) as sandbox, pytest.raises(Obstacle, match="disk is full"):
        sandbox.call(Path("/dev/full").write_text, "x")
