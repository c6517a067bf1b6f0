"""The report's charts, as Plotly's JSON. Plotly reads markup in a label, so none holds users' text."""

from typing import Any

from autotune.report.record import Record
from autotune.trial import Scored, scored
from autotune.tuning.pareto import study_front

Chart = dict[str, Any]
GREY, BLUE, GREEN, INK, RED = "#a8b0ba", "#2563c9", "#12805c", "#1c2430", "#c2492f"
PAUSE_S = 5  # a longer gap before a trial lay between two searches


def pareto(record: Record) -> Chart:
    goal, original = record.evidence.goal, record.evidence.original
    results = scored(entry.result for entry in record.entries)
    front = study_front(results, goal)
    champion = ((record.dossier.outcome or {}).get("champion") or {}).get("label")
    by_memory = goal.objective == "memory"

    def points(name: str, chosen: list[Scored], **marker: Any) -> dict[str, Any]:
        return {
            "name": name,
            "mode": "markers",
            "x": [goal.cost(each.measurement) for each in chosen],
            "y": [each.quality.kept for each in chosen],
            "text": [f"{e.recipe}<br>{e.measurement.memory_mb:.0f} MB" for e in chosen],
            "hovertemplate": f"%{{text}}<br>%{{x:.3~r}} {'MB' if by_memory else 'ms a row'}, "
            "keeps %{y:.2%}<extra></extra>",
            "marker": {"size": 9} | marker,
        }

    hopeful = [each for each in results if goal.has_hope(each) and each not in front]
    data = [
        points(
            "Too risky",
            [e for e in results if not goal.has_hope(e)],
            color=RED,
            symbol="x-open",
        ),
        points("Beaten", hopeful, color=GREY),
        points("Pareto front", front, color=BLUE),
        points("Original", [original] if original else [], color=INK, symbol="square", size=11),
        points(
            "Champion",
            [e for e in results if str(e.recipe) == champion],
            color=GREEN,
            symbol="star",
            size=19,
        ),
    ]
    x_axis = {
        "title": {"text": "peak memory, MB" if by_memory else "ms a row"},
        "type": "log",
        "dtick": "D2",
        "tickformat": "~g",
    }
    y_axis: dict[str, Any] = {
        "title": {"text": "score kept on the search rows"},
        "tickformat": ".1%",
    }
    if min((each.quality.kept for each in results), default=1) > 0.99:
        y_axis["range"] = [0.985, max((each.quality.kept for each in results), default=1) + 0.005]
    return _chart([each for each in data if each["x"]], x_axis, y_axis)


def progress(record: Record) -> Chart:
    """The best variant that could pass, after each trial."""
    minutes, gains, labels = [], [], []
    elapsed_s, last, best = 0.0, 0.0, (1.0, "the original")
    for entry in record.entries:
        elapsed_s += min(entry.finished_at - last, entry.result.duration_s + PAUSE_S)
        last = entry.finished_at
        for each in filter(record.evidence.goal.has_hope, scored([entry.result])):
            best = max(best, (record.gain(each) or 0, str(each.recipe)))
        minutes.append(elapsed_s / 60)
        gains.append(best[0])
        labels.append(best[1])
    line = {
        "x": minutes,
        "y": gains,
        "text": labels,
        "mode": "lines+markers",
        "line": {"shape": "hv", "color": BLUE},
        "hovertemplate": "%{text}<br>%{y:.2f}x<extra></extra>",
    }
    x_axis = {"title": {"text": "minutes of trials"}, "rangemode": "tozero"}
    y_axis = {"title": {"text": "gain over the original"}, "rangemode": "tozero", "ticksuffix": "x"}
    return _chart([line], x_axis, y_axis)


def _chart(data: list[dict[str, Any]], x_axis: dict[str, Any], y_axis: dict[str, Any]) -> Chart:
    layout = {
        "xaxis": x_axis,
        "yaxis": y_axis,
        "height": 340,
        "margin": {"l": 65, "r": 10, "t": 30, "b": 45},
        "font": {"family": "system-ui, sans-serif", "size": 12, "color": INK},
        "legend": {"orientation": "h", "y": 1.02, "yanchor": "bottom"},
        "hovermode": "closest",
    }
    return {"data": data, "layout": layout}
