"""A downloaded MLflow model."""

import sys
from pathlib import Path
from typing import Any

import torch
import yaml

from autotune.errors import InputError, require_extra
from autotune.workload import usercode
from autotune.workload.models import graphs, python
from autotune.workload.models.source import Source


def load(name: str) -> Source:
    folder = Path(name)
    if not (folder / "MLmodel").exists():
        raise InputError("That URI holds files, but no MLflow model.")
    flavours = yaml.safe_load((folder / "MLmodel").read_bytes())["flavors"]
    for flavour, read in _READERS.items():
        if flavour in flavours:
            return read(folder, flavours[flavour])
    raise InputError(
        f"The MLflow model has the flavours {', '.join(flavours)}, and none of {', '.join(_READERS)}."
    )


def _pytorch(folder: Path, flavour: dict[str, Any]) -> Source:
    data = folder / flavour["model_data"]
    if (data / "model.pt2").exists():
        return graphs.load(str(data / "model.pt2"))
    code = folder / (flavour.get("code") or "code")
    sys.path.insert(0, str(code))
    source = python.describe(torch.load(data / "model.pth", "cpu", weights_only=False))
    source.code_root = code
    source.code_files |= set(code.rglob("*.py"))
    for file in code.glob("*.py"):
        source.imports |= usercode.imported_by(file)[1]
    # Classes that were pickled by value have no file whose change would show.
    source.settings = [
        source.settings,
        yaml.safe_load((folder / "MLmodel").read_bytes())["model_uuid"],
    ]
    return source


def _transformers(folder: Path, flavour: dict[str, Any]) -> Source:
    require_extra("hf", "transformers", "tokenizers")
    from autotune.workload.models import huggingface

    if "model_binary" not in flavour:
        raise InputError(
            "The MLflow model holds no weights, only a reference or an adapter. "
            "Log it with `save_pretrained=True`, or name it as hf:ID."
        )
    components = [folder / "components" / name for name in ("tokenizer", "image_processor")]
    beside = next((str(each) for each in components if each.is_dir()), None)
    return huggingface.load(str(folder / flavour["model_binary"]), beside)


def _sentence_transformers(folder: Path, _: dict[str, Any]) -> Source:
    require_extra("hf", "transformers", "tokenizers")
    from autotune.workload.models import huggingface

    return huggingface.load(str(folder / "model.sentence_transformer"))


_READERS = {
    "sentence_transformers": _sentence_transformers,
    "transformers": _transformers,
    "pytorch": _pytorch,
    "onnx": lambda folder, flavour: graphs.load(str(folder / flavour["data"])),
}
