"""ONNX Runtime: fp32, dynamic and static int8 and int4 weights on the CPU; CUDA and TensorRT."""

import copy
from dataclasses import replace
from typing import Any

from autotune.backends import sparing
from autotune.backends.base import Build, Step
from autotune.host.hardware import Hardware, is_installed
from autotune.recipe import INT4_BLOCK, Option, Quantization, Recipe
from autotune.runtime.cpu import int8_can_saturate
from autotune.runtime.manifest import ANY_SIZE, Settings
from autotune.storage import copy_files, write_json
from autotune.workload.bundle import Facts

_OPSET_WITH_CHANNEL_SCALES = 13
_INT8_ARITHMETIC = 4  # MatMulNBits' accuracy level
_CALIBRATIONS = {"entropy": "Entropy", "percentile": "Percentile"}
_QUANTIZER_OPTIONS = {"per-tensor", *_CALIBRATIONS}
_HISTOGRAM_ROWS = 32  # whose activations are all held at once


class OnnxRuntime:
    name = "onnxruntime"
    quantizations: tuple[Quantization, ...] = ("none", "dynamic", "smoothed", "static", "int4")
    options: tuple[Option, ...] = (
        "unoptimised", "extended", "transformer", "per-tensor", "entropy", "percentile", "tensorrt",
        "parts",
    )  # fmt: skip

    def adapt(self, recipe: Recipe, hardware: Hardware, facts: Facts) -> Recipe | str:
        options, quantization = set(recipe.options), recipe.quantization
        if options & {"extended" if not recipe.fusion else "unoptimised"}:
            return "is a level of the other `fusion`"
        if "transformer" in options and facts.form == "module" and "layer norm" not in facts.layers:
            return "needs a transformer"
        if "transformer" in options and (quantization == "static" or recipe.spared):
            return "hides the layers that static or mixed int8 chooses among"
        if len(options & _CALIBRATIONS.keys()) > (quantization == "static"):
            return "is a calibration of static int8"
        if ("per-tensor" in options or recipe.spared) and quantization in ("none", "int4"):
            return "needs int8"
        if hardware.gpu:
            return _on_gpu(recipe, hardware)
        if "tensorrt" in options:
            return "needs a GPU"
        if recipe.precision != "fp32":
            return "ONNX Runtime computes floats in fp32 on the CPU"
        if quantization == "static" and not recipe.fusion:
            return "unfused, static int8 converts back and computes in float"
        return recipe

    def steps(self, recipe: Recipe) -> list[Step]:
        chosen = (
            recipe.spared,
            tuple(each for each in recipe.options if each in _QUANTIZER_OPTIONS),
        )
        quantize = {
            "none": [],
            "dynamic": [Step(quantize_dynamic, (False, *chosen))],
            "smoothed": [Step(quantize_dynamic, (True, *chosen))],
            "static": [Step(quantize_static, chosen)],
            "int4": [Step(quantize_weights)],
        }
        steps = [Step(export, refits=True)]
        steps += [Step(fuse)] if "transformer" in recipe.options else []
        steps += [*sparing.steps(recipe), *quantize[recipe.quantization]]
        if "tensorrt" in recipe.options:
            return [*steps, Step(build_engines, (recipe.precision == "fp16", recipe.batch_size))]
        return [*steps, Step(halve)] if recipe.precision == "fp16" else steps

    def package(self) -> str:
        return "onnxruntime-gpu" if is_installed("onnxruntime-gpu") else "onnxruntime"


def _on_gpu(recipe: Recipe, hardware: Hardware) -> Recipe | str:
    if not is_installed("onnxruntime-gpu"):
        return "needs onnxruntime-gpu in place of onnxruntime"
    if recipe.quantization != "none" or recipe.precision == "bf16":
        return "ONNX Runtime computes in fp32, TF32 or fp16 on a GPU"
    if not hardware.computes_in(recipe.precision):
        return "needs a newer GPU"
    return replace(recipe, launch="plain", streams=None)


