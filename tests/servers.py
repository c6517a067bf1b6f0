"""Servers on loopback that tests start."""

import json
import os
import signal
import socket
import threading
import time
import urllib.request
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


@contextmanager
def serving(process, port):
    try:
        for _ in range(900):
            with suppress(OSError):
                urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=5).close()
                break
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}"
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.communicate()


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
