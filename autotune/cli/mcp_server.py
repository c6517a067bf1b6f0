"""The commands as MCP tools. Each runs the command itself, whose libraries print and take signals."""

import json
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations

from autotune import __version__
from autotune.agent.allowed import Wish
from autotune.config import Objective
from autotune.errors import last_message
from autotune.state import State

EARLY_ERROR_S = 2  # in which a bad config or a missing file ends a search

server = MCPServer(
    "autotune",
    version=__version__,
    instructions="Finds the fastest variant of a PyTorch model that keeps its accuracy. Start a "
    "search, poll its status, then read the explanation. Paths are relative to the server's folder, "
    "and `name` defaults to the latest search there. Only the gate promotes.",
    log_level="WARNING",
)
_looks = server.tool(annotations=ToolAnnotations(read_only_hint=True))


@dataclass(frozen=True)
class _Started:
    process: subprocess.Popen[bytes]
    log: Path
    at: float

    def raise_if_failed(self) -> None:
        if self.process.poll():
            raise ToolError(last_message(self.log.read_text()))


_started: list[_Started] = []


@server.tool()
def profile(
    config: str | None = None, model: str | None = None, data: str | None = None
) -> dict[str, Any]:
    """Where the original's time goes. Give a config file, or a model and data."""
    return _run("profile", config, model=model, data=data)


@server.tool()
def start_search(
    budget: str,
    config: str | None = None,
    model: str | None = None,
    data: str | None = None,
    unlabelled: str | None = None,
    name: str | None = None,
    objective: Objective | None = None,
    space: str | None = None,
) -> dict[str, Any]:
    """Starts or resumes a search with a budget such as 10m, and returns at once.

    Give a config file, or a model (hf:ID, timm:NAME, file.py:function) and data. The search goes on
    if this server ends, and promotes the best variant that passes the gate.
    """
    flags = {"model": model, "data": data, "unlabelled": unlabelled, "name": name}
    command = _command("search", config, budget=budget, objective=objective, space=space, **flags)
    (state := State.here()).create()
    log = state.logs / f"started-{time.time_ns()}.log"
    with log.open("w") as file:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=file,
            start_new_session=True,
        )
    started = _Started(process, log, time.time())
    time.sleep(EARLY_ERROR_S)
    started.raise_if_failed()
    _started[:] = [started]
    return {"state": "starting", "process": process.pid, "log": str(log)}


@_looks
def status(name: str | None = None) -> dict[str, Any]:
    """Whether a search is starting, running, stopped or finished; its leader, and its outcome."""
    for started in _started:
        if started.process.poll() is not None:
            _started.clear()
            started.raise_if_failed()
        elif not any(e.stat().st_mtime > started.at for e in State.here().searches.glob("*.json")):
            return {"state": "starting"}
    return _run("status", name)


@_looks
def list_trials(
    name: str | None = None, order: Literal["best", "latest"] = "best", most: int = 30
) -> dict[str, Any]:
    """Trials with their figures on the search rows, and the reason that each ran."""
    rows = _run("trials", name)["trials"][::-1]
    if order == "best":
        rows.sort(key=lambda row: -(row["gain"] or 0))
    return {"count": len(rows), "trials": rows[: max(most, 0)]}


@server.tool()
def try_recipe(recipe: Wish, name: str | None = None) -> dict[str, Any]:
    """Builds, times and scores one recipe as a trial of a search that has ended. Takes a while."""
    settings = recipe.model_dump(exclude_none=True) | {"options": ",".join(recipe.options)}
    [row] = _run("try", *(f"{key}={value}" for key, value in settings.items()), name=name)["trials"]
    return dict(row)


@_looks
def explain(name: str | None = None) -> dict[str, Any]:
    """What was tried, what was ruled out and why, and what more data or budget would buy."""
    return _run("explain", name)


@server.tool()
def promote(trial: int, name: str | None = None) -> dict[str, Any]:
    """Takes a trial through the gate. If it passes, it replaces the model that is served."""
    return _run("promote", str(trial), name=name)


def _command(verb: str, *arguments: str | None, **flags: str | None) -> list[str]:
    given = [f"--{flag}={value}" for flag, value in flags.items() if value is not None]
    program = [sys.executable, "-P", "-m", "autotune"]
    return [*program, verb, "--json", *given, "--", *filter(None, arguments)]


def _run(verb: str, *arguments: str | None, **flags: str | None) -> dict[str, Any]:
    command = _command(verb, *arguments, **flags)
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode:
        raise ToolError(last_message(done.stderr))
    return dict(json.loads(done.stdout))
