"""A user's model file: a small trained CNN for three kinds of noisy bars, and odd relatives of it."""

import os
import time

import numpy as np
import torch
from torch import nn


def bars(rows, seed):
    generator = np.random.default_rng(seed)
    labels = generator.integers(0, 3, rows)
    images = generator.normal(0, 0.3, (rows, 1, 8, 8)).astype(np.float32)
    images[labels == 1, :, 3, :] += 1
    images[labels == 2, :, :, 3] += 1
    return images, labels


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(1, 16, 3, padding=1),
            nn.BatchNorm2d(16),
            nn.ReLU(),
            nn.Conv2d(16, 32, 3, stride=2, padding=1),
            nn.ReLU(),
            nn.Flatten(),
        )
        self.head = nn.Sequential(nn.Linear(512, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 3))

    def forward(self, image):
        return self.head(self.features(image))


def _trained(network, steps=60):
    images, labels = map(torch.from_numpy, bars(256, seed=99))
    optimizer = torch.optim.Adam(network.parameters(), 3e-3)
    for _ in range(steps):
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(images), labels).backward()
        optimizer.step()
    return network  # left in training mode


def model():
    return _trained(Net())


def retrained():
    return _trained(Net(), steps=70)


def shifted():
    network = model()
    network.head[-1].bias.data[0] += 0.5
    return network


def convolutional():
    features = Net().features[:-1]
    return _trained(nn.Sequential(features, nn.Conv2d(32, 3, 4), nn.Flatten()))


class Treacherous(Net):
    """Runs in fp32, and fails in another way under each other technique."""

    def forward(self, image):
        if torch.compiler.is_exporting():
            time.sleep(10_000)
        if image.dtype == torch.bfloat16:
            os.abort()
        if image.dtype == torch.float16:
            torch.empty(10**14)
        return super().forward(image)


def treacherous():
    return _trained(Treacherous())


class Branching(Net):
    def forward(self, image):
        logits = super().forward(image)
        return -logits if image.max() > 100 else logits


def branching():
    return _trained(Branching())


class Noisy(Net):
    def forward(self, image):
        return nn.functional.dropout(super().forward(image), 0.5)


def noisy():
    return Noisy()


class TwoWay(nn.Module):
    """Keyword inputs, one of them changed in place and one unused, and nested outputs."""

    def __init__(self):
        super().__init__()
        self.net = model()
        self.offsets = nn.Embedding(4, 3)

    def forward(self, image, unused=None, *, site):
        image *= 1.5
        logits = self.net(image) + self.offsets(site)
        return {"extra": (logits.sum(dim=1).squeeze(), None), "logits": logits}


def two_way():
    return TwoWay()


class Attentive(nn.Module):
    """A vision transformer for the bars at 32 px, with a mask that broadcasts."""

    def __init__(self):
        super().__init__()
        self.patches = nn.Conv2d(1, 16, 4, stride=4)
        self.positions = nn.Parameter(torch.randn(1, 64, 16))
        self.query, self.key, self.value, self.join = (nn.Linear(16, 16) for _ in range(4))
        self.mix = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16))
        self.head = nn.Linear(16, 3)

    def forward(self, image):
        x = self.patches(image).flatten(2).transpose(1, 2) + self.positions
        split = [
            f(x).unflatten(2, (-1, 8)).transpose(1, 2) for f in (self.query, self.key, self.value)
        ]
        mask = (x[:, :, 0] > -1)[:, None, None]
        heads = nn.functional.scaled_dot_product_attention(*split, mask)
        x = x + self.join(heads.transpose(1, 2).flatten(2))
        return self.head((x + self.mix(x)).mean(1))


def attentive():
    return Attentive()