def export(build: Build) -> None:
    if build.bundle.facts.form == "onnx":
        copy_files(build.source, build.target)
        return

    from autotune.backends import onnx_export

    onnx_export.write_graph(build)


def fuse(build: Build) -> None:
    """The fusions of ONNX Runtime's transformer optimizer, beyond those of a session."""
    from onnxruntime.transformers import fusion_options, optimizer

    options = fusion_options.FusionOptions("bert")
    options.enable_embed_layer_norm = False  # it takes the mask from ONNX's own Attention
    model = _as_proto(_read(build), shapes=True)
    inputs = copy.deepcopy(list(model.graph.input))
    fused = optimizer.optimize_model(model, optimization_options=options, opt_level=0)
    del fused.model.graph.input[:]  # it drops those that nothing reads, which are still fed
    fused.model.graph.input.extend(inputs)
    if not any(fused.get_fused_operator_statistics().values()):
        raise ValueError("the transformer optimizer finds nothing to fuse")
    if all(each.domain != "com.microsoft" for each in fused.model.opset_import):
        fused.model.opset_import.add(domain="com.microsoft", version=1)
    fused.topological_sort()
    _save(fused.model, build)


def halve(build: Build) -> None:
    from onnxruntime.transformers import float16, onnx_model

    from autotune.backends import modules

    if build.bundle.facts.form == "module":
        modules.require_range(build, modules.load_module(build.eager), "fp16")
    model = _as_proto(_read(build), shapes=True)
    halved = onnx_model.OnnxModel(float16.convert_float_to_float16(model, keep_io_types=True))
    halved.topological_sort()
    _save(halved.model, build)


def build_engines(build: Build, fp16: bool, rows: int) -> None:
    """TensorRT's, for every shape that a call can have, so that serving builds none."""
    import onnx_ir

    from autotune.runtime.onnxruntime_engine import MODEL_FILE, TENSORRT_FILE, Engine

    bundle, feed = build.bundle, build.bundle.example_feed()
    if not bundle.longest_text and any(each.varies for each in bundle.interface.inputs):
        raise ValueError("TensorRT needs a largest size, which these inputs lack")
    copy_files(build.source, build.target)
    names = [each.name for each in onnx_ir.load(build.source / MODEL_FILE).graph.inputs]
    ends = {"min": (1, 1), "opt": (rows, feed[0].shape[-1]), "max": (rows, bundle.longest_text)}
    options: dict[str, Any] = {"trt_fp16_enable": fp16}
    for end, sizes in ends.items():
        shapes = [
            "x".join(
                str(sizes[axis > 0] if size == ANY_SIZE else size)
                for axis, size in enumerate(shape)
            )
            for shape in bundle.interface.input_shapes
        ]
        options[f"trt_profile_{end}_shapes"] = ",".join(map("{}:{}".format, names, shapes))
    write_json(build.target / TENSORRT_FILE, options)
    Engine(build.target, Settings(device="cuda", fusion=True), bundle.interface)


def quantize_dynamic(build: Build, smoothed: bool, spared: float, options: tuple[str, ...]) -> None:

    from autotune.backends import onnx_dynamic, onnx_graph

    model = _read(build)
    if smoothed:
        from autotune.backends import onnx_smoothing  # which imports torch

        onnx_smoothing.smooth(model, build.bundle.calibration_feeds(batch_size=8))
    onnx_graph.quantize_tables(model)
    kept, per_channel = _spared_nodes(build, model, spared), "per-tensor" not in options
    onnx_dynamic.quantize_products(model, kept, per_channel, int8_can_saturate())
    onnx_graph.save(model, build.target)


