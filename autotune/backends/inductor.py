"""AOTInductor on a GPU: kernels fused and compiled ahead of time, with torchao's number formats."""

import json
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from autotune.backends.base import Build, Step
from autotune.backends.pytorch import on_gpu
from autotune.host.hardware import Hardware
from autotune.recipe import INT4_BLOCK, Recipe
from autotune.workload.bundle import Facts

_MATRIX_TILE = 16  # which a quantized layer's sides must be multiples of


class Inductor:
    name = "inductor"

    def adapt(self, recipe: Recipe, hardware: Hardware, facts: Facts) -> Recipe | None:
        if not hardware.gpu or recipe.quantization in ("smoothed", "static"):
            return None
        if recipe.quantization != "none" and not (
            recipe.precision == "bf16" and facts.linear_share and find_spec("torchao")
        ):
            return None
        if recipe.quantization == "fp8" and not hardware.computes_in("fp8"):
            return None
        return on_gpu(replace(recipe, fusion=None), hardware, facts)

    def steps(self, recipe: Recipe) -> list[Step]:
        return [Step(compile_package, (recipe.quantization, recipe.weight_precision))]

    def packages(self, artifact: Path) -> list[str]:
        return ["torch"]


def compile_package(build: Build, quantization: str, precision: str) -> None:
    import torch

    from autotune.backends import modules
    from autotune.runtime.inductor_engine import PACKAGE_FILE, PLATFORM_FILE, platform

    module = modules.cast(modules.load_module(build.source), precision).cuda()
    if quantization != "none":
        _quantize(module, quantization)
    with torch.no_grad():
        torch._inductor.aoti_compile_and_package(
            modules.export(build, module, "cuda", precision),
            package_path=str(build.target / PACKAGE_FILE),
            inductor_configs={
                "freezing": True,
                # Or the weights would be missing from the memory that is measured.
                "aot_inductor.weight_use_caching_allocator": True,
            },
        )
    (build.target / PLATFORM_FILE).write_text(json.dumps(platform()))


def _quantize(module: Any, quantization: str) -> None:
    """With a scale a row, so that no result depends on its batch mates."""
    import torch
    from torchao import quantization as ao
    from torchao.quantization.quantize_.common import KernelPreference

    def fits(layer: Any, _: str = "") -> bool:
        tile = INT4_BLOCK if quantization == "int4" else _MATRIX_TILE
        return type(layer) is torch.nn.Linear and not any(e % tile for e in layer.weight.shape)

    if not any(map(fits, module.modules())):
        raise ValueError(f"the model has no linear layer of a shape that {quantization} takes")
    configs = {
        "fp8": ao.Float8DynamicActivationFloat8WeightConfig(
            granularity=ao.PerRow(),
            activation_value_lb=1e-12,  # a row of zeros would get a scale of zero
            kernel_preference=KernelPreference.TORCH,  # serving has only torch's own kernels
            set_inductor_config=False,
        ),
        "dynamic": ao.Int8DynamicActivationInt8WeightConfig(set_inductor_config=False),
        "int4": ao.Int4WeightOnlyConfig(
            INT4_BLOCK, set_inductor_config=False, int4_packing_format="tile_packed_to_4d"
        ),
    }
    ao.quantize_(module, configs[quantization], fits)
