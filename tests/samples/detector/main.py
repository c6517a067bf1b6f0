"""A user's detector, spread over several files. It finds bright squares."""

import numpy as np
import torch
from finder.network import Backbone
from torch import nn


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = Backbone()
        self.classes = ["red", "green"]

    def forward(self, images):
        from finder.suppression import peaks

        return [peaks(heat) for heat in self.backbone(images)]


def pixels(images):
    return [image.transpose(2, 0, 1).astype(np.float32) / 255 for image in images]


def model():
    torch.manual_seed(0)
    return Detector()