def quantize_static(build: Build, spared: float, options: tuple[str, ...]) -> None:
    import onnx
    from onnxruntime import quantization

    from autotune.backends import onnx_graph
    from autotune.runtime.onnxruntime_engine import MODEL_FILE

    onnx_graph.quantize_tables(model := _read(build))
    kept, names = _spared_nodes(build, model, spared), [each.name for each in model.graph.inputs]
    method = next((_CALIBRATIONS[each] for each in options if each in _CALIBRATIONS), "MinMax")
    feeds = build.bundle.calibration_feeds()
    remaining = iter(feeds if method == "MinMax" else _of_one_shape(build))

    class Calibration(quantization.CalibrationDataReader):
        def get_next(self) -> dict[str, Any] | None:
            return dict(zip(names, next(remaining, []), strict=False)) or None

    # Between a transformer's matrix products lie outliers and masks that int8 cannot hold.
    linear = build.bundle.facts.mostly_linear
    quantization.quantize_static(
        _as_proto(model),
        build.target / MODEL_FILE,
        use_external_data_format=True,  # mapped when it loads, and not read into a copy
        per_channel="per-tensor" not in options,
        reduce_range=int8_can_saturate(),
        nodes_to_exclude=[*kept, *(f"{name}_MatMul" for name in kept)],  # its name for a Gemm
        extra_options={"MatMulConstBOnly": True, "DefaultTensorType": onnx.TensorProto.FLOAT},
        calibration_data_reader=Calibration(),
        calibrate_method=quantization.CalibrationMethod[method],
        activation_type=quantization.QuantType.QUInt8,
        op_types_to_quantize=["MatMul", "Gemm", "Conv"] if linear else None,
    )


def _of_one_shape(build: Build) -> list[Any]:
    """One batch, since the calibrators that make histograms stack all of their feeds."""
    feeds = build.bundle.calibration_feeds(batch_size=_HISTOGRAM_ROWS)
    middle = feeds[len(feeds) // 2]
    alike = [e for e in feeds if e[0].shape == middle[0].shape]
    return alike[: max(1, _HISTOGRAM_ROWS // len(middle[0]))]


def quantize_weights(build: Build) -> None:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    from autotune.runtime.onnxruntime_engine import MODEL_FILE

    quantizer = MatMulNBitsQuantizer(
        _as_proto(_read(build)),
        block_size=INT4_BLOCK,
        accuracy_level=_INT8_ARITHMETIC,
        op_types_to_quantize=("MatMul", "Gather"),
    )
    quantizer.process()
    quantizer.model.save_model_to_file(str(build.target / MODEL_FILE), True)


def _read(build: Build) -> Any:
    """Its weights stay on disk until they are used."""
    import onnx
    import onnx_ir

    from autotune.runtime.onnxruntime_engine import MODEL_FILE

    model = onnx_ir.load(build.source / MODEL_FILE)
    if model.opset_imports[""] >= _OPSET_WITH_CHANNEL_SCALES:
        return model
    older = _as_proto(model, shapes=True)
    return onnx_ir.from_proto(
        onnx.version_converter.convert_version(older, _OPSET_WITH_CHANNEL_SCALES)
    )


def _as_proto(model: Any, shapes: bool = False) -> Any:
    import onnx_ir

    proto = onnx_ir.to_proto(onnx_ir.external_data.load_to_model(model))
    if not shapes:  # the quantizer transposes Gemm weights, which these would then contradict
        del proto.graph.value_info[:]
    return proto


def _save(model: Any, build: Build) -> None:
    import onnx

    from autotune.runtime.onnxruntime_engine import MODEL_FILE

    onnx.save(
        model, build.target / MODEL_FILE, save_as_external_data=True, location=f"{MODEL_FILE}.data"
    )


def _spared_nodes(build: Build, model: Any, spared: float) -> list[str]:
    from autotune.backends.onnx_graph import SCOPES

    layers = sparing.split(build.source, spared)[0] if spared else []
    weights = {f"{each}.weight" for each in layers}  # a folded BatchNorm leaves its own scope

    def is_spared(node: Any) -> bool:
        scopes = node.metadata_props.get(SCOPES, "")
        in_scope = any(repr(layer) in scopes for layer in layers)
        return in_scope or any(each and each.name in weights for each in node.inputs)

    names = [node.name for node in model.graph if is_spared(node)]
    if spared and not names:
        raise ValueError("the graph does not show which nodes the spared layers became")
    return names
