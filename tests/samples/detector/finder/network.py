import torch
from torch import nn

SIDE = 9


class Backbone(nn.Module):
    def __init__(self):
        super().__init__()
        layers = [nn.Conv2d(3, 32, 1)]
        for _ in range(6):
            layers += [nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()]
        self.texture = nn.Sequential(*layers, nn.Conv2d(32, 2, 1))
        self.squares = nn.Conv2d(3, 2, SIDE, padding=SIDE // 2, bias=False)
        self.squares.weight.data = (
            torch.eye(2, 3)[..., None, None].repeat(1, 1, SIDE, SIDE) / SIDE**2
        )

    def forward(self, images):
        return self.squares(images) + 0.01 * self.texture(images)
