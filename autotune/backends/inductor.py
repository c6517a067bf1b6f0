"""AOTInductor: kernels fused and compiled ahead of time, with torchao's number formats."""

import json
from dataclasses import replace
from typing import Any

import numpy as np

from autotune.backends.base import Build, Step
from autotune.backends.pytorch import on_gpu
from autotune.host.hardware import Hardware, has_compiler, is_installed
from autotune.recipe import INT4_BLOCK, Option, Quantization, Recipe
from autotune.runtime.manifest import Settings
from autotune.workload.bundle import Facts

_MATRIX_TILE = 16  # which a quantized layer's sides must be multiples of
_MISCOMPILED = 0.3  # an error, relative to the outputs, that no rounding explains


class Inductor:
    name = "inductor"
    quantizations: tuple[Quantization, ...] = ("none", "dynamic", "static", "int4", "fp8")
    options: tuple[Option, ...] = ()

    def adapt(self, recipe: Recipe, hardware: Hardware, facts: Facts) -> Recipe | str:
        quantization, recipe = recipe.quantization, replace(recipe, fusion=None)
        if not has_compiler():
            return "needs a C++ compiler"
        if recipe.spared:
            return "inductor spares no layers"
        if quantization != "none" and not is_installed("torchao"):
            return "needs the torchao extra"
        if facts.form != "module" and (
            quantization not in ("none", "static") or recipe.precision != "fp32"
        ):
            return f"needs modules, which a .{facts.form} graph lacks"
        if quantization == "static" and not (hardware.vnni and not hardware.gpu):
            return "needs an x86 CPU with VNNI"
        around = "bf16" if hardware.gpu else "fp32"
        if quantization != "none" and recipe.precision != around:
            return f"torchao's formats are used around {around}"
        if quantization == "fp8" and not hardware.computes_in("fp8"):
            return "needs a newer GPU"
        if hardware.gpu:
            return on_gpu(recipe, hardware, facts)
        if not hardware.computes_in(recipe.precision):
            return f"needs a CPU with {recipe.precision}"
        return replace(recipe, streams=None)

    def steps(self, recipe: Recipe) -> list[Step]:
        return [Step(compile_package, (recipe.quantization, recipe.weight_precision))]

    def package(self) -> str:
        return "torch"


def compile_package(build: Build, quantization: str, precision: str) -> None:
    import torch

    from autotune.backends import modules
    from autotune.runtime.inductor_engine import PACKAGE_FILE, PLATFORM_FILE, needs

    device = build.hardware.target
    module = modules.cast(build, modules.load_module(build.source), precision).to(device)
    if quantization == "static":
        module = _calibrated(build, module)
    elif quantization != "none":
        _quantize(module, quantization, device)
    settings = {"freezing": True, "cpp.dynamic_threads": True}
    if device == "cuda":  # or the weights would be missing from the memory that is measured
        settings["aot_inductor.weight_use_caching_allocator"] = True
    with torch.no_grad():
        torch._inductor.aoti_compile_and_package(
            modules.export(build, module, device),
            package_path=str(build.target / PACKAGE_FILE),
            inductor_configs=settings,
        )
    (build.target / PLATFORM_FILE).write_text(json.dumps(needs(device)))
    _require_faithful(build, module)


def _require_faithful(build: Build, module: Any) -> None:
    """Inductor has compiled int8 convolutions wrongly, without a word."""
    import torch

    from autotune.backends import modules
    from autotune.runtime.inductor_engine import Engine
    from autotune.runtime.torch_engine import to_array

    device = build.hardware.target
    engine = Engine(build.target, Settings(device=device), build.bundle.interface)
    with torch.no_grad():
        expected = map(to_array, module(*modules.example(build, device)))
    for found, wanted in zip(engine(build.bundle.example_feed()), expected, strict=True):
        if not np.linalg.norm(found - 1.0 * wanted) <= _MISCOMPILED * np.linalg.norm(1.0 * wanted):
            raise ValueError("the compiled code does not compute what the graph does")


def _calibrated(build: Build, module: Any) -> Any:
    """PT2E: int8 weights and activations, on the exported graph."""
    import torch
    from torchao.quantization.pt2e import quantize_pt2e
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    from autotune.backends import modules
    from autotune.runtime.torch_engine import to_tensors

    quantizer = x86.X86InductorQuantizer()
    for operator in (torch.nn.functional.linear, torch.nn.functional.conv2d):
        quantizer.set_function_type_qconfig(
            operator, x86.get_default_x86_inductor_quantization_config()
        )
    graph = modules.export(build, module).module(check_guards=False)
    observed = quantize_pt2e.prepare_pt2e(graph, quantizer)
    with torch.no_grad():
        for feed in build.bundle.calibration_feeds(batch_size=8):
            observed(*to_tensors(feed))
    return modules.Positional(quantize_pt2e.convert_pt2e(observed))


def _quantize(module: Any, quantization: str, device: str) -> None:
    """With a scale a row, so that no result depends on its batch mates."""
    import torch
    from torchao import quantization as ao

    from autotune.backends import modules

    def fits(layer: Any, _: str = "") -> bool:
        tile = INT4_BLOCK if quantization == "int4" else _MATRIX_TILE
        return type(layer) is torch.nn.Linear and not any(e % tile for e in layer.weight.shape)

    if not any(map(fits, module.modules())):
        raise ValueError(f"the model has no linear layer of a shape that {quantization} takes")
    ao.quantize_(module, _number_format(quantization, device), fits)
    if quantization == "dynamic" and device == "cuda":
        for name, layer in list(module.named_modules(remove_duplicate=False)):
            if fits(layer):
                module.set_submodule(name, modules.SpareRows(layer))


def _number_format(quantization: str, device: str) -> Any:
    from torchao import quantization as ao
    from torchao.quantization.quantize_.common import KernelPreference

    if quantization == "dynamic":
        return ao.Int8DynamicActivationInt8WeightConfig(set_inductor_config=False)
    if quantization == "fp8":
        return ao.Float8DynamicActivationFloat8WeightConfig(
            granularity=ao.PerRow(),
            activation_value_lb=1e-12,  # a row of zeros would get a scale of zero
            kernel_preference=KernelPreference.TORCH,  # serving has only torch's own kernels
            set_inductor_config=False,
        )
    if device == "cuda":
        return ao.Int4WeightOnlyConfig(
            INT4_BLOCK, set_inductor_config=False, int4_packing_format="tile_packed_to_4d"
        )
    from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig

    return PrototypeInt4WeightOnlyConfig(INT4_BLOCK, set_inductor_config=False)
