"""Wrappers that give every model one shape: tensors in by position, a flat tuple out.

They are pickled by value into eager models, so they may use nothing of autotune.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch


def flatten(output: Any, name: str = "") -> dict[str, torch.Tensor]:
    """The tensors of any nested output, under dotted names. A bare tensor's name is ""."""
    if isinstance(output, torch.Tensor):
        return {name: output}
    if isinstance(output, Mapping):
        members = dict(output)
    elif dataclasses.is_dataclass(output):
        members = {field.name: getattr(output, field.name) for field in dataclasses.fields(output)}
    elif isinstance(output, tuple | list):
        positions = [str(index) if name else f"output_{index}" for index in range(len(output))]
        members = dict(zip(getattr(output, "_fields", positions), output, strict=True))
    elif output is None:
        members = {}
    else:
        raise TypeError(f"forward returned a {type(output).__name__} where a tensor is needed")
    tensors = {}
    for key, member in members.items():
        tensors.update(flatten(member, f"{name}.{key}" if name else str(key)))
    return tensors


class Flat(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, keywords: list[str] | None) -> None:
        super().__init__()
        self.model = model
        self.keywords = keywords
        self.output_names: list[str] = []

    def named_outputs(self, *inputs: torch.Tensor) -> dict[str, torch.Tensor]:
        if self.keywords is None:
            return flatten(self.model(*inputs))
        return flatten(self.model(**dict(zip(self.keywords, inputs, strict=True))))

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        outputs = self.named_outputs(*inputs)
        return tuple(outputs[name] for name in self.output_names)


class Logits(torch.nn.Module):
    """A transformers classifier."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, **inputs: torch.Tensor) -> torch.Tensor:
        return self.model(**inputs, return_dict=True).logits


class SentenceEmbedding(torch.nn.Module):
    """A sentence-transformers pipeline, with its own pooling, dense layers and normalisation."""

    def __init__(self, model: torch.nn.Module, width: int | None, prompt_length: int) -> None:
        super().__init__()
        self.model = model
        self.width = width
        self.prompt = {"prompt_length": prompt_length} if prompt_length else {}

    def forward(self, **inputs: torch.Tensor) -> torch.Tensor:
        embedding = self.model({**inputs, **self.prompt})["sentence_embedding"]
        return embedding[:, : self.width] if self.width else embedding
