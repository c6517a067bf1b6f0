"""What Olive and optimum-intel emit, written directly on the libraries, with nothing of autotune."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.workloads import Workload

EAGER = "PyTorch eager"
FILES = {
    "ONNX Runtime fp32": "fp32.onnx",
    "ONNX Runtime dynamic int8": "dynamic.onnx",
    "ONNX Runtime static int8": "static.onnx",
    "OpenVINO default": "default.xml",
    "OpenVINO NNCF int8": "int8.xml",
}
TEXT_BATCH = 32  # sentence-transformers' default, on rows sorted by length as it sorts them


def _module(workload: Workload, attention: str = "sdpa") -> tuple[Any, Any]:
    """A module from positional tensors to one tensor, and its tokenizer or transform."""
    import torch

    name = workload.model.partition(":")[2]
    if workload.kind == "vision" and workload.model.startswith("hf:"):
        return _hub_image_classifier(name, attention)
    if workload.kind == "vision":
        import timm

        model = timm.create_model(name, pretrained=True).eval()
        return model, timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    if workload.kind == "embedder":
        from sentence_transformers import SentenceTransformer

        options = {"attn_implementation": attention}
        model = SentenceTransformer(name, device="cpu", model_kwargs=options)
        tokenizer, limit = model.tokenizer, model.max_seq_length
    else:
        from transformers import AutoModelForSequenceClassification, AutoTokenizer

        model = AutoModelForSequenceClassification.from_pretrained(
            name, attn_implementation=attention
        )
        tokenizer = AutoTokenizer.from_pretrained(name)
        limit = tokenizer.model_max_length

    class Positional(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, input_ids: Any, attention_mask: Any) -> Any:
            features = {"input_ids": input_ids, "attention_mask": attention_mask}
            if workload.kind == "embedder":
                return self.model(features)["sentence_embedding"]
            return self.model(**features).logits

    tokenizer.backend_tokenizer.enable_truncation(limit)
    tokenizer.backend_tokenizer.no_padding()
    return Positional().eval(), tokenizer.backend_tokenizer


def _hub_image_classifier(name: str, attention: str) -> tuple[Any, Any]:
    import torch
    from transformers import AutoImageProcessor, AutoModelForImageClassification

    class Logits(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = AutoModelForImageClassification.from_pretrained(
                name, attn_implementation=attention
            )

        def forward(self, x: Any) -> Any:
            return self.model(pixel_values=x).logits

    processor = AutoImageProcessor.from_pretrained(name)
    return Logits().eval(), lambda image: processor(image, return_tensors="pt").pixel_values[0]


def preprocess(workload: Workload, rows: list[Any]) -> Any:
    """What `predict` takes: texts as they are, photos as normalised pixels."""
    if workload.kind != "vision":
        return rows
    from PIL import Image

    transform = _module(workload)[1]
    return {"x": np.stack([transform(Image.open(path).convert("RGB")).numpy() for path in rows])}


def _tokenize(
    tokenizer: Any, texts: list[str], size: int
) -> Iterator[tuple[Any, list[np.ndarray]]]:
    encodings = (
        tokenizer.encode_batch_fast(texts) if len(texts) > 1 else [tokenizer.encode(texts[0])]
    )
    order = np.argsort([-len(encoding) for encoding in encodings])
    for start in range(0, len(texts), size):
        rows = order[start : start + size]
        ids, mask = np.zeros((2, len(rows), len(encodings[rows[0]])), np.int64)
        for at, row in enumerate(rows):
            ids[at, : len(encodings[row])] = encodings[row].ids
            mask[at, : len(encodings[row])] = 1
        yield rows, [ids, mask]


def build(workload: Workload, calibration: list[Any], folder: Path) -> None:
    import torch

    module, tokenizer = _module(workload)
    if workload.kind == "vision":
        feeds = [[row[None]] for row in preprocess(workload, calibration)["x"]]
        example = feeds[0]
    else:
        tokenizer.save(str(folder / "tokenizer.json"))
        feeds = [feed for _, feed in _tokenize(tokenizer, calibration, 1)]
        example = next(_tokenize(tokenizer, calibration[:3], 3))[1]
    tensors = tuple(map(torch.from_numpy, example))
    _build_openvino(workload, module, tensors, feeds, folder)
    # Plain attention exports to the faster ONNX graph.
    _build_onnx(workload, _module(workload, "eager")[0], tensors, feeds, folder)


def _build_onnx(workload: Workload, module: Any, example: Any, feeds: Any, folder: Path) -> None:
    import onnx
    import torch
    from onnxruntime import quantization
    from onnxruntime.transformers.optimizer import optimize_model

    text = workload.kind != "vision"
    names = ["input_ids", "attention_mask"] if text else ["x"]
    axes = {name: {0: "rows", 1: "tokens"} for name in names} if text else None
    plain, fp32 = folder / "plain.onnx", folder / "fp32.onnx"
    torch.onnx.export(
        module, example, plain, input_names=names, dynamic_axes=axes, opset_version=17, dynamo=False
    )
    if workload.transformer:
        optimize_model(str(plain), "bert" if text else "vit", opt_level=0).save_model_to_file(
            str(fp32)
        )
    else:
        quantization.quant_pre_process(plain, fp32, skip_symbolic_shape=True)
    options = {"MatMulConstBOnly": True, "DefaultTensorType": onnx.TensorProto.FLOAT}
    quantization.quantize_dynamic(
        fp32,
        folder / "dynamic.onnx",
        weight_type=quantization.QuantType.QInt8
        if workload.transformer
        else quantization.QuantType.QUInt8,
        extra_options=options,
    )
    rows = (dict(zip(names, feed, strict=True)) for feed in feeds)

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> Any:
            return next(rows, None)

    quantization.quantize_static(
        plain if workload.transformer else fp32,
        folder / "static.onnx",
        Reader(),
        per_channel=True,
        activation_type=quantization.QuantType.QUInt8,
        op_types_to_quantize=["MatMul"] if workload.transformer else None,
        extra_options=options,
    )


def _build_openvino(
    workload: Workload, module: Any, example: Any, feeds: Any, folder: Path
) -> None:
    import nncf
    import openvino

    text = workload.kind != "vision"
    shapes = [openvino.PartialShape([-1, -1] if text else list(each.shape)) for each in example]
    model = openvino.convert_model(module, example_input=example, input=shapes)
    openvino.save_model(model, folder / "default.xml", compress_to_fp16=False)
    model_type = nncf.ModelType.TRANSFORMER if workload.transformer else None
    quantized = nncf.quantize(model, nncf.Dataset(feeds), model_type=model_type)
    openvino.save_model(quantized, folder / "int8.xml", compress_to_fp16=False)


class Peer:
    def __init__(self, workload: Workload, name: str, folder: Path, threads: int) -> None:
        self._run = _runner(workload, name, folder, threads)
        self._tokenizer = None
        if workload.kind != "vision":
            from tokenizers import Tokenizer

            self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))

    def predict(self, rows: Any) -> np.ndarray:
        if self._tokenizer is None:
            return self._run([rows])
        places, outputs = [], []
        for place, feed in _tokenize(self._tokenizer, rows, TEXT_BATCH):
            places.append(place)
            outputs.append(self._run(feed))
        return np.concatenate(outputs)[np.argsort(np.concatenate(places))]


def _runner(workload: Workload, name: str, folder: Path, threads: int) -> Callable[[Any], Any]:
    if name == EAGER:
        import torch

        module = _module(workload)[0]
        return torch.inference_mode()(lambda feed: module(*map(torch.from_numpy, feed)).numpy())
    path = folder / FILES[name]
    if path.suffix == ".onnx":
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        names = [each.name for each in session.get_inputs()]
        return lambda feed: session.run(None, dict(zip(names, feed, strict=True)))[0]
    import openvino

    compiled = openvino.Core().compile_model(path, "CPU", {"PERFORMANCE_HINT": "LATENCY"})
    request = compiled.create_infer_request()
    return lambda feed: request.infer(feed, share_inputs=True)[0]
