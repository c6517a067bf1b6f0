"""A small MLP for UCI Letter Recognition, trained as it is loaded."""

from pathlib import Path

import pandas as pd
import torch
from torch import nn

STEPS, BATCH_ROWS = 1500, 128


def model() -> nn.Module:
    table = pd.read_csv(Path(__file__).with_name("training.csv"))
    labels = torch.tensor(pd.factorize(table.pop("letter"), sort=True)[0])
    rows = torch.tensor(table.to_numpy(), dtype=torch.float32)
    hidden = (nn.Linear(16, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU())
    network = nn.Sequential(nn.BatchNorm1d(16), *hidden, nn.Linear(256, 26))
    optimizer = torch.optim.Adam(network.parameters(), 3e-3)
    for batch in torch.randint(len(rows), (STEPS, BATCH_ROWS)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(rows[batch]), labels[batch]).backward()
        optimizer.step()
    return network
