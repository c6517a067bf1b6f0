"""The daemon, and the commands that talk to its queue."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from autotune.cli import options
from autotune.cli.exits import exit_status
from autotune.errors import InputError
from autotune.state import State

commands = typer.Typer()


@commands.command()
def daemon(
    config: Annotated[
        Path | None, options.argument("Default: ./daemon.yaml, if there is one.")
    ] = None,
    budget: Annotated[
        str | None, options.option("Of each search that it starts. Default: 1h.")
    ] = None,
    host: Annotated[
        str | None, options.option("For /healthz and /metrics. Default: 127.0.0.1.")
    ] = None,
    port: Annotated[int | None, options.option("Default: 9464.")] = None,
) -> None:
    """Keep the watched models optimised and checked, and work through the queue."""
    with exit_status():
        from autotune.daemon.settings import load_settings

        settings = load_settings(config, {"budget": budget, "host": host, "port": port})

        from autotune.cli import terminal
        from autotune.daemon import logs
        from autotune.daemon.loop import Daemon

        with terminal.libraries_silenced(state := State.here()) as errors:
            logs.write_to(errors.file)
            Daemon(settings, state).run()


@commands.command()
def submit(
    config: options.ConfigFile = None,
    budget: options.BudgetText = "1h",
    model: options.Model = None,
    data: options.Data = None,
    name: options.Name = None,
    as_json: options.AsJson = False,
) -> None:
    """Queue a search for the daemon."""
    with exit_status():
        from autotune.config import load_config
        from autotune.tuning.budget import parse_duration

        budget_s = parse_duration(budget)
        settings = load_config(config, {"model": model, "data": data, "name": name})

        from autotune.daemon import database
        from autotune.daemon.queue import Queue

        (state := State.here()).create()
        job = database.Job(settings.name, "search", settings.as_written(), budget_s, "submitted")
        Queue(database.connect(state)).submit(job)
        said = f"Job {job.id} is queued. `autotune daemon` runs it, and `autotune status` shows it."
        print(json.dumps({"job": job.id}) if as_json else said)


@commands.command()
def cancel(
    job: Annotated[
        int, typer.Argument(min=1, max=2**31 - 1, help="Its number in `autotune status`.")
    ],
) -> None:
    """Cancel a job. One that is running stops, and keeps its finished trials."""
    with exit_status():
        from autotune.daemon import database
        from autotune.daemon.queue import Queue

        state = State.here()
        queue = Queue(database.connect(state)) if database.exists(state) else None
        if not queue or not (found := queue.latest(database.Job.id == job)):
            raise InputError(f"There is no job {job}.")
        if not queue.cancel(found, "Cancelled by hand."):
            raise InputError(f"Job {job} has ended already.")
        print(f"Job {job} is cancelled.")


@commands.command()
def check(
    config: options.ConfigFile = None,
    budget: Annotated[str, typer.Option(help="The most that it may take.")] = "10m",
    model: options.Model = None,
    data: options.Data = None,
    name: options.Name = None,
    as_json: options.AsJson = False,
) -> None:
    """Measure the champion again beside its original. Exit status 3 means that it has regressed."""
    with exit_status():
        from autotune.config import load_config
        from autotune.tuning.budget import Budget, parse_duration

        clock = Budget(parse_duration(budget))
        settings = load_config(config, {"model": model, "data": data, "name": name})

        from autotune.cli import terminal
        from autotune.daemon.worker import REGRESSED
        from autotune.tuning import check

        with terminal.progress(state := State.here(), clock) as display:
            found = check.check(settings, clock, state, display)
        terminal.tell(lambda console: console.print(found.sentence()), asdict(found), as_json)
    raise typer.Exit(REGRESSED if found.regressions else 0)
