"""PyTorch: eager, or fused as a frozen TorchScript graph."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from autotune.backends.base import Build, Step
from autotune.host.hardware import Hardware
from autotune.recipe import Recipe
from autotune.workload.bundle import Facts


class PyTorch:
    name = "torch"

    def adapt(self, recipe: Recipe, hardware: Hardware, facts: Facts) -> Recipe | None:
        if recipe.quantization in ("smoothed", "static", "int4") or (
            hardware.gpu and not hardware.computes_in(recipe.precision)
        ):
            return None
        if recipe.quantization == "dynamic" and (
            hardware.gpu or recipe.precision != "fp32" or not facts.linear_share
        ):
            return None
        return replace(recipe, streams=None)

    def steps(self, recipe: Recipe) -> list[Step]:
        settings = (recipe.quantization, recipe.precision)
        if recipe.fusion:
            return [Step(freeze, settings)]
        return [] if settings == ("none", "fp32") else [Step(narrow, settings)]

    def packages(self, artifact: Path) -> list[str]:
        environment = artifact / "environment.json"
        return (
            json.loads(environment.read_text())["packages"] if environment.exists() else ["torch"]
        )


def narrow(build: Build, quantization: str, precision: str) -> None:
    from autotune.backends import modules

    modules.save_eager(_narrowed(modules.load_module(build.source), quantization, precision), build)


def freeze(build: Build, quantization: str, precision: str) -> None:
    """Freezing folds BatchNorm into convolutions; the engine fuses the rest when it loads."""
    import torch

    from autotune.backends import modules
    from autotune.runtime.torch_engine import SCRIPT_FILE

    module = modules.load_module(build.source)
    modules.require_traceable(build, module)
    device = build.hardware.target
    module = _narrowed(module, quantization, precision).to(device)
    traced = modules.trace(module, modules.example(build, device, precision))
    torch.jit.save(torch.jit.freeze(traced), build.target / SCRIPT_FILE)


def _narrowed(module: Any, quantization: str, precision: str) -> Any:
    import torch
    from torch.ao import quantization as ao

    from autotune.runtime.torch_engine import DTYPES

    if quantization == "dynamic":
        scheme = {torch.nn.Linear: ao.per_channel_dynamic_qconfig}
        return ao.quantize_dynamic(module, scheme, inplace=True)
    return module if precision == "fp32" else module.to(DTYPES[precision])
