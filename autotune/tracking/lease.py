"""One process at a time moves a registered model's aliases. MLflow has no compare-and-swap."""

import contextlib
import random
import threading
import time
from collections.abc import Iterator

from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from autotune.host.owner import is_known_dead, own_name

PREFIX = "autotune.lease."
LEASE_S = 120  # far above a few requests and the clocks' differences
BACK_OFF_S = 0.5
_in_this_process = threading.Lock()


@contextlib.contextmanager
def leased(client: MlflowClient, name: str) -> Iterator[None]:
    """Each contender writes a tag and then reads the others', so two cannot both see none."""
    own = PREFIX + own_name()
    with _in_this_process:
        try:
            while True:
                client.set_registered_model_tag(name, own, str(time.time()))
                if not _rivals(client, name, own):
                    break
                _remove(client, name, own)
                time.sleep(random.uniform(0, BACK_OFF_S))
            yield
        finally:
            _remove(client, name, own)


def _rivals(client: MlflowClient, name: str, own: str) -> bool:
    found = False
    for tag, taken_at in client.get_registered_model(name).tags.items():
        if tag.startswith(PREFIX) and tag != own:
            if is_known_dead(tag.removeprefix(PREFIX)) or time.time() > float(taken_at) + LEASE_S:
                _remove(client, name, tag)
            else:
                found = True
    return found


def _remove(client: MlflowClient, name: str, tag: str) -> None:
    with contextlib.suppress(MlflowException):  # another may have; or it will lapse
        client.delete_registered_model_tag(name, tag)
