"""A search as one HTML file that needs no network."""

import time
from collections import defaultdict
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs

from autotune.phrases import counted, figure
from autotune.report import charts, tables
from autotune.report.effects import effects
from autotune.report.explanation import explain
from autotune.report.record import Record
from autotune.tuning.budget import format_duration


def render(record: Record) -> str:
    dossier, outcome = record.dossier, record.dossier.outcome or {}
    loader = jinja2.PackageLoader("autotune.report", ".")
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {"figure": figure, "counted": counted, "duration": format_duration}
    failures = defaultdict(list)
    for entry in record.entries:
        if failure := entry.result.failure:
            failures[failure.cause].append(entry)
    served = outcome.get("candidate" if outcome.get("withheld") else "champion")
    advice = explain(record)
    return environment.get_template("page.html").render(
        dossier=dossier,
        outcome=outcome,
        served=served,
        day=time.strftime("%Y-%m-%d", time.localtime(dossier.started_at)),
        finalists=_finalists(outcome),
        stages=_stages(outcome, [str(dossier.original), *([served["label"]] if served else [])]),
        effects=effects((e.result for e in record.entries), record.evidence.goal),
        failures=sorted(failures.items(), key=lambda each: -len(each[1])),
        advice=[*advice.get("More budget", ()), *advice.get("More data", ())],
        trials=list(map(tables.cells, record.rows())),
        charts={"pareto": charts.pareto(record), "progress": charts.progress(record)},
        plotly=get_plotlyjs(),
    )


def _finalists(outcome: dict[str, Any]) -> list[dict[str, Any]]:
    return [
        {
            "label": label,
            "finding": finding,
            "verdict": outcome["verdicts"].get(label),
            "raced": outcome["raced"].get(label),
            "refused": label in outcome["refused"],
        }
        for label, finding in outcome.get("gate", {}).items()
    ]


def _stages(outcome: dict[str, Any], labels: list[str]) -> dict[str, list[float]]:
    """A call's time before, in and after the model, as the gate timed them in turns."""
    found = {}
    for name, label in zip(("Original", "Result"), labels, strict=False):
        if raced := outcome.get("raced", {}).get(label):
            before, after = raced["preprocessing_ms"], raced["postprocessing_ms"]
            found[name] = [before, max(raced["latency_ms"] - before - after, 0), after]
    return found
