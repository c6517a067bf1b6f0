"""Small models that other tools convert without a word, and wrongly."""

import collections
import dataclasses

import torch
from torch import nn

Pair = collections.namedtuple("Pair", "zebra apple")


@dataclasses.dataclass
class Answer:
    second: Pair
    first: dict


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(6, 64), nn.BatchNorm1d(64), nn.Dropout(), nn.ReLU())
        self.head = nn.Linear(64, 6)

    def forward(self, x):
        return self.head(self.body(x))


class BranchOnRows(Base):
    def forward(self, x):
        return super().forward(x) * (-1 if x.shape[0] > 40 else 1)


class CountsRows(Base):
    def forward(self, x):
        return torch.stack(
            [super(CountsRows, self).forward(x[at, None])[0] for at in range(len(x))]
        )


class BranchOnValue(Base):
    def forward(self, x):
        return super().forward(x / 1000 if x.max() > 100 else x)


class Nested(Base):
    def forward(self, x, scale=None):
        y = super().forward(x if scale is None else x * scale)
        return Answer(Pair(y + 1, y + 2), {"z": y + 3, "a": (y + 4, None)})


class InPlace(Base):
    def forward(self, x):
        return super().forward(x.mul_(2).view(-1, 2, 3).flatten(1))


class Tied(Base):
    def __init__(self):
        super().__init__()
        self.again = nn.Linear(6, 64)
        self.again.weight = self.body[0].weight

    def forward(self, x):
        return self.head(self.body(x) + self.again(x.flip(1)))


class Large(Base):
    def __init__(self):
        super().__init__()
        self.body[0].weight.data *= 1e5
        self.body[1].running_var.fill_(1e10)


class Sequences(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Conv1d(2, 8, 3, padding=1)

    def forward(self, x):
        return self.mix(x).relu().mean(2)


class BranchOnLength(Sequences):
    def forward(self, x):
        return super().forward(x[:, :, :512] if x.shape[2] > 512 else x)


class CountsLength(Sequences):
    def forward(self, x):
        return super().forward(x) * int(x.shape[2])


class Images(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Conv2d(1, 4, 3)

    def forward(self, x):
        return self.mix(x).sum((2, 3)) / (x.shape[2] * x.shape[3])


class CountsPixels(Images):
    def forward(self, x):
        return super().forward(x) * float(x.shape[2])


def sequences():
    return [torch.randn(2, 10 + at % 9) for at in range(60)]


def images():
    return [torch.randn(1, 10 + at % 3, 12 + at % 5) for at in range(60)]


class Attention(nn.Module):
    """Attends only to the tokens that pass a test of their values, which no graph can hold."""

    def __init__(self, width):
        super().__init__()
        self.mix, self.join = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x):
        query, key, value = self.mix(x).chunk(3, dim=2)
        scores = query @ key.mT / key.shape[2] ** 0.5
        if scores.abs().max() > 1000:
            scores = scores.tanh()
        return self.join(scores.softmax(2) @ value)


class Attends(nn.Module):
    def __init__(self, width=128):
        super().__init__()
        self.tokens = nn.Linear(8, width)
        self.attention = Attention(width)
        self.mix = nn.Sequential(
            nn.Linear(width, 8 * width), nn.GELU(), nn.Linear(8 * width, width)
        )
        self.head = nn.Linear(width, 3)

    def forward(self, image):
        x = self.tokens(image[:, 0])
        x = x + self.attention(x)
        return self.head((x + self.mix(x)).mean(1))
