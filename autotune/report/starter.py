"""The first autotune.yaml."""

import json
from pathlib import Path
from typing import Any

import yaml

from autotune.config import Config
from autotune.tuning.survey import Survey

_SUGGESTED = {"unlabelled": "more.csv", "limits": {"p99_ms": 50}, "promote": "candidate"}
MOST_LISTED_INPUTS = 8


def starter(config: Config, given: dict[str, Any], survey: Survey, schema: Path) -> str:
    """`given` holds the references as the user typed them."""
    settings = {"name": config.name} | given
    if 0 < len(survey.inputs) <= MOST_LISTED_INPUTS:
        settings.setdefault("inputs", survey.inputs)
    settings["metric"] = survey.facts.scoring.metric
    settings |= {key: getattr(config, key) for key in ("objective", "accuracy_floor")}
    lines = [f"# yaml-language-server: $schema={schema}"]
    lines += [_line(key, value) for key, value in settings.items()]
    lines += [_line(key, value, "# ") for key, value in _SUGGESTED.items() if key not in settings]
    return "\n".join(lines) + "\n"


def _line(key: str, value: Any, prefix: str = "") -> str:
    plain = yaml.safe_dump([value], default_flow_style=True, allow_unicode=True, width=10_000)
    spelled = plain.strip()[1:-1] if plain.count("\n") == 1 else json.dumps(value)
    return f"{f'{prefix}{key}: {spelled}':<30} # {Config.model_fields[key].description}"
