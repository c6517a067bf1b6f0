"""Photos of several sizes with red and green squares, and their COCO file."""

import json
import shutil
from pathlib import Path

import numpy as np
from PIL import Image


def lay_out(project, count):
    shutil.copytree(
        Path(__file__).with_name("samples") / "detector", project.folder, dirs_exist_ok=True
    )
    (project.folder / "images").mkdir()
    generator, images, annotations = np.random.default_rng(0), [], []
    for at in range(count):
        pixels = generator.integers(0, 40, (40 + 8 * (at % 3), 56 + 4 * (at % 2), 3), np.uint8)
        for left in (2, 30)[: at % 3]:
            colour, top = int(generator.integers(2)), int(generator.integers(1, 30))
            pixels[top : top + 9, left : left + 9, colour] = generator.integers(200, 255)
            annotations.append(
                {"image_id": at, "category_id": 7 - colour, "bbox": [left, top, 9, 9]}
            )
        Image.fromarray(pixels).save(project.folder / f"images/{at}.png")
        images.append({"id": at, "file_name": f"{at}.png"})
    categories = [{"id": 6, "name": "Green"}, {"id": 7, "name": "Red"}]
    content = {"images": images, "annotations": annotations, "categories": categories}
    (project.folder / "coco.json").write_text(json.dumps(content))
    project.configure(model="main.py:model", data="coco.json", preprocess="main.py:pixels")
