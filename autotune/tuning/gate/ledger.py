"""Verdicts by holdout and variant, so that a failure is never given a second chance."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from autotune.storage import digest, write_json
from autotune.tuning.gate.accuracy import Verdict

FORMAT = 1


class Ledger:
    def __init__(self, folder: Path, holdout_key: str) -> None:
        self._folder = folder / holdout_key

    def verdict(self, key: str) -> Verdict | None:
        path = self._folder / f"verdict-{key}.json"
        return Verdict(**json.loads(path.read_text())["verdict"]) if path.exists() else None

    def store(self, key: str, verdict: Verdict) -> None:
        content = {"format": FORMAT, "verdict": asdict(verdict)}
        write_json(self._folder / f"verdict-{key}.json", content)

    def note_walk(self, keys: Sequence[str]) -> None:
        """The same finalists in the same order are the same walk."""
        write_json(self._folder / f"walk-{digest(keys)}.json", {"format": FORMAT, "keys": keys})

    @property
    def walks(self) -> int:
        return len(list(self._folder.glob("walk-*.json")))
