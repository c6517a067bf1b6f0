"""Ray nodes in network namespaces with no route out, each with a /tmp of its own."""

import os
import shlex
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from autotune.host import lock
from tests.conftest import ROOT
from tests.servers import program

HEAD = "10.77.0.1:6379"
TOKEN = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "only-for-this-test"}


def _ip(*commands):
    for command in commands:
        subprocess.run([program("ip"), *command.split()], check=True)


class Network:
    """Node 1 is the head. It takes no trials, and alone sees the user's files."""

    def __init__(self, folder):
        if subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True).returncode:
            pytest.skip("needs the right to make namespaces")
        self._folder, self._nodes = folder, []
        self._hub = self._name(1)
        self.inside = ["ip", "netns", "exec", self._hub]
        self.environment = TOKEN | {"RAY_ADDRESS": HEAD}

    def __enter__(self):
        self._add(1)
        inside = f"-n {self._hub}"
        _ip(f"{inside} link add hub type bridge", f"{inside} address add 10.77.0.1/24 dev hub")
        _ip(f"{inside} link set hub up")
        with lock.exclusive(float("inf")):  # makes the file
            pass
        assert (
            self._start(
                1, "--head", "--port=6379", "--num-cpus=0", f"--temp-dir={self._ray_folder}"
            ).wait()
            == 0
        )
        return self

    def __exit__(self, *_):
        for number in self._nodes:
            self.kill(number)
            _ip(f"netns delete {self._name(number)}")
        subprocess.run(["rm", "-rf", self._ray_folder])

    def join(self, number, cpus):
        """Returns the process that starts it."""
        self._add(number)
        hub, own = f"-n {self._hub}", f"-n {self._name(number)}"
        _ip(f"{hub} link add to{number} type veth peer name wire netns {self._name(number)}")
        _ip(f"{hub} link set to{number} master hub up", f"{own} link set wire up")
        _ip(f"{own} address add 10.77.0.{number}/24 dev wire")
        return self._start(number, f"--address={HEAD}", f"--num-cpus={cpus}")

    def disk(self, number):
        return self._folder / f"node-{number}"

    def kill(self, number):
        for pid in subprocess.check_output(["ip", "netns", "pids", self._name(number)]).split():
            with suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGKILL)

    @property
    def _ray_folder(self):
        return f"/tmp/ray-{self._hub}"

    def _name(self, number):
        return f"autotune-{os.getpid()}-{number}"

    def _add(self, number):
        _ip(f"netns add {self._name(number)}", f"-n {self._name(number)} link set lo up")
        self._nodes.append(number)

    def _start(self, number, *options):
        (disk := self.disk(number)).mkdir(parents=True)
        # The nodes share this machine's cores, and so its lock, and have autotune installed.
        mounts = []
        for kept in map(Path, dict.fromkeys([lock.LOCK_PATH, ROOT, sys.prefix, sys.base_prefix])):
            if kept.is_relative_to("/tmp"):
                own = disk / kept.relative_to("/tmp")
                own.touch() if kept.is_file() else own.mkdir(parents=True, exist_ok=True)
                mounts.append(f"mount --bind {kept} {own}")
        hide = " && ".join([*mounts, f"mount --rbind {disk} /tmp", ""])
        script = [str(ROOT / "deploy/ray-node.sh"), *options, f"--node-ip-address=10.77.0.{number}"]
        command = shlex.join([*script, "--object-store-memory=100000000"])
        settings = {
            "RAY": str(Path(sys.executable).with_name("ray")),
            "HOME": "/tmp" if number > 1 else str(disk),
        }
        quick = {"RAY_health_check_period_ms": "1000", "RAY_health_check_failure_threshold": "3"}
        return subprocess.Popen(
            ["ip", "netns", "exec", self._name(number), "sh", "-c", hide * (number > 1) + command],
            env=os.environ | TOKEN | settings | quick,
            cwd="/",
            stdout=subprocess.DEVNULL,
        )
