"""A `model:` reference -> the module and its preprocessing."""

import torch

from autotune.errors import InputError, as_input_error, require_extra
from autotune.workload.models.source import Source


def load_model(reference: str) -> Source:
    scheme, _, name = reference.partition(":")
    with as_input_error(f"Could not load {reference}"):
        if scheme == "hf":
            require_extra("hf", "transformers", "tokenizers")
            from autotune.workload.models.huggingface import load
        elif scheme == "timm":
            require_extra("timm", "timm")
            from autotune.workload.models.timm_hub import load
        elif ".py:" in reference:
            from autotune.workload.models.python import load

            name = reference
        else:
            raise InputError(
                f"`model` must be hf:ID_OR_FOLDER, timm:NAME or file.py:function, not {reference}."
            )
        source = load(name)
        source.module.eval().cpu()
        if any(weight.element_size() < 4 for weight in _float_weights(source.module)):
            source.module.float()
        return source


def _float_weights(module: torch.nn.Module) -> list[torch.Tensor]:
    return [weight for weight in module.parameters() if weight.is_floating_point()]
