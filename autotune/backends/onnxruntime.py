"""ONNX Runtime on the CPU: fp32, dynamic int8 and static int8."""

from pathlib import Path
from typing import Any

from autotune.backends.base import Build, Step
from autotune.host.hardware import Hardware
from autotune.recipe import Recipe
from autotune.runtime.cpu import int8_can_saturate
from autotune.workload.bundle import Facts

_MATRIX_PRODUCTS = ["MatMul", "Gemm"]
_MOSTLY_LINEAR = 0.5


class OnnxRuntime:
    name = "onnxruntime"

    def adapt(self, recipe: Recipe, hardware: Hardware, facts: Facts) -> Recipe | None:
        if hardware.gpu or recipe.precision != "fp32":
            return None
        if recipe.quantization == "dynamic" and not facts.linear_share:
            return None
        # Unfused, a statically quantized graph converts back and computes in float.
        return None if recipe.quantization == "static" and not recipe.fusion else recipe

    def steps(self, recipe: Recipe) -> list[Step]:
        quantize = {
            "none": [],
            "dynamic": [Step(quantize_dynamic)],
            "static": [Step(quantize_static)],
        }
        return [Step(export), *quantize[recipe.quantization]]

    def packages(self, artifact: Path) -> list[str]:
        return ["onnxruntime"]


def export(build: Build) -> None:
    import torch

    from autotune.backends import modules
    from autotune.runtime.onnxruntime_engine import MODEL_FILE, input_name

    module = modules.load_module(build.source)
    for layer in module.modules():
        # Fused attention exports with NaN guards and shape arithmetic that nothing fuses again.
        if choose_attention := getattr(layer, "set_attn_implementation", None):
            choose_attention("eager")
    torch.onnx.export(
        modules.export(build, module),
        f=build.target / MODEL_FILE,
        input_names=[input_name(at) for at in range(len(build.bundle.interface.inputs))],
        verbose=False,
    )


def quantize_dynamic(build: Build) -> None:
    from onnxruntime import quantization

    quantization.quantize_dynamic(
        **_quantizer_arguments(build), op_types_to_quantize=_MATRIX_PRODUCTS
    )


def quantize_static(build: Build) -> None:
    from onnxruntime import quantization

    from autotune.runtime.onnxruntime_engine import input_name

    feeds = iter(build.bundle.calibration_feeds())

    class Calibration(quantization.CalibrationDataReader):
        def get_next(self) -> dict[str, Any] | None:
            return {input_name(at): array for at, array in enumerate(next(feeds, []))} or None

    # Between a transformer's matrix products lie outliers and masks that int8 cannot hold.
    linear = build.bundle.facts.linear_share > _MOSTLY_LINEAR
    quantization.quantize_static(
        **_quantizer_arguments(build),
        calibration_data_reader=Calibration(),
        activation_type=quantization.QuantType.QUInt8,
        op_types_to_quantize=[*_MATRIX_PRODUCTS, "Conv"] if linear else None,
    )


def _quantizer_arguments(build: Build) -> dict[str, Any]:
    import onnx

    from autotune.runtime.onnxruntime_engine import MODEL_FILE

    model = onnx.load(build.source / MODEL_FILE)
    # The quantizer transposes Gemm weights, after which the exporter's shapes contradict them.
    del model.graph.value_info[:]
    return {
        "model_input": model,
        "model_output": build.target / MODEL_FILE,
        "per_channel": True,
        "reduce_range": int8_can_saturate(),
        "extra_options": {"MatMulConstBOnly": True, "DefaultTensorType": onnx.TensorProto.FLOAT},
    }
