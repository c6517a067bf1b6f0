"""PyTorch: eager, compiled as it loads, or fused as a frozen TorchScript graph."""

from dataclasses import replace
from typing import Any

from autotune.backends import sparing
from autotune.backends.base import Build, Step
from autotune.host.hardware import Hardware, has_compiler
from autotune.recipe import Option, Quantization, Recipe
from autotune.workload.bundle import Facts

MOST_GPU_STREAMS = 4  # enough to hide the copies behind the arithmetic
_SPARSE_CAPABILITY = (8, 0)


class PyTorch:
    name = "torch"
    quantizations: tuple[Quantization, ...] = ("none", "dynamic")
    options: tuple[Option, ...] = ("autocast", "channels-last", "folded", "compiled", "two-of-four")

    def adapt(self, recipe: Recipe, hardware: Hardware, facts: Facts) -> Recipe | str:
        options, gpu = set(recipe.options), hardware.gpu
        quantized, halved = recipe.quantization != "none", recipe.weight_precision != "fp32"
        if facts.form != "module" and (quantized or halved or options - {"compiled"}):
            return f"needs modules, which a .{facts.form} graph lacks"
        if quantized and (gpu or recipe.precision != "fp32"):
            return "PyTorch's int8 is for fp32 on the CPU"
        if "two-of-four" in options and not (gpu and gpu.capability >= _SPARSE_CAPABILITY):
            return "needs a GPU" + (" with sparse tensor cores" if gpu else "")
        if not halved and (
            options & {"autocast", "two-of-four"} or (recipe.spared and not quantized)
        ):
            return "needs bf16 or fp16"
        if "autocast" in options and (recipe.spared or "two-of-four" in options):
            return "autocast chooses each layer's precision itself"
        if "channels-last" in options and "convolution" not in facts.layers:
            return "needs convolutions"
        if "channels-last" in options and gpu and halved:
            return "is always used with half precision on a GPU"
        if "folded" in options and "batch norm" not in facts.layers:
            return "needs BatchNorm"
        if recipe.fusion and options:
            return "is for eager PyTorch"
        if "compiled" in options and not has_compiler():
            return "needs a C++ compiler"
        return on_gpu(recipe, hardware, facts) if gpu else replace(recipe, streams=None)

    def steps(self, recipe: Recipe) -> list[Step]:
        built = tuple(each for each in recipe.options if each != "compiled")
        settings = (recipe.quantization, recipe.weight_precision, recipe.spared, built)
        if not recipe.fusion and settings == ("none", "fp32", 0, ()):
            return [Step(narrow, settings)] if recipe.is_cut else []  # which sheds the cuts' record
        return [*sparing.steps(recipe), Step(freeze if recipe.fusion else narrow, settings)]

    def package(self) -> str:
        return "torch"


def on_gpu(recipe: Recipe, hardware: Hardware, facts: Facts) -> Recipe | str:
    """What holds for every backend that PyTorch launches."""
    if not hardware.computes_in(recipe.precision):
        return "needs a newer GPU"
    if (recipe.streams or 1) > MOST_GPU_STREAMS:
        return f"{MOST_GPU_STREAMS} streams are enough"
    if recipe.launch == "autotuned" and facts.mostly_linear:
        return "needs convolutions"
    return replace(recipe, streams=None) if recipe.launch == "plain" else recipe


def narrow(build: Build, *settings: Any) -> None:
    from autotune.backends import modules

    modules.save_eager(_narrowed(build, modules.load_module(build.source), *settings).cpu(), build)


def freeze(build: Build, *settings: Any) -> None:
    """Freezing folds BatchNorm into convolutions; the engine fuses the rest when it loads."""
    import torch

    from autotune.backends import modules
    from autotune.runtime.torch_engine import SCRIPT_FILE

    module, device = modules.load_module(build.source), build.hardware.target
    modules.require_traceable(build, module)
    module = _narrowed(build, module, *settings).to(device)
    traced = modules.trace(module, modules.example(build, device))
    torch.jit.save(torch.jit.freeze(traced), build.target / SCRIPT_FILE)


def _narrowed(
    build: Build,
    module: Any,
    quantization: str,
    precision: str,
    spared: float,
    options: tuple[str, ...],
) -> Any:
    import torch
    from torch.ao import quantization as ao

    from autotune.backends import modules
    from autotune.compress import folding, layers, sparsity
    from autotune.compress import precision as narrowing
    from autotune.runtime.torch_engine import DTYPES

    kept, narrowed = sparing.split(build.source, spared) if spared else ([], [])
    if "folded" in options:
        module = folding.fold(module, modules.require_traceable(build, module))
    if "two-of-four" in options:
        module = sparsity.two_of_four(module)
    if quantization == "dynamic":
        scheme = {torch.nn.Linear: ao.per_channel_dynamic_qconfig} | dict.fromkeys(kept)
        module = ao.quantize_dynamic(module, scheme, inplace=True)
    elif spared:
        module = narrowing.cast(module, DTYPES[precision], narrowed)
    elif "autocast" in options:
        modules.require_range(build, module, precision)
        module = layers.Autocast(module, DTYPES[precision]).eval()
    else:
        module = modules.cast(build, module, precision)
    if "channels-last" in options or (build.hardware.gpu and precision != "fp32"):
        device = build.hardware.target
        fits = _try_channels_last(module.to(device), modules.example(build, device))
        if not fits and "channels-last" in options:
            raise ValueError("the model's code needs contiguous feature maps")
    return module


def _try_channels_last(module: Any, example: Any) -> bool:
    """Fast convolutions want it, but code that calls `view` on a feature map does not."""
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
        return False
    return True
