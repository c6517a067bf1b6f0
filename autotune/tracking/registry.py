"""A registered model and its aliases."""

import contextlib
import json
import shutil
import tempfile
import uuid
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import mlflow.artifacts
from mlflow import MlflowClient
from mlflow.entities.model_registry import ModelVersion, RegisteredModel
from mlflow.exceptions import MlflowException

from autotune.errors import InputError
from autotune.recipe import Recipe
from autotune.tracking import checksums
from autotune.tracking.lease import leased

FORMAT = 1
_PREFIX = "autotune."
FORMAT_TAG, CHECKSUM_TAG = f"{_PREFIX}format", f"{_PREFIX}sha256"
ORIGIN_TAG = "source_version"
ROLLED_BACK_TAG = f"{_PREFIX}rolled_back_from"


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
    tags: dict[str, str] = field(compare=False)

    @property
    def origin(self) -> str:
        """The source's version in the registry, or else its hash."""
        return self.tags.get(ORIGIN_TAG, self.provenance.source)


def quoted(text: str) -> str:
    """For MLflow's filters, which have no escapes."""
    return f'"{text}"' if "'" in text else f"'{text}'"


class Registry:
    def __init__(self, client: MlflowClient, name: str, kind: str | None = None) -> None:
        """With a `kind` of hardware, `champion` means `champion-<kind>`, and so on."""
        self.client = client
        self.name = name
        self.suffix = f"-{kind}" if kind else ""

    def champion(self, target: str) -> Version | None:
        """Refuses a registered model that a search for this target may not write to."""
        if (model := self._own_model()) is None:
            return None
        champion = self.aliased("champion")
        if champion is None and f"champion{self.suffix}" in model.aliases:
            raise InputError(f"{self.name}@champion was not made by autotune. Set another `name`.")
        if champion and champion.provenance.target != target:
            raise InputError(
                f"{self.name}@champion was built for {champion.provenance.target}, and this search "
                f"is for {target}. Set another `name`, or `target: {champion.provenance.target}`."
            )
        return champion

    def aliases(self) -> dict[str, int]:
        model = self._model()
        return {alias: int(number) for alias, number in model.aliases.items()} if model else {}

    def aliased(self, alias: str) -> Version | None:
        number = self.aliases().get(alias + self.suffix)
        return _version(self.client.get_model_version(self.name, str(number))) if number else None

    def required(self, alias: str) -> Version:
        if self._model() is None:
            raise InputError(f"There is no registered model {self.name}.")
        if (version := self.aliased(alias)) is None:
            if alias + self.suffix in (aliases := self.aliases()):
                raise InputError(f"{self.name}@{alias}{self.suffix} was not made by autotune.")
            known = ", ".join(aliases) or "none"
            raise InputError(
                f"{self.name} has no alias {alias}{self.suffix}. Its aliases: {known}."
            )
        return version

    def find(self, provenance: Provenance) -> Version | None:
        """Such as one that was registered just before a kill."""
        wanted = f"name = {quoted(self.name)} AND tags.`{_PREFIX}variant` = '{provenance.variant}'"
        versions = filter(None, map(_version, self.client.search_model_versions(wanted)))
        return next((each for each in versions if each.provenance == provenance), None)

    def register(
        self, package: Path, run_id: str, provenance: Provenance, evidence: dict[str, Any]
    ) -> Version:
        if self._model() is None:
            with contextlib.suppress(MlflowException):  # another search was first
                self.client.create_registered_model(self.name, tags={FORMAT_TAG: str(FORMAT)})
        self._own_model()
        fields = asdict(provenance) | {
            "format": FORMAT,
            "recipe": json.dumps(asdict(provenance.recipe)),
            "sha256": checksums.write(package),
        }
        tags = {_PREFIX + name: value for name, value in fields.items()} | evidence
        folder = f"model-{uuid.uuid4().hex[:8]}"
        self.client.log_artifacts(run_id, str(package), folder)
        created = self.client.create_model_version(
            self.name,
            source=f"{self.client.get_run(run_id).info.artifact_uri}/{folder}",
            run_id=run_id,
            tags=(texts := {name: str(value) for name, value in tags.items()}),
        )
        return Version(int(created.version), provenance, evidence["speedup"], texts)

    def describe(self, version: Version, text: str) -> None:
        """Unless it has a description, which a person may have edited."""
        if not self.client.get_model_version(self.name, str(version.number)).description:
            self.client.update_model_version(self.name, str(version.number), text)

    def leased(self) -> contextlib.AbstractContextManager[None]:
        """Hold it to move an alias."""
        return leased(self.client, self.name)

    def set_alias(self, alias: str, number: int) -> None:
        self.client.set_registered_model_alias(self.name, alias + self.suffix, str(number))

    def delete_alias(self, alias: str) -> None:
        self.client.delete_registered_model_alias(self.name, alias + self.suffix)

    def crown(self, version: Version, mixed: bool = False) -> None:
        """The champion that is replaced becomes `previous`, before the alias that serves moves.

        `champion` is also that of its own kind, once a cluster has been `mixed`.
        """
        aliases = self.aliases()
        champion, kind = aliases.get(f"champion{self.suffix}"), version.tags.get("kind")
        if not self.suffix and kind and (mixed or f"champion-{kind}" in aliases):
            Registry(self.client, self.name, kind).crown(version)
        if champion != version.number:
            if champion:
                self.set_alias("previous", champion)
            self.set_alias("champion", version.number)
        if aliases.get(f"candidate{self.suffix}") == version.number:
            self.delete_alias("candidate")

    def rolled_back_from(self) -> str | None:
        """The origin of the champion that a person took back."""
        model = self._model()
        return model.tags.get(ROLLED_BACK_TAG + self.suffix) if model else None

    def note_rollback(self, origin: str | None) -> None:
        if origin:
            self.client.set_registered_model_tag(self.name, ROLLED_BACK_TAG + self.suffix, origin)
        elif self.rolled_back_from():
            self.client.delete_registered_model_tag(self.name, ROLLED_BACK_TAG + self.suffix)

    def download(self, version: Version, folder: Path) -> None:
        """Into an empty folder. Versions of release 0.1.0 have no checksums."""
        uri = self.client.get_model_version_download_uri(self.name, str(version.number))
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            downloaded = mlflow.artifacts.download_artifacts(uri, dst_path=scratch)
            for entry in Path(downloaded).iterdir():
                shutil.move(entry, folder)
        if CHECKSUM_TAG in version.tags:
            checksums.verify(folder, version.tags[CHECKSUM_TAG])

    def _own_model(self) -> RegisteredModel | None:
        model = self._model()
        if model and int(model.tags.get(FORMAT_TAG, FORMAT + 1)) > FORMAT:
            maker = (
                "a newer autotune" if FORMAT_TAG in model.tags else "something other than autotune"
            )
            raise InputError(
                f"The registered model {self.name} was made by {maker}. Set another `name`."
            )
        return model

    def _model(self) -> RegisteredModel | None:
        try:
            return self.client.get_registered_model(self.name)
        except MlflowException as error:
            if error.error_code == "RESOURCE_DOES_NOT_EXIST":
                return None
            raise


def _version(version: ModelVersion) -> Version | None:
    if version.tags.get(FORMAT_TAG) != str(FORMAT):
        return None
    fields = {name: version.tags[_PREFIX + name] for name in Provenance.__annotations__}
    provenance = Provenance(Recipe.from_json(json.loads(fields.pop("recipe"))), **fields)
    return Version(int(version.version), provenance, float(version.tags["speedup"]), version.tags)
