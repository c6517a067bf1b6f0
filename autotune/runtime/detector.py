"""Around a DETR-like model: photos to its pixels, and its queries to boxes in each photo."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from .cascade import log_softmax


@dataclass(frozen=True)
class Detector:
    size: dict[str, int]  # height and width, or shortest_edge and perhaps longest_edge
    resample: int
    scale: list[float]  # of each colour
    offset: list[float]
    exclusive: bool  # a query names one class or none; otherwise each class has its own chance
    threshold: float

    def pixels(self, photos: Any) -> list[np.ndarray]:
        """Never padded, so that a photo's boxes do not depend on the others in its call."""
        from PIL import Image

        scale, offset = (np.float32(each)[:, None, None] for each in (self.scale, self.offset))  # type: ignore[arg-type,index]
        found = []
        for photo in map(_colours, photos):
            size = self._sides(*photo.shape[:2])[::-1]
            resized = np.asarray(Image.fromarray(photo).resize(size, self.resample))
            found.append(np.ascontiguousarray(resized.transpose(2, 0, 1)) * scale + offset)
        return found

    def boxes(self, outputs: Mapping[str, np.ndarray], photos: Any) -> list[dict[str, np.ndarray]]:
        found = []
        rows = zip(outputs["logits"], outputs["pred_boxes"], map(_colours, photos), strict=True)
        for logits, boxes, photo in rows:
            if self.exclusive:
                chances = np.exp(log_softmax(logits))[:, :-1]
                chances[chances < chances.max(axis=1, keepdims=True)] = 0
            else:
                chances = np.exp(-np.logaddexp(0, -logits))
            queries, labels = np.nonzero(chances > self.threshold)
            middles, halves = boxes[queries, :2], boxes[queries, 2:] / 2
            sides = np.array(photo.shape[1::-1] * 2, np.float32)
            corners = np.hstack([middles - halves, middles + halves]) * sides
            found.append({"boxes": corners, "scores": chances[queries, labels], "labels": labels})
        return found

    def _sides(self, height: int, width: int) -> tuple[int, int]:
        if "height" in self.size:
            return self.size["height"], self.size["width"]
        short, long = sorted((height, width))
        wanted = min(
            self.size["shortest_edge"], self.size.get("longest_edge", np.inf) * short / long
        )
        if round(wanted) != short:
            short, long = max(round(wanted), 1), int(wanted * long / short)
        return (long, short) if width < height else (short, long)


def _colours(photo: Any) -> np.ndarray:
    array = np.asarray(photo.convert("RGB") if hasattr(photo, "convert") else photo)
    if array.dtype != np.uint8 or array.shape[2:] != (3,):
        raise ValueError("Pass a list of PIL images, or of uint8 arrays (height, width, 3).")
    return array
