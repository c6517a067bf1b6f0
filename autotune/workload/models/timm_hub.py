"""`timm:` models."""

from typing import Any

import timm
import timm.data

from autotune.workload.models.source import Source


def load(name: str) -> Source:
    return describe(timm.create_model(name, pretrained=True))


def describe(model: Any) -> Source:
    preprocessing = timm.data.resolve_model_data_config(model)
    return Source(
        model,
        task="classes" if model.num_classes else "embeddings",
        transform=timm.data.create_transform(**preprocessing),
        input_names=["x"],
        class_names=_class_names(model),
        settings=preprocessing,
    )


def _class_names(model: Any) -> list[list[str]]:
    if names := model.pretrained_cfg.get("label_names"):
        return [[name] for name in names]
    if (subset := timm.data.infer_imagenet_subset(model)) is None:
        return []
    imagenet = timm.data.ImageNetInfo(subset)
    descriptions = imagenet.label_descriptions(detailed=True)
    return [
        [synset, description, *description.split(", ")]
        for synset, description in zip(imagenet.label_names(), descriptions, strict=True)
    ]
