"""What hardware the user's cluster has, busy or not."""

import ray

from autotune.cluster import connection
from autotune.cluster.nodes import pinned
from autotune.host.hardware import detect_hardware, installed_gpus

ANSWER_S = 60


def installed_kinds() -> list[str]:
    with connection.connect():
        ask = ray.remote(_kind)
        offers = connection.working_nodes().items()
        asked = [
            ask.options(num_cpus=0, **pinned(node)).remote(offer["CPU"]) for node, offer in offers
        ]
        return sorted(set(ray.get(asked, timeout=ANSWER_S)))


def _kind(cores: float) -> str:
    hardware = detect_hardware(max_cores=int(cores), may_use_gpu=False)
    return ", ".join([hardware.kind, *installed_gpus()])
