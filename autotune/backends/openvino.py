"""OpenVINO on the CPU: the CPU's float types, int8 and int4 weights, and NNCF's static int8."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from autotune.backends.base import Build, Step
from autotune.host.hardware import Hardware
from autotune.recipe import Recipe
from autotune.runtime.cpu import int8_can_saturate
from autotune.workload.bundle import Facts

_INT4_GROUP = 32  # weights that share a scale


class OpenVino:
    name = "openvino"

    def adapt(self, recipe: Recipe, hardware: Hardware, facts: Facts) -> Recipe | None:
        if hardware.gpu or not hardware.computes_in(recipe.precision):
            return None
        # Activations are quantized on the fly only in fp32, and only for matrix products.
        if recipe.quantization in ("dynamic", "int4") and (
            recipe.precision != "fp32" or not facts.linear_share
        ):
            return None
        return replace(recipe, fusion=None)

    def steps(self, recipe: Recipe) -> list[Step]:
        quantize = {
            "none": [],
            "dynamic": [Step(compress_weights, (8,))],
            "int4": [Step(compress_weights, (4,))],
            "static": [Step(quantize_static)],
        }
        return [Step(convert), *quantize[recipe.quantization]]

    def packages(self, artifact: Path) -> list[str]:
        return ["openvino"]


def convert(build: Build) -> None:
    """From a trace and not from ONNX, which would lose fused attention."""
    import openvino

    from autotune.backends import modules

    module = modules.load_module(build.source)
    modules.require_traceable(build, module)
    example = modules.example(build)
    shapes = [openvino.PartialShape([-1, *each.shape]) for each in build.bundle.interface.inputs]
    _save(
        openvino.convert_model(modules.trace(module, example), example_input=example, input=shapes),
        build,
    )


def compress_weights(build: Build, bits: int) -> None:
    import nncf

    options: dict[str, Any] = {"mode": nncf.CompressWeightsMode.INT8_ASYM}
    if bits == 4:  # a width that the groups do not divide gets smaller ones, or int8
        fallback = nncf.AdvancedCompressionParameters(
            group_size_fallback_mode=nncf.GroupSizeFallbackMode.ADJUST
        )
        mode = nncf.CompressWeightsMode.INT4_ASYM
        options = {"mode": mode, "group_size": _INT4_GROUP, "advanced_parameters": fallback}
    _save(nncf.compress_weights(_read(build), **options), build)


def quantize_static(build: Build) -> None:
    import nncf

    model = _read(build)
    operations = {operation.get_type_name() for operation in model.get_ops()}
    attends = "ScaledDotProductAttention" in operations or {"Softmax", "MVN"} <= operations
    # NNCF takes the mean of each feed's extremes, so single rows would have half of them clipped.
    feeds = build.bundle.calibration_feeds(batch_size=8)
    overflow_fix = nncf.OverflowFix.ENABLE if int8_can_saturate() else nncf.OverflowFix.DISABLE
    quantized = nncf.quantize(
        model,
        nncf.Dataset(feeds),
        subset_size=len(feeds),
        preset=nncf.QuantizationPreset.MIXED,
        model_type=nncf.ModelType.TRANSFORMER if attends else None,
        advanced_parameters=nncf.AdvancedQuantizationParameters(overflow_fix=overflow_fix),
    )
    _save(quantized, build)


def _read(build: Build) -> Any:
    import openvino

    from autotune.runtime.openvino_engine import MODEL_FILE

    return openvino.Core().read_model(build.source / MODEL_FILE)


def _save(model: Any, build: Build) -> None:
    import openvino

    from autotune.runtime.openvino_engine import MODEL_FILE

    openvino.save_model(model, build.target / MODEL_FILE, compress_to_fp16=False)
