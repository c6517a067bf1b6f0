"""Servers on loopback that tests start."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import urllib.request
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from tests.conftest import ROOT, until

LOGIN = {"MLFLOW_TRACKING_USERNAME": "admin", "MLFLOW_TRACKING_PASSWORD": "only for this test"}


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


@contextmanager
def serving(process, port, path="/health"):
    def is_up():
        assert process.poll() is None, process.communicate()
        with suppress(OSError):
            return fetch(f"http://127.0.0.1:{port}{path}") is not None

    try:
        until(is_up)
        yield f"http://127.0.0.1:{port}"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.communicate()


def fetch(url, posted=None):
    body = None if posted is None else json.dumps(posted).encode()
    request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
    with urllib.request.urlopen(request, timeout=60) as answer:
        return answer.read().decode()


def program(name):
    return shutil.which(name) or pytest.skip(f"needs {name}")


@contextmanager
def postgres():
    """Gives its URL."""
    initdb = max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None) or Path(
        program("initdb")
    )
    port, quiet = (
        free_port(),
        {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "cwd": "/"},
    )
    with tempfile.TemporaryDirectory() as folder:
        if os.geteuid() == 0:  # as which it refuses to run
            shutil.chown(folder, quiet.setdefault("user", "nobody"))
        subprocess.run([initdb, folder, "--username=test", "--no-sync"], check=True, **quiet)
        control = [initdb.with_name("pg_ctl"), "--pgdata", folder]
        options = f"-F -h 127.0.0.1 -p {port} -k {folder}"
        subprocess.run([*control, "--options", options, "start"], check=True, **quiet)
        try:
            yield f"postgresql+psycopg://test@127.0.0.1:{port}/postgres"
        finally:
            subprocess.run([*control, "--mode", "immediate", "stop"], **quiet)


def shared_mlflow(folder, database, port):
    settings = {
        "PYTHON": sys.executable,
        "MLFLOW_WORKERS": "1",
        "MLFLOW_BACKEND_STORE_URI": database,
        "MLFLOW_AUTH_ADMIN_PASSWORD": LOGIN["MLFLOW_TRACKING_PASSWORD"],
        "MLFLOW_FLASK_SERVER_SECRET_KEY": "only for this test",
    }
    command = [ROOT / "mlflow/shared.sh", folder, str(port)]
    options = {
        "env": os.environ | settings,
        "start_new_session": True,
        "stdout": subprocess.DEVNULL,
    }
    return serving(subprocess.Popen(command, **options), port)


def prometheus(folder, target):
    """With the shipped rules, and a quick pace."""
    shutil.copytree(ROOT / "deploy/prometheus", folder)
    settings, port = folder / "prometheus.yml", free_port()
    text = settings.read_text().replace("daemon:9464", target)
    settings.write_text(text.replace("30s", "2s\n  evaluation_interval: 2s"))
    options = [f"--config.file={settings}", f"--storage.tsdb.path={folder}/data"]
    command = [program("prometheus"), *options, f"--web.listen-address=127.0.0.1:{port}"]
    process = subprocess.Popen(command, start_new_session=True, stderr=subprocess.DEVNULL)
    return serving(process, port, "/-/ready")


def browse(url, profile, *more):
    """The page once its scripts have run, and what they wrote to the console."""
    flags = [
        "--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync",
        "--disable-background-networking", "--disable-component-update", f"--user-data-dir={profile}",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--virtual-time-budget=15000",
        "--enable-logging=stderr", *(["--no-sandbox"] if os.geteuid() == 0 else []),
    ]  # fmt: skip
    command = [program("chromium"), *flags, *more, "--dump-dom", url]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    return done.stdout, [line for line in done.stderr.splitlines() if ":CONSOLE" in line]


def advice(*recipes):
    return json.dumps({"suggestions": [{"recipe": e, "reason": "why\x1b not"} for e in recipes]})


@contextmanager
def scripted_llm(*replies):
    """Each reply is a text, an HTTP status, or None for silence. Gives the URL and the requests."""
    requests, ended = [], threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            requests.append((self.headers["Authorization"], body))
            reply = replies[len(requests) - 1] if len(requests) <= len(replies) else None
            if reply is None:
                ended.wait()
                return
            message = {"role": "assistant", "content": reply}
            answer = {
                "id": "1", "object": "chat.completion", "created": 1, "model": body["model"],
                "choices": [{"index": 0, "message": message, "finish_reason": "stop"}],
                "usage": {"prompt_tokens": 2900, "completion_tokens": 100, "total_tokens": 3000},
            }  # fmt: skip
            self.send_response(reply if isinstance(reply, int) else 200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1", requests
        finally:
            ended.set()
            server.shutdown()
