"""A registered model and its aliases."""

import json
import shutil
import tempfile
import uuid
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import mlflow.artifacts
from mlflow import MlflowClient
from mlflow.entities.model_registry import RegisteredModel
from mlflow.exceptions import MlflowException

from autotune.errors import InputError
from autotune.recipe import Recipe
from autotune.storage import new_folder

FORMAT = 1
FORMAT_TAG = "autotune.format"
_PREFIX = "autotune."


@dataclass(frozen=True)
class Provenance:
    """What a version was made from and for."""

    recipe: Recipe
    source: str  # hash of the weights, code and data
    variant: str  # hash of the artifact and the settings that decide its outputs
    terms: str  # hash of the metric, floor and limits that it met
    objective: str
    target: str


@dataclass(frozen=True)
class Version:
    number: int
    provenance: Provenance
    speedup: float


class Registry:
    def __init__(self, client: MlflowClient, name: str) -> None:
        self.client = client
        self.name = name

    def champion(self, target: str) -> Version | None:
        """Refuses a registered model that a search for this target may not write to."""
        if (model := self._model()) is None:
            return None
        if int(model.tags.get(FORMAT_TAG, FORMAT + 1)) > FORMAT:
            maker = (
                "a newer autotune" if FORMAT_TAG in model.tags else "something other than autotune"
            )
            raise InputError(
                f"The registered model {self.name} was made by {maker}. Set another `name`."
            )
        champion = self.aliased("champion")
        if champion is None and "champion" in model.aliases:
            raise InputError(f"{self.name}@champion was not made by autotune. Set another `name`.")
        if champion and champion.provenance.target != target:
            raise InputError(
                f"{self.name}@champion was built for {champion.provenance.target}, and this search "
                f"is for {target}. Set another `name`, or `target: {champion.provenance.target}`."
            )
        return champion

    def aliased(self, alias: str) -> Version | None:
        model = self._model()
        if model is None or alias not in model.aliases:
            return None
        version = self.client.get_model_version(self.name, model.aliases[alias])
        if FORMAT_TAG not in version.tags:
            return None
        fields = {name: version.tags[_PREFIX + name] for name in Provenance.__annotations__}
        recipe = Recipe.from_json(json.loads(fields.pop("recipe")))
        return Version(
            int(version.version), Provenance(recipe, **fields), float(version.tags["speedup"])
        )

    def register(
        self,
        package: Path,
        run_id: str,
        provenance: Provenance,
        evidence: dict[str, Any],
        text: str,
    ) -> int:
        if self._model() is None:
            self.client.create_registered_model(self.name, tags={FORMAT_TAG: str(FORMAT)})
        folder = f"model-{uuid.uuid4().hex[:8]}"
        self.client.log_artifacts(run_id, str(package), folder)
        fields = asdict(provenance) | {
            "format": FORMAT,
            "recipe": json.dumps(asdict(provenance.recipe)),
        }
        tags = {_PREFIX + name: value for name, value in fields.items()} | evidence
        version = self.client.create_model_version(
            self.name,
            source=f"{self.client.get_run(run_id).info.artifact_uri}/{folder}",
            run_id=run_id,
            tags={name: str(value) for name, value in tags.items()},
            description=text,
        )
        return int(version.version)

    def set_alias(self, alias: str, number: int) -> None:
        """A champion that is replaced becomes `previous`, before the alias that serves moves."""
        model = self._model()
        if alias == "champion" and model and alias in model.aliases:
            self.client.set_registered_model_alias(self.name, "previous", model.aliases[alias])
        self.client.set_registered_model_alias(self.name, alias, str(number))

    def delete_alias(self, alias: str) -> None:
        self.client.delete_registered_model_alias(self.name, alias)

    def download(self, number: int, folder: Path) -> None:
        uri = self.client.get_model_version_download_uri(self.name, str(number))
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            downloaded = mlflow.artifacts.download_artifacts(uri, dst_path=scratch)
            for entry in Path(downloaded).iterdir():
                shutil.move(entry, folder)

    def pull(self, alias: str, destination: Path) -> int:
        """Replaces an earlier pull, and nothing else."""
        if (model := self._model()) is None:
            raise InputError(f"There is no registered model {self.name}.")
        if alias not in model.aliases:
            known = ", ".join(model.aliases) or "none"
            raise InputError(f"{self.name} has no alias {alias}. Its aliases: {known}.")
        number = int(model.aliases[alias])
        if destination.is_file() or (destination.is_dir() and not _holds_only_a_pull(destination)):
            raise InputError(f"{destination} holds other files. Give a new or empty folder.")
        with new_folder(destination) as folder:
            self.download(number, folder)
        return number

    def _model(self) -> RegisteredModel | None:
        try:
            return self.client.get_registered_model(self.name)
        except MlflowException as error:
            if error.error_code == "RESOURCE_DOES_NOT_EXIST":
                return None
            raise


def _holds_only_a_pull(folder: Path) -> bool:
    names = {entry.name for entry in folder.iterdir()}
    ours = {"MLmodel", "code", "data", "conda.yaml", "python_env.yaml", "requirements.txt"}
    return not names or (names <= ours and any(folder.glob("code/autotune_runtime_*")))
