"""A variant as one model of a Triton repository."""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path

from autotune.runtime.manifest import (
    ESCALATION_FILE,
    FUNCTIONS_FOLDER,
    PARTS_FOLDER,
    TOKENIZER_FILE,
    Interface,
    Settings,
    Tensor,
)
from autotune.tracking.package import variant_of
from autotune.tracking.registry import Version

CONFIG_FILE = "config.pbtxt"
Names = tuple[list[str], list[str]]  # of a graph's inputs and outputs
_MARK = "# Written by autotune"
_BACKENDS = {"onnxruntime": "onnxruntime", "openvino": "openvino", "torch": "pytorch"}


def is_ours(folder: Path) -> bool:
    return (folder / CONFIG_FILE).is_file() and (folder / CONFIG_FILE).read_text().startswith(_MARK)


def refusal(version: Version, package: Path) -> str | None:
    variant, recipe = variant_of(package), version.provenance.recipe
    interface, has_bf16 = Interface.load(variant), "bf16" in version.tags["cpu_flags"]
    reasons = {
        "its cascade or tempering is Python code": (variant / ESCALATION_FILE).exists(),
        "it has Python code around the model": (variant / FUNCTIONS_FOLDER).exists()
        or interface.detector
        or interface.listed_outputs,
        "it is eager PyTorch, at least in part": (variant / PARTS_FOLDER).exists()
        or (recipe.runtime == "torch" and not recipe.fusion),
        "its AOTInductor package is tied to one build of PyTorch": recipe.runtime == "inductor",
        "its TensorRT engines are tied to one build of TensorRT": "tensorrt" in recipe.options,
        "its graph fixes the batch size": interface.batch_limits,
        "Triton would round the layers that it spares": recipe.runtime == "onnxruntime"
        and recipe.quantization == "static"
        and recipe.spared,
        "on this CPU, Triton's OpenVINO backend computes in bf16, which the gate did not check": (
            recipe.runtime == "openvino" and recipe.precision == "fp32" and has_bf16
        ),
        "Triton's OpenVINO backend cannot be set to fp16": recipe.runtime == "openvino"
        and recipe.precision == "fp16",
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def write(name: str, version: Version, package: Path, folder: Path) -> None:
    variant, runtime = variant_of(package), version.provenance.recipe.runtime
    (numbered := folder / str(version.number)).mkdir()
    names = _write_graph(runtime, variant, numbered)
    if (variant / TOKENIZER_FILE).exists():
        shutil.copy(variant / TOKENIZER_FILE, folder)
    (folder / CONFIG_FILE).write_text("\n".join(_config(name, version, variant, names)) + "\n")


def _config(name: str, version: Version, variant: Path, names: Names) -> Iterator[str]:
    recipe, settings, interface = (
        version.provenance.recipe,
        Settings.load(variant),
        Interface.load(variant),
    )
    yield f"{_MARK}: version {version.number}, {recipe}"
    yield f"name: {json.dumps(name)}"
    yield f'backend: "{_BACKENDS[recipe.runtime]}"'
    yield f"max_batch_size: {settings.max_batch_size}"
    sides = zip(("input", "output"), names, (interface.inputs, interface.outputs), strict=True)
    for side, in_graph, tensors in sides:
        for graph_name, tensor in zip(in_graph, tensors, strict=True):
            yield f"{side} {{ {_tensor(graph_name, tensor)} }}  # {json.dumps(tensor.name)}"
    yield f"instance_group {{ count: 1 kind: KIND_{'GPU' if settings.device == 'cuda' else 'CPU'} }}"
    if settings.batch_size > 1:
        yield f"dynamic_batching {{ preferred_batch_size: [{settings.batch_size}] }}"
    parameters: dict[str, dict[str, object]] = {
        "onnxruntime": {"intra_op_thread_count": settings.threads},
        "openvino": {"INFERENCE_NUM_THREADS": settings.threads, "PERFORMANCE_HINT": "LATENCY"}
        | ({"HINT_BF16": "YES"} if settings.precision == "bf16" else {}),
        "torch": {"INTRA_OP_THREAD_COUNT": settings.threads},
    }
    for key, value in parameters[recipe.runtime].items():
        yield f'parameters {{ key: "{key}" value {{ string_value: "{value}" }} }}'


def _tensor(name: str, tensor: Tensor) -> str:
    kind = tensor.dtype.upper().replace("FLOAT", "FP")
    # Triton wants at least one size.
    sizes = f"dims: {tensor.shape}" if tensor.shape else "dims: [1] reshape { shape: [] }"
    return f"name: {json.dumps(name)} data_type: TYPE_{kind} {sizes}"


def _write_graph(runtime: str, variant: Path, folder: Path) -> Names:
    """The engines feed a graph by position, and Triton by name."""
    if runtime == "onnxruntime":
        import onnx

        for file in variant.glob("model.onnx*"):
            shutil.copy(file, folder)
        graph = onnx.load(variant / "model.onnx", load_external_data=False).graph
        return [each.name for each in graph.input], [each.name for each in graph.output]
    if runtime == "openvino":
        import openvino

        model = openvino.Core().read_model(variant / "model.xml")
        for side, ports in (("input", model.inputs), ("output", model.outputs)):
            for at, port in enumerate(ports):
                port.get_tensor().set_names({f"{side}_{at}"})
        openvino.save_model(model, folder / "model.xml", compress_to_fp16=False)
        return [each.any_name for each in model.inputs], [each.any_name for each in model.outputs]
    shutil.copy(variant / "script.pt", folder / "model.pt")
    interface = Interface.load(variant)
    inputs, outputs = range(len(interface.inputs)), range(len(interface.outputs))
    return [f"INPUT__{at}" for at in inputs], [f"OUTPUT__{at}" for at in outputs]
