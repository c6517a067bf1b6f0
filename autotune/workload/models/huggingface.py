"""`hf:` models."""

from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np
import torch
import transformers
from PIL import Image

from autotune.errors import InputError, require_extra
from autotune.workload.adapters import Logits, Queries, SentenceEmbedding
from autotune.workload.metrics import Task
from autotune.workload.models.source import Source, TextInput

_HEADS = ("SequenceClassification", "TokenClassification", "ImageClassification")
BOX_THRESHOLD = 0.5  # the library's own


def load(name: str, preprocessor: str | None = None) -> Source:
    """The tokenizer or image processor may lie in a folder of its own."""
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    architecture = (config.architectures or [config.model_type])[0]
    for head in _HEADS:
        if f"For{head}" in architecture:
            return _classifier(name, preprocessor or name, head)
    if _has_file(name, "modules.json"):
        return _sentence_embedder(name)
    if architecture.endswith("ForObjectDetection"):
        return _detector(name, preprocessor or name)
    if architecture.endswith(("ForCausalLM", "LMHeadModel")):
        return _language_model(name, preprocessor or name)
    raise InputError(
        f"{name} is a {architecture}. `hf:` takes classifiers, detectors, causal language models and "
        "sentence-transformers models; wrap any other model in a file.py:function."
    )


def _trained(name: str, head: str) -> Any:
    model, loading = getattr(transformers, f"AutoModelFor{head}").from_pretrained(
        name, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
    )
    if missing := sorted(loading["missing_keys"]):
        raise InputError(f"{name} has no trained weights for {', '.join(missing[:3])}.")
    return model


def _class_names(config: Any) -> list[list[str]]:
    return [[label, *label.split(", ")] for _, label in sorted(config.id2label.items())]


def _classifier(name: str, preprocessor: str, head: str) -> Source:
    model = _trained(name, head)
    config = model.config
    tasks: dict[str, Task] = {"multi_label_classification": "labels", "regression": "values"}
    source = Source(
        Logits(model),
        task=tasks.get(config.problem_type, "classes") if config.num_labels > 1 else "values",
        per_token=head == "TokenClassification",
        class_names=_class_names(config),
        settings=_settings(config),
    )
    if head != "ImageClassification":
        return _reading_text(source, model, preprocessor)
    processor = transformers.AutoImageProcessor.from_pretrained(
        preprocessor, trust_remote_code=False
    )
    source.input_names = ["pixel_values"]
    source.transform = lambda image: processor(image, return_tensors="pt").pixel_values[0]
    source.settings = [source.settings, processor.to_dict()]
    return source


def _reading_text(source: Source, model: Any, preprocessor: str) -> Source:
    tokenizer = transformers.AutoTokenizer.from_pretrained(preprocessor, trust_remote_code=False)
    max_length = _max_length(model, tokenizer)
    source.text = TextInput.of(tokenizer, max_length)
    source.input_names = source.text.names
    source.library_predict = lambda texts: source.module(
        **tokenizer(texts, truncation=True, max_length=max_length, return_tensors="pt")
    )
    return source


def _language_model(name: str, preprocessor: str) -> Source:
    model = _trained(name, "CausalLM")
    model.config.use_cache = False
    for path, layer in list(model.named_modules()):
        if isinstance(layer, transformers.Conv1D):  # GPT-2's linear layer, which no quantizer knows
            linear = torch.nn.Linear(layer.nx, layer.nf, device="meta")
            linear.weight, linear.bias = torch.nn.Parameter(layer.weight.T.contiguous()), layer.bias
            model.set_submodule(path, linear)
    source = Source(Logits(model), "language", per_token=True, settings=_settings(model.config))
    return _reading_text(source, model, preprocessor)


def _detector(name: str, preprocessor: str) -> Source:
    model = _trained(name, "ObjectDetection")
    processor = transformers.AutoImageProcessor.from_pretrained(
        preprocessor, trust_remote_code=False
    )
    size = {key: value for key, value in dict(processor.size).items() if value}
    if "height" not in size and "shortest_edge" not in size:
        raise InputError(f"{name} resizes images in a way that autotune cannot serve.")
    means, deviations = np.zeros(3), np.ones(3)
    if processor.do_normalize:
        means, deviations = np.array(processor.image_mean), np.array(processor.image_std)
    module = Queries(model).eval()
    with torch.no_grad():
        classes = module(torch.zeros(1, 3, *[size.get("height", 224)] * 2))["logits"].shape[-1]
    detector = {
        "size": size,
        "resample": int(processor.resample),
        "scale": ((processor.rescale_factor if processor.do_rescale else 1) / deviations).tolist(),
        "offset": (-means / deviations).tolist(),
        "exclusive": classes > model.config.num_labels,
        "threshold": BOX_THRESHOLD,
    }

    def library_predict(photos: list[np.ndarray]) -> Any:
        outputs = model(**processor(Image.fromarray(photos[0]), return_tensors="pt"))
        sizes = [photos[0].shape[:2]]
        return processor.post_process_object_detection(outputs, detector["threshold"], sizes)

    return Source(
        module,
        task="boxes",
        input_names=["pixel_values"],
        class_names=_class_names(model.config),
        settings=_settings(model.config),
        detector=detector,
        library_predict=library_predict,
    )


def _max_length(model: Any, tokenizer: Any) -> int:
    limits = [tokenizer.model_max_length]
    if positions := getattr(model.config, "max_position_embeddings", None):
        table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
        # RoBERTa's positions start after its padding index.
        padding = getattr(table, "padding_idx", None)
        limits.append(positions if padding is None else positions - padding - 1)
    # A tokenizer with no limit reports about 1e30.
    return min((limit for limit in limits if 0 < limit < 1e9), default=512)


def _sentence_embedder(name: str) -> Source:
    require_extra("hf", "sentence_transformers")
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(name, device="cpu", trust_remote_code=False)
    prompt = model.prompts.get(model.default_prompt_name) or ""
    prompt_length = int(model.preprocess([""], prompt=prompt).get("prompt_length", 0))
    text = TextInput.of(model.tokenizer, model.max_seq_length, prompt)
    return Source(
        SentenceEmbedding(model, model.truncate_dim, prompt_length),
        task="embeddings",
        text=text,
        input_names=text.names,
        settings=_settings(model.transformers_model.config),
        library_predict=model.encode,
    )


def _settings(config: Any) -> dict[str, Any]:
    return {key: value for key, value in config.to_dict().items() if key != "_name_or_path"}


def _has_file(name: str, file: str) -> bool:
    if Path(name).is_dir():
        return Path(name, file).exists()
    try:
        huggingface_hub.hf_hub_download(name, file)
    except huggingface_hub.errors.EntryNotFoundError:
        return False
    return True
