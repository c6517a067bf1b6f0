"""ONNX Runtime on the CPU: fp32, dynamic and static int8, and int4 weights."""

from pathlib import Path
from typing import Any

from autotune.backends.base import Build, Step
from autotune.host.hardware import Hardware
from autotune.recipe import INT4_BLOCK, Recipe
from autotune.runtime.cpu import int8_can_saturate
from autotune.workload.bundle import Facts

_MATRIX_PRODUCTS = ["MatMul", "Gemm"]
_OPSET_WITH_ATTENTION = 23
_INT8_ARITHMETIC = 4  # MatMulNBits' accuracy level


class OnnxRuntime:
    name = "onnxruntime"

    def adapt(self, recipe: Recipe, hardware: Hardware, facts: Facts) -> Recipe | None:
        if hardware.gpu or recipe.precision != "fp32" or recipe.quantization == "fp8":
            return None
        if recipe.quantization in ("dynamic", "smoothed", "int4") and not facts.linear_share:
            return None
        # Unfused, a statically quantized graph converts back and computes in float.
        return None if recipe.quantization == "static" and not recipe.fusion else recipe

    def steps(self, recipe: Recipe) -> list[Step]:
        quantize = {
            "none": [],
            "dynamic": [Step(quantize_dynamic, (False,))],
            "smoothed": [Step(quantize_dynamic, (True,))],
            "static": [Step(quantize_static)],
            "int4": [Step(quantize_weights)],
        }
        return [Step(export), *quantize[recipe.quantization]]

    def packages(self, artifact: Path) -> list[str]:
        return ["onnxruntime"]


def export(build: Build) -> None:
    import torch

    from autotune.backends import modules, onnx_graph
    from autotune.runtime.onnxruntime_engine import MODEL_FILE, input_name

    program = modules.export(build, modules.load_module(build.source))
    attends = any("scaled_dot_product" in str(node.target) for node in program.graph.nodes)
    exported = torch.onnx.export(
        program,
        input_names=[input_name(at) for at in range(len(build.bundle.interface.inputs))],
        opset_version=_OPSET_WITH_ATTENTION if attends else None,
        verbose=False,
    )
    assert exported is not None
    onnx_graph.tidy_attention(exported.model)
    exported.save(build.target / MODEL_FILE, external_data=True)


def quantize_dynamic(build: Build, smoothed: bool) -> None:
    from onnxruntime import quantization

    quantization.quantize_dynamic(
        **_quantizer_arguments(build, smoothed), op_types_to_quantize=_MATRIX_PRODUCTS
    )


def quantize_static(build: Build) -> None:
    from onnxruntime import quantization

    from autotune.runtime.onnxruntime_engine import input_name

    feeds = iter(build.bundle.calibration_feeds())

    class Calibration(quantization.CalibrationDataReader):
        def get_next(self) -> dict[str, Any] | None:
            return {input_name(at): array for at, array in enumerate(next(feeds, []))} or None

    # Between a transformer's matrix products lie outliers and masks that int8 cannot hold.
    linear = build.bundle.facts.mostly_linear
    quantization.quantize_static(
        **_quantizer_arguments(build),
        calibration_data_reader=Calibration(),
        activation_type=quantization.QuantType.QUInt8,
        op_types_to_quantize=[*_MATRIX_PRODUCTS, "Conv"] if linear else None,
    )


def quantize_weights(build: Build) -> None:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    from autotune.runtime.onnxruntime_engine import MODEL_FILE

    quantizer = MatMulNBitsQuantizer(
        _read(build, int8_tables=False),
        block_size=INT4_BLOCK,
        accuracy_level=_INT8_ARITHMETIC,
        op_types_to_quantize=("MatMul", "Gather"),
    )
    quantizer.process()
    quantizer.model.save_model_to_file(str(build.target / MODEL_FILE), True)


def _read(build: Build, int8_tables: bool = True, smoothed: bool = False) -> Any:
    import onnx_ir

    from autotune.backends import onnx_graph
    from autotune.runtime.onnxruntime_engine import MODEL_FILE

    graph = onnx_ir.external_data.load_to_model(onnx_ir.load(build.source / MODEL_FILE))
    if smoothed:
        from autotune.backends import onnx_smoothing  # which imports torch

        onnx_smoothing.smooth(graph, build.bundle.calibration_feeds(batch_size=8))
    if int8_tables:
        onnx_graph.quantize_tables(graph)
    model = onnx_ir.to_proto(graph)
    # The quantizer transposes Gemm weights, after which the exporter's shapes contradict them.
    del model.graph.value_info[:]
    return model


def _quantizer_arguments(build: Build, smoothed: bool = False) -> dict[str, Any]:
    import onnx

    from autotune.runtime.onnxruntime_engine import MODEL_FILE

    return {
        "model_input": _read(build, smoothed=smoothed),
        "model_output": build.target / MODEL_FILE,
        "use_external_data_format": True,  # mapped when it loads, and not read into a copy
        "per_channel": True,
        "reduce_range": int8_can_saturate(),
        "extra_options": {"MatMulConstBOnly": True, "DefaultTensorType": onnx.TensorProto.FLOAT},
    }
