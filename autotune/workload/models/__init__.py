"""A `model:` reference -> the module and its preprocessing."""

from pathlib import Path

import torch

from autotune.config import GIVEN_SUFFIX, is_model_file
from autotune.errors import InputError, as_input_error, require_extra
from autotune.workload.models.source import Source


def load_model(reference: str, downloaded: Path | None = None) -> Source:
    """An MLflow model is `downloaded` already."""
    scheme, _, name = reference.partition(":")
    with as_input_error(f"Could not load {reference}"):
        if downloaded:
            from autotune.workload.models.flavours import load

            name = str(downloaded)
        elif scheme == "hf":
            require_extra("hf", "transformers", "tokenizers")
            from autotune.workload.models.huggingface import load
        elif scheme == "timm":
            require_extra("timm", "timm")
            from autotune.workload.models.timm_hub import load
        elif ".py:" in reference:
            from autotune.workload.models.python import load

            name = reference
        elif reference.endswith(GIVEN_SUFFIX):
            from autotune.workload.models.given import load

            name = reference
        elif is_model_file(reference):
            from autotune.workload.models.graphs import load

            name = reference
        else:
            raise InputError(
                "`model` must be hf:ID_OR_FOLDER, timm:NAME, file.py:function, models:/NAME@ALIAS, "
                f"runs:/ID/PATH, a .pt2 file or an .onnx file, not {reference}."
            )
        source = load(name)
        source.module.eval().cpu()
        halved = any(weight.element_size() < 4 for weight in _float_weights(source.module))
        if halved and source.form == "module":
            source.module.float()
        return source


def _float_weights(module: torch.nn.Module) -> list[torch.Tensor]:
    return [weight for weight in module.parameters() if weight.is_floating_point()]
