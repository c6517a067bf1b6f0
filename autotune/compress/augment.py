"""New inputs from the user's rows. The original labels them, so they need not make sense."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

MOST_SWAPPED, NEW_WORDS = 0.5, 0.7  # of a text's words; of those, from the lexicon
LEXICON_TOKENS = 60_000
SMALLEST_SIDE = 0.6  # of a crop, as a share of the image's
LEAST_IMAGE_SIDE = 8


def lexicon(tokenizer: Any) -> list[str]:
    """The words that are one token each, which tokenizers number roughly by frequency."""
    ids = range(min(tokenizer.get_vocab_size(), LEXICON_TOKENS))
    words = (word.strip() for word in tokenizer.decode_batch([[each] for each in ids]))
    return list(dict.fromkeys(word for word in words if word.isalpha() and len(word) > 1))


def augment(rows: Any, generator: np.random.Generator, words: Sequence[str] = ()) -> Any:
    """`rows` is what `predict` takes. Texts get some `words`, since a sample lacks most of them."""
    if isinstance(rows, list) and isinstance(rows[0], str):
        return _texts(rows, generator, words)
    if isinstance(rows, list) and isinstance(rows[0], np.ndarray):  # of several shapes
        return [augment(row[None], generator)[0] for row in rows]
    if isinstance(rows, list):
        sides = (_texts(list(side), generator, words) for side in zip(*rows, strict=True))
        return list(zip(*sides, strict=True))
    if isinstance(rows, dict):
        return {name: augment(array, generator) for name, array in rows.items()}
    if rows.dtype.kind != "f":
        return rows
    if rows.ndim == 4 and min(rows.shape[2:]) >= LEAST_IMAGE_SIDE:
        rows = np.stack([_crop(image, generator) for image in rows])
    return _blend(rows, generator)


def _texts(texts: list[str], generator: np.random.Generator, known: Sequence[str]) -> list[str]:
    # Scripts without spaces are cut between characters.
    spaced = sum(text.count(" ") for text in texts) * 20 >= sum(map(len, texts))
    rows = [text.split() if spaced else list(text) for text in texts]
    vocabulary = [word for words in rows for word in words]

    def span(words: list[str]) -> list[str]:
        length = int(generator.integers(len(words) // 3, len(words), endpoint=True))
        start = int(generator.integers(0, len(words) - length, endpoint=True))
        return words[start : start + max(length, 1)]

    def another() -> str:
        if known and generator.random() < NEW_WORDS:
            return known[int(len(known) * generator.random() ** 2)]  # common ones more often
        return vocabulary[generator.integers(len(vocabulary))]

    def change(words: list[str]) -> list[str]:
        kind = generator.integers(3)
        if kind == 0:
            words = span(words)
        elif kind == 1:
            other = rows[generator.integers(len(rows))]
            words = words[: len(words) // 2] + other[len(other) // 2 :]
        share = generator.uniform(0, MOST_SWAPPED)
        return [another() if generator.random() < share else word for word in words]

    return [(" " if spaced else "").join(change(words)) for words in rows]


def _crop(image: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    sides = np.array(image.shape[1:])
    height, width = (sides * generator.uniform(SMALLEST_SIDE, 1, 2)).round().astype(int)
    top, left = generator.integers(0, sides - (height, width), endpoint=True)
    window = torch.from_numpy(image[None, :, top : top + height, left : left + width].copy())
    resized = nn.functional.interpolate(window, image.shape[1:], mode="bilinear")[0].numpy()
    return resized[..., ::-1] if generator.random() < 0.5 else resized


def _blend(rows: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """Mostly a little of another row, which reaches the space between classes."""
    shares = generator.beta(0.3, 1.5, (len(rows), *[1] * (rows.ndim - 1))).astype(rows.dtype)
    return np.asarray(rows + shares * (rows[generator.permutation(len(rows))] - rows))
