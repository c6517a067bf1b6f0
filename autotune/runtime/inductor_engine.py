"""Runs an AOTInductor package, which needs no compiler."""

import json
from pathlib import Path
from typing import Any

import torch

from . import torch_engine
from .manifest import Settings

PACKAGE_FILE = "model.pt2"
PLATFORM_FILE = "platform.json"


def platform() -> dict[str, str]:
    """What the compiled code depends on."""
    return {
        "torch": str(torch.__version__),
        "GPU generation": ".".join(map(str, torch.cuda.get_device_capability())),
        "CPU instructions": torch.backends.cpu.get_cpu_capability(),
    }


class Engine(torch_engine.Engine):
    def load(self, folder: Path, settings: Settings) -> Any:
        here = platform()
        for name, needed in json.loads((folder / PLATFORM_FILE).read_text()).items():
            if here[name] != needed:
                raise RuntimeError(
                    f"This model was compiled for {name} {needed}, not {here[name]}. "
                    "Run the search on the kind of machine that will serve it."
                )
        # aoti_load_package would import the compiler and run it, only to compare platforms.
        single_threaded, runners, current_device = True, 1, -1  # as CUDA graphs need
        loader = torch._C._aoti.AOTIModelPackageLoader(
            str(folder / PACKAGE_FILE), "model", single_threaded, runners, current_device
        )
        return lambda *inputs: loader.boxed_run(list(inputs))
