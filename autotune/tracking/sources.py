"""The registered models that searches start from."""

import re

from mlflow import MlflowClient

from autotune.errors import InputError, as_input_error
from autotune.tracking.registry import FORMAT_TAG, quoted

_FOLLOWED = re.compile(r"models:/(?P<name>[^/]+?)(?:@(?P<alias>[\w-]+)|/latest)", re.IGNORECASE)
MOST_VERSIONS = 1000  # the latest


def can_move(uri: str) -> bool:
    return bool(_FOLLOWED.fullmatch(uri))


def pin(client: MlflowClient, uri: str) -> str:
    """The version that an alias or `latest` means now. autotune's own versions are no sources."""
    if not (followed := _FOLLOWED.fullmatch(uri)):
        return uri
    name, alias = followed["name"], followed["alias"]
    with as_input_error(f"Could not look up {uri}"):
        if alias and alias.lower() != "latest":
            versions = [client.get_model_version_by_alias(name, alias)]
        else:
            versions = client.search_model_versions(
                f"name = {quoted(name)}", MOST_VERSIONS, ["version_number DESC"]
            )
    for version in versions:
        if FORMAT_TAG not in version.tags:
            return f"models:/{name}/{version.version}"
    raise InputError(f"{uri} names no version, other than those that autotune made.")
