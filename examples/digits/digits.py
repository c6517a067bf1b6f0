"""A small CNN for scikit-learn's digits, trained when it is asked for, and data to check it on."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

TRAINING_ROWS = 600


def _digits() -> tuple[torch.Tensor, torch.Tensor]:
    from sklearn.datasets import load_digits

    digits = load_digits()
    order = torch.randperm(len(digits.target), generator=torch.Generator().manual_seed(0))
    images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
    return images[order], torch.tensor(digits.target)[order]


def _block(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()
    )


def model() -> nn.Module:
    torch.manual_seed(0)
    network = nn.Sequential(
        _block(1, 32),
        _block(32, 64),
        nn.MaxPool2d(2),
        _block(64, 128),
        nn.Flatten(),
        nn.Linear(128 * 4 * 4, 256),
        nn.ReLU(),
        nn.Linear(256, 10),
    )
    images, labels = (tensor[:TRAINING_ROWS] for tensor in _digits())
    optimizer = torch.optim.Adam(network.parameters(), lr=1e-3)
    for _ in range(6):
        for batch in torch.randperm(TRAINING_ROWS).split(50):
            optimizer.zero_grad()
            nn.functional.cross_entropy(network(images[batch]), labels[batch]).backward()
            optimizer.step()
    return network


def data() -> TensorDataset:
    return TensorDataset(*(tensor[TRAINING_ROWS:] for tensor in _digits()))
