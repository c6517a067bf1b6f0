"""`hf:` models."""

from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers

from autotune.errors import InputError, require_extra
from autotune.workload.adapters import Logits, SentenceEmbedding
from autotune.workload.models.source import Source, TextInput

_HEADS = ("SequenceClassification", "TokenClassification", "ImageClassification")


def load(name: str) -> Source:
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    architecture = (config.architectures or [config.model_type])[0]
    for head in _HEADS:
        if f"For{head}" in architecture:
            return _classifier(name, head)
    if _has_file(name, "modules.json"):
        return _sentence_embedder(name)
    raise InputError(
        f"{name} is a {architecture}. `hf:` takes text, token and image classifiers and "
        "sentence-transformers models; wrap any other model in a file.py:function."
    )


def _classifier(name: str, head: str) -> Source:
    model, loading = getattr(transformers, f"AutoModelFor{head}").from_pretrained(
        name, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
    )
    if missing := sorted(loading["missing_keys"]):
        raise InputError(f"{name} has no trained weights for {', '.join(missing[:3])}.")
    config = model.config
    one_of_many = config.num_labels > 1 and config.problem_type in (
        None,
        "single_label_classification",
    )
    source = Source(
        Logits(model),
        task="classes" if one_of_many else "values",
        per_token=head == "TokenClassification",
        class_names=[[label, *label.split(", ")] for _, label in sorted(config.id2label.items())],
        settings=_settings(config),
    )
    if head == "ImageClassification":
        processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
        source.input_names = ["pixel_values"]
        source.transform = lambda image: processor(image, return_tensors="pt").pixel_values[0]
        source.settings = [source.settings, processor.to_dict()]
        return source
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    max_length = _max_length(model, tokenizer)
    source.text = TextInput.of(tokenizer, max_length)
    source.input_names = source.text.names
    source.library_predict = lambda texts: source.module(
        **tokenizer(texts, truncation=True, max_length=max_length, return_tensors="pt")
    )
    return source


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
