"""Wrappers that give every model one shape: tensors in by position, a flat tuple out.

They are pickled by value into eager models, so they may use nothing of autotune.
"""

import dataclasses
import io
from collections.abc import Mapping
from typing import Any

import torch

LENGTHS = "<lengths>"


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


def joined(entries: Any) -> dict[str, torch.Tensor]:
    """A list with an entry a row, such as each image's boxes, as one tensor a name."""
    rows = list(map(flatten, entries))
    lengths = [{len(tensor) for tensor in row.values()} for row in rows]
    if any(len(each) != 1 for each in lengths):
        raise ValueError("the tensors that forward returns for one row must be equally long")
    tensors = {name: torch.cat([row[name] for row in rows]) for name in rows[0]}
    return tensors | {LENGTHS: torch.tensor([each.pop() for each in lengths])}


class Flat(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, keywords: list[str] | None) -> None:
        super().__init__()
        self.model = model
        self.keywords = keywords
        self.output_names: list[str] = []
        self.listed = False

    def call(self, *inputs: torch.Tensor) -> Any:
        if self.keywords is None:
            return self.model(*inputs)
        return self.model(**dict(zip(self.keywords, inputs, strict=True)))

    def named_outputs(self, *inputs: torch.Tensor) -> dict[str, torch.Tensor]:
        return (joined if self.listed else flatten)(self.call(*inputs))

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        outputs = self.named_outputs(*inputs)
        return tuple(outputs[name] for name in self.output_names)


class Logits(torch.nn.Module):
    """A transformers classifier or language model."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, **inputs: torch.Tensor) -> torch.Tensor:
        return self.model(**inputs, return_dict=True).logits


class Queries(torch.nn.Module):
    """A transformers detector."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixel_values: torch.Tensor) -> dict[str, torch.Tensor]:
        found = self.model(pixel_values=pixel_values, return_dict=True)
        return {"logits": found.logits, "pred_boxes": found.pred_boxes}


class Exported(torch.nn.Module):
    """A `.pt2` archive, whose graph can neither be pickled nor change its mode."""

    def __init__(self, archive: bytes) -> None:
        from torch.export.passes import move_to_device_pass

        super().__init__()
        self.archive = archive
        self.program = move_to_device_pass(torch.export.load(io.BytesIO(archive)), "cpu")
        self.network = self.program.module()  # TorchScript reserves `graph`
        specs = self.program.graph_signature.input_specs
        self.arguments = [each.arg for each in specs if each.kind.name == "USER_INPUT"]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.archive,)

    def train(self, mode: bool = True) -> "Exported":
        return self

    def forward(self, *inputs: torch.Tensor) -> Any:
        tensors = iter(inputs)
        leaves = [e.value if hasattr(e, "value") else next(tensors) for e in self.arguments]
        arguments, keywords = self.program.call_spec.in_spec.unflatten(leaves)
        return self.network(*arguments, **keywords)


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
