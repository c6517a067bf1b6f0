"""The state folder: ./.autotune."""

import json
from dataclasses import dataclass
from pathlib import Path

from autotune.errors import InputError
from autotune.storage import write_json

FORMAT = 1


@dataclass(frozen=True)
class State:
    folder: Path

    @classmethod
    def here(cls) -> "State":
        return cls(Path(".autotune").absolute())

    @property
    def cache(self) -> Path:
        return self.folder / "cache"

    @property
    def recovered(self) -> Path:
        """Trained weights cost too much to be cache."""
        return self.folder / "recovered"

    @property
    def logs(self) -> Path:
        return self.folder / "logs"

    @property
    def log(self) -> Path:
        return self.logs / "search.log"

    def log_of(self, trial: object) -> Path:
        return self.logs / f"{str(trial).replace(' ', '_')}.log"

    @property
    def searches(self) -> Path:
        return self.folder / "searches"

    @property
    def given(self) -> Path:
        """Models and rows that came through the Python API."""
        return self.folder / "given"

    @property
    def jobs_database(self) -> Path:
        return self.folder / "jobs.db"

    @property
    def verdicts(self) -> Path:
        return self.folder / "verdicts"

    @property
    def studies_database(self) -> Path:
        return self.folder / "studies.db"

    @property
    def mlflow_database(self) -> Path:
        return self.folder / "mlflow.db"

    @property
    def mlflow_artifacts(self) -> Path:
        return self.folder / "artifacts"

    def create(self) -> None:
        stamp = self.folder / "format.json"
        if stamp.exists() and (found := json.loads(stamp.read_text())["format"]) > FORMAT:
            raise InputError(f"{self.folder} has format {found}, from a newer autotune. Upgrade.")
        for folder in (self.cache, self.logs):
            folder.mkdir(parents=True, exist_ok=True)
        if not (ignored := self.folder / ".gitignore").exists():
            ignored.write_text("*\n")  # the cache holds users' rows
        write_json(stamp, {"format": FORMAT})
