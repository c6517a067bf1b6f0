"""A loaded model, whatever it came from."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from autotune.errors import InputError
from autotune.phrases import listing
from autotune.workload.bundle import Form
from autotune.workload.data.rows import find, stacked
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
    # The library's own way from rows to outputs, against which ours is checked.
    library_predict: Callable[[list[Any]], Any] | None = None
    form: Form = "module"
    input_types: dict[str, str] = field(default_factory=dict)  # that a graph fixes
    batch_limits: list[int] | None = None  # the fewest and most rows that a graph takes
    linear_share: float | None = None  # of a graph, which has no layers to count
    onnx_file: Path | None = None
    detector: dict[str, Any] | None = None
    preprocess: Callable[[Any], Any] | None = None

    def as_arguments(self, arrays: dict[str, np.ndarray], origin: str) -> dict[str, np.ndarray]:
        """Named after forward's arguments, in their order, in the model's types."""
        arguments = self.input_names
        matched = {find(name, arguments, origin, required=False): a for name, a in arrays.items()}
        if None not in matched:
            arrays = {name: matched[name] for name in arguments if name in matched}
        elif len(arrays) == 1 and arguments:
            arrays = {arguments[0]: next(iter(arrays.values()))}
        elif arguments and len(arrays) > len(arguments):
            raise InputError(
                f"{origin} has {listing(list(arrays))}; forward takes {listing(arguments)}."
            )
        elif self.form != "module" and len(arrays) > 1 and "input_0" not in arrays:
            raise InputError(
                f"{origin} has {listing(list(arrays))}; the graph takes {listing(arguments)}."
            )
        doubles = any(each.dtype == torch.float64 for each in self.module.parameters())
        floats = "float64" if doubles else "float32"
        return {name: _cast(a, self.input_types.get(name), floats) for name, a in arrays.items()}


def _cast(array: np.ndarray, wanted: str | None, floats: str) -> np.ndarray:
    if array.dtype == object:
        return stacked([_cast(row, wanted, floats) for row in array], uneven=True)
    cast = array.astype(wanted or (floats if array.dtype.kind == "f" else array.dtype), copy=False)
    if cast.dtype.kind != "f" and cast is not array and not np.array_equal(cast, array):
        raise InputError(f"The model takes {wanted} values, which the data does not hold.")
    return cast
