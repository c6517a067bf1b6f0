"""A loaded model, whatever it came from."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from autotune.errors import InputError
from autotune.workload.metrics import Task


@dataclass
class TextInput:
    tokenizer: Any  # a tokenizers.Tokenizer that truncates and does not pad
    names: list[str]
    padding: dict[str, int]
    prompt: str = ""

    @classmethod
    def of(cls, tokenizer: Any, max_length: int, prompt: str = "") -> "TextInput":
        """From a transformers tokenizer."""
        from tokenizers import Tokenizer

        if not hasattr(tokenizer, "backend_tokenizer"):
            raise InputError("The model's tokenizer has no `tokenizers` form, which serving needs.")
        served = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        served.no_padding()
        served.enable_truncation(max_length, direction=tokenizer.truncation_side)
        names = ["input_ids", "attention_mask"]
        if "token_type_ids" in tokenizer.model_input_names:
            names.append("token_type_ids")
        padding = {
            "input_ids": tokenizer.pad_token_id or 0,
            "token_type_ids": tokenizer.pad_token_type_id,
        }
        return cls(served, names, padding, prompt)


@dataclass
class Source:
    module: torch.nn.Module
    task: Task | None = None  # None: told from the labels and outputs
    per_token: bool = False
    text: TextInput | None = None
    transform: Callable[[Any], Any] | None = None  # a PIL image -> one row
    input_names: list[str] = field(default_factory=list)  # forward's arguments
    required_inputs: int = 1
    class_names: list[list[str]] = field(default_factory=list)  # each class's spellings
    code_root: Path | None = None
    code_files: set[Path] = field(default_factory=set)
    imports: set[str] = field(default_factory=set)  # top-level modules that the code names
    settings: Any = None  # whatever else decides its outputs, for the fingerprint
    # The library's own way from texts to outputs, against which ours is checked.
    library_predict: Callable[[list[str]], Any] | None = None
