"""Runs an AOTInductor package, which needs no compiler."""

import json
import platform
from pathlib import Path
from typing import Any

import torch

from . import torch_engine
from .cpu import cpu_info
from .manifest import Settings

PACKAGE_FILE = "model.pt2"
PLATFORM_FILE = "platform.json"
_INSTRUCTIONS = ("avx", "amx", "sse", "fma", "bmi", "f16c", "gfni", "asimd", "sve", "bf16", "i8mm")


def needs(device: str) -> dict[str, list[str]]:
    """What code that is compiled here depends on."""
    flags = cpu_info("flags", "Features").split()
    found = {
        "torch": [str(torch.__version__)],
        "CPU instructions": [
            platform.machine(),
            *(e for e in flags if e.startswith(_INSTRUCTIONS)),
        ],
    }
    if device == "cuda":
        found["GPU generation"] = [".".join(map(str, torch.cuda.get_device_capability()))]
    return found


class Engine(torch_engine.Engine):
    def load(self, folder: Path, settings: Settings) -> Any:
        here = needs(settings.device)
        for name, needed in json.loads((folder / PLATFORM_FILE).read_text()).items():
            if missing := [each for each in needed if each not in here[name]]:
                raise RuntimeError(
                    f"This model was compiled for {name} {', '.join(missing)}, which this machine "
                    "lacks. Run the search on the kind of machine that will serve it."
                )
        # aoti_load_package would import the compiler and run it, only to compare platforms.
        single_threaded, runners, current_device = settings.device == "cuda", 1, -1  # for graphs
        loader = torch._C._aoti.AOTIModelPackageLoader(
            str(folder / PACKAGE_FILE), "model", single_threaded, runners, current_device
        )
        return lambda *inputs: loader.boxed_run(list(inputs))
