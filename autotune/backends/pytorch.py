"""PyTorch: eager, or fused as a frozen TorchScript graph."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from autotune.backends.base import Build, Step
from autotune.host.hardware import Hardware
from autotune.recipe import Recipe
from autotune.workload.bundle import Facts

MOST_GPU_STREAMS = 4  # enough to hide the copies behind the arithmetic


class PyTorch:
    name = "torch"

    def adapt(self, recipe: Recipe, hardware: Hardware, facts: Facts) -> Recipe | None:
        if hardware.gpu:
            return on_gpu(recipe, hardware, facts) if recipe.quantization == "none" else None
        if recipe.quantization not in ("none", "dynamic") or recipe.precision == "tf32":
            return None
        if recipe.quantization == "dynamic" and (
            recipe.precision != "fp32" or not facts.linear_share
        ):
            return None
        return replace(recipe, streams=None)

    def steps(self, recipe: Recipe) -> list[Step]:
        settings = (recipe.quantization, recipe.weight_precision)
        if recipe.fusion:
            return [Step(freeze, settings)]
        return [] if settings == ("none", "fp32") else [Step(narrow, settings)]

    def packages(self, artifact: Path) -> list[str]:
        environment = artifact / "environment.json"
        return (
            json.loads(environment.read_text())["packages"] if environment.exists() else ["torch"]
        )


def on_gpu(recipe: Recipe, hardware: Hardware, facts: Facts) -> Recipe | None:
    """What holds for every backend that PyTorch launches."""
    if not hardware.computes_in(recipe.precision) or (recipe.streams or 1) > MOST_GPU_STREAMS:
        return None
    if recipe.launch == "autotuned" and facts.mostly_linear:
        return None
    return replace(recipe, streams=None) if recipe.launch == "plain" else recipe


def narrow(build: Build, quantization: str, precision: str) -> None:
    from autotune.backends import modules

    module = _narrowed(build, modules.load_module(build.source), quantization, precision)
    modules.save_eager(module.cpu(), build)


def freeze(build: Build, quantization: str, precision: str) -> None:
    """Freezing folds BatchNorm into convolutions; the engine fuses the rest when it loads."""
    import torch

    from autotune.backends import modules
    from autotune.runtime.torch_engine import SCRIPT_FILE

    module = modules.load_module(build.source)
    modules.require_traceable(build, module)
    device = build.hardware.target
    module = _narrowed(build, module, quantization, precision).to(device)
    traced = modules.trace(module, modules.example(build, device, precision))
    torch.jit.save(torch.jit.freeze(traced), build.target / SCRIPT_FILE)


def _narrowed(build: Build, module: Any, quantization: str, precision: str) -> Any:
    import torch
    from torch.ao import quantization as ao

    from autotune.backends import modules

    if quantization == "dynamic":
        scheme = {torch.nn.Linear: ao.per_channel_dynamic_qconfig}
        return ao.quantize_dynamic(module, scheme, inplace=True)
    module = modules.cast(module, precision)
    if build.hardware.gpu and precision != "fp32":
        _try_channels_last(module.cuda(), modules.example(build, "cuda", precision))
    return module


def _try_channels_last(module: Any, example: Any) -> None:
    """Tensor cores want it, but code that calls `view` on a feature map does not."""
    import torch

    layers = [each for each in module.modules() if isinstance(each, torch.nn.Conv2d)]
    for layer in layers:
        layer.to(memory_format=torch.channels_last)
    try:
        with torch.no_grad():
            module(*example)
    except RuntimeError:
        for layer in layers:
            layer.to(memory_format=torch.contiguous_format)
