import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from autotune.backends import cache
from autotune.errors import Obstacle
from autotune.host import lock
from autotune.host.sandbox import Confines, Sandbox, SandboxError
from autotune.storage import new_folder

pytestmark = pytest.mark.alone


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
def test_a_failure_comes_with_its_cause(call, confines, kind, cause):
    with (
        Sandbox(Confines(**confines)) as sandbox,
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


def test_closing_ends_even_a_detached_child():
    with Sandbox(Confines()) as sandbox:
        child = psutil.Process(sandbox.call(detach_a_child))
    assert gone(child)


def other_process(code):
    imports = "import os, time; from autotune.host import lock; from autotune.host.sandbox import *"
    return subprocess.Popen([sys.executable, "-uc", f"{imports}\n{code}"], stdout=subprocess.PIPE)


def test_a_paused_sandbox_dies_with_its_killed_parent():
    code = "box = Sandbox(Confines()); pid = box.call(os.getpid); box.pause(); print(pid); time.sleep(60)"
    with other_process(code) as parent:
        child = psutil.Process(int(parent.stdout.readline()))
        parent.kill()
    assert gone(child)


def count_slowly():
    for _ in range(20):
        time.sleep(0.02)
    return time.monotonic()


def test_a_hang_leaves_its_place_in_the_log(tmp_path):
    with Sandbox(Confines(log=tmp_path / "log")) as sandbox, pytest.raises(SandboxError):
        sandbox.call(int)
        sandbox.host(time.sleep, 60, timeout_s=0.2)
    assert "in serve" in (tmp_path / "log").read_text()


def test_work_waits_for_another_process_that_is_timing():
    code = "with lock.exclusive(1e99):\n print(); time.sleep(3); print(time.monotonic())"
    with Sandbox(Confines(timeout_s=2.5)) as sandbox:
        sandbox.call(count_slowly)
        with other_process(code) as timer:
            timer.stdout.readline()
            with pytest.raises(lock.OutOfTime), lock.exclusive(time.monotonic()):
                pass
            assert sandbox.call(count_slowly) > float(timer.stdout.readline())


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
