"""OpenVINO on the CPU: the CPU's float types, int8 and int4 weights, and NNCF's static int8."""

import contextlib
from dataclasses import replace
from typing import Any

import numpy as np

from autotune.backends import sparing
from autotune.backends.base import Build, Step
from autotune.host.hardware import Hardware
from autotune.recipe import INT4_BLOCK, Option, Quantization, Recipe
from autotune.runtime.cpu import int8_can_saturate
from autotune.runtime.manifest import Feed
from autotune.workload.bundle import Facts
from autotune.workload.metrics import Outputs, drift

# How far SmoothQuant moves outliers into the weights. The wrong one gives several times the error,
# so the second is tried where the first does badly. Other inputs than text try them in reverse.
_TEXT_SMOOTHINGS = (0.95, 0.5)
_GOOD_DRIFT, _CHECKED_FEEDS = 0.15, 3


class OpenVino:
    name = "openvino"
    quantizations: tuple[Quantization, ...] = ("none", "dynamic", "static", "int4")
    options: tuple[Option, ...] = ("parts",)

    def adapt(self, recipe: Recipe, hardware: Hardware, facts: Facts) -> Recipe | str:
        if hardware.gpu:
            return "OpenVINO runs on the CPU"
        if not hardware.computes_in(recipe.precision):
            return f"needs a CPU with {recipe.precision}"
        if recipe.quantization in ("dynamic", "int4") and recipe.precision != "fp32":
            return "OpenVINO quantizes activations on the fly only in fp32"
        if recipe.spared and recipe.quantization != "static":
            return "OpenVINO spares layers only from static int8"
        return replace(recipe, fusion=None)

    def steps(self, recipe: Recipe) -> list[Step]:
        quantize = {
            "none": [],
            "dynamic": [Step(compress_weights, (8,))],
            "int4": [Step(compress_weights, (4,))],
            "static": [Step(quantize_static, (recipe.spared,))],
        }
        converting = Step(convert, (True,)) if recipe.spared else Step(convert)
        return [converting, *sparing.steps(recipe), *quantize[recipe.quantization]]

    def package(self) -> str:
        return "openvino"


def convert(build: Build, folded: bool = False) -> None:
    """A module from a trace and not from ONNX, which would lose fused attention.

    Where OpenVINO folds a BatchNorm itself, the convolution loses the name that it is spared by.
    """
    import openvino

    shapes = list(map(openvino.PartialShape, build.bundle.interface.input_shapes))
    if build.bundle.facts.form == "onnx":
        from autotune.runtime.onnxruntime_engine import MODEL_FILE

        _save(openvino.convert_model(build.source / MODEL_FILE, input=shapes), build)
        return

    from autotune.backends import modules
    from autotune.compress.folding import fold

    module, example = modules.load_module(build.source), modules.example(build)
    program = modules.require_traceable(build, module)
    if folded:
        with contextlib.suppress(ValueError):  # there is none to fold
            module = fold(module, program)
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
        options = {"mode": mode, "group_size": INT4_BLOCK, "advanced_parameters": fallback}
    _save(nncf.compress_weights(_read(build), **options), build)


def quantize_static(build: Build, spared: float) -> None:
    kept = _nodes_of(_read(build), sparing.split(build.source, spared)[0]) if spared else []
    # NNCF takes the mean of each feed's extremes, so single rows would have half of them clipped.
    feeds = build.bundle.calibration_feeds(batch_size=8)
    operations = {operation.get_type_name() for operation in _read(build).get_ops()}
    if "ScaledDotProductAttention" not in operations and not {"Softmax", "MVN"} <= operations:
        _save(_quantized(_read(build), feeds, None, kept), build)
        return
    checks, drifts = feeds[:: -(-len(feeds) // _CHECKED_FEEDS)], []
    expected = _outputs(_read(build), checks)
    for smoothing in _TEXT_SMOOTHINGS[:: 1 if build.bundle.interface.text else -1]:
        model = _quantized(_read(build), feeds, smoothing, kept)
        drifts.append(drift(_outputs(model, checks), expected))
        if drifts[-1] <= min(drifts):
            _save(model, build)
        if drifts[-1] < _GOOD_DRIFT:
            break


def _quantized(model: Any, feeds: list[Feed], smoothing: float | None, kept: list[str]) -> Any:
    """With `smoothing`, as a transformer."""
    import nncf

    overflow_fix = nncf.OverflowFix.ENABLE if int8_can_saturate() else nncf.OverflowFix.DISABLE
    return nncf.quantize(
        model,
        nncf.Dataset(feeds),
        subset_size=len(feeds),
        preset=nncf.QuantizationPreset.MIXED,
        model_type=nncf.ModelType.TRANSFORMER if smoothing else None,
        ignored_scope=nncf.Scope(names=[*kept, *(_token_products(model) if smoothing else [])]),
        advanced_parameters=nncf.AdvancedQuantizationParameters(
            overflow_fix=overflow_fix,
            smooth_quant_alphas=nncf.AdvancedSmoothQuantParameters(matmul=smoothing or -1),
        ),
    )


def _outputs(model: Any, feeds: list[Feed]) -> Outputs:
    import openvino

    compiled = openvino.Core().compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    by_output = zip(*(compiled(feed).to_tuple() for feed in feeds), strict=True)
    return {
        str(at): np.concatenate([each.reshape(-1, *_common_width(pieces)) for each in pieces])
        for at, pieces in enumerate(by_output)
    }


def _common_width(arrays: tuple[np.ndarray, ...]) -> tuple[int, ...]:
    widths = {each.shape[1:][-1:] for each in arrays}
    return widths.pop() if len(widths) == 1 else ()


def _nodes_of(model: Any, layers: list[str]) -> list[str]:
    scopes = tuple(f"__module.{name}/" for name in layers)
    names = [
        node.get_friendly_name()
        for node in model.get_ops()
        if node.get_type_name().endswith(("MatMul", "Convolution"))
        and node.get_friendly_name().startswith(scopes)
    ]
    if not names:
        raise ValueError("the graph does not show which nodes the spared layers became")
    return names


def _token_products(model: Any) -> list[str]:
    """Products that merge tokens read the residual stream, outliers and all."""
    return [
        node.get_friendly_name()
        for node in model.get_ops()
        if node.get_type_name() == "MatMul"
        and all(each.get_partial_shape().rank == 3 for each in node.inputs())
    ]


def _read(build: Build) -> Any:
    import openvino

    from autotune.runtime.openvino_engine import MODEL_FILE

    return openvino.Core().read_model(build.source / MODEL_FILE)


def _save(model: Any, build: Build) -> None:
    import openvino

    from autotune.runtime.openvino_engine import MODEL_FILE

    openvino.save_model(model, build.target / MODEL_FILE, compress_to_fp16=False)
