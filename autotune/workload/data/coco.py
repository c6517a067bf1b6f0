"""COCO's annotation files."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from autotune.errors import InputError, as_input_error
from autotune.workload.data.rows import Rows

_REQUIRED = {
    "images": ("id", "file_name"),
    "categories": ("id", "name"),
    "annotations": ("category_id",),
}


def read_coco(path: Path) -> Rows:
    content = json.loads(path.read_bytes())
    if not isinstance(content, dict) or not content.get("images"):
        raise InputError(f"{path} lists no `images`, as COCO's files do. Save a table as .jsonl.")
    for section, keys in _REQUIRED.items():
        for number, each in enumerate(content.get(section, ()), 1):
            if key := next((e for e in keys if not isinstance(each, dict) or e not in each), None):
                raise InputError(f"{path}: entry {number} of `{section}` has no `{key}`.")
    images = content["images"]
    names = {each["id"]: str(each["name"]) for each in content.get("categories", ())}
    objects: dict[Any, dict[str, list[Any]]] = {
        each["id"]: {"boxes": [], "labels": [], "names": [], "iscrowd": []} for each in images
    }
    if len(objects) < len(images):
        raise InputError(f"{path}: two images share an `id`.")
    for number, each in enumerate(content.get("annotations", ()), 1):
        if each.get("image_id") not in objects or len(each.get("bbox") or ()) != 4:
            raise InputError(f"{path}: annotation {number} needs a listed `image_id` and a `bbox`.")
        with as_input_error(f"{path}: the `bbox` of annotation {number} must be four numbers"):
            left, top, width, height = np.asarray_chkfinite(each["bbox"], float).tolist()
        found = objects[each["image_id"]]
        found["boxes"].append([left, top, left + width, top + height])
        found["labels"].append(int(each["category_id"]))
        found["names"].append(names.get(each["category_id"]))
        found["iscrowd"].append(int(each.get("iscrowd") or 0))
    files = [each["file_name"].replace("\\", "/") for each in images]
    folder = _image_folder(path, files[0])
    if absent := next((name for name in files if not (folder / name).is_file()), None):
        raise InputError(f"{path}: there is no image {absent} in {folder}.")
    labels = list(objects.values()) if content.get("annotations") else None
    return Rows(str(path), images=[folder / name for name in files], labels=labels)


def _image_folder(path: Path, first_file: str) -> Path:
    """Beside the file, or where annotations/instances_val.json has them: val/ or images/."""
    split = path.stem.removeprefix("instances_")
    folders = [
        parent / name
        for parent in (path.parent, path.parent.parent)
        for name in ("", split, f"images/{split}", "images")
    ]
    return next((each for each in folders if (each / first_file).is_file()), path.parent)
