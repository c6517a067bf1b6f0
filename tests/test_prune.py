import copy

import pytest
import torch
from torch import nn

from autotune.compress.prune import prune
from tests.samples import shapes


def weights(module):
    return sum(weight.numel() for weight in module.parameters())


def test_tensors_shrink_and_answers_survive():
    torch.manual_seed(0)
    original = shapes.model().eval()
    images = torch.from_numpy(shapes.bars(400, seed=1)[0])
    pruned = prune(copy.deepcopy(original), 0.5, [images[:3]], [[images[:200]]])
    assert weights(pruned) < 0.3 * weights(original)
    assert (
        pruned(images[200:]).argmax(1) == original(images[200:]).argmax(1)
    ).float().mean() > 0.95


def test_channels_that_the_others_determine_cost_nothing():
    torch.manual_seed(0)
    original = nn.Sequential(nn.Linear(4, 64), nn.Linear(64, 2, bias=False))
    rows = torch.randn(100, 4)
    pruned = prune(copy.deepcopy(original), 0.5, [rows[:3]], [[rows]])
    assert pruned[0].weight.shape == (32, 4)
    torch.testing.assert_close(pruned(rows), original(rows), atol=1e-2, rtol=0)


class FixedHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.split, self.join = nn.Linear(8, 32), nn.Linear(32, 8)
        self.up, self.down = nn.Linear(8, 64), nn.Linear(64, 8)

    def forward(self, x):
        x = x + self.join(self.split(x).view(-1, 4, 8).softmax(-1).flatten(1))
        return x + self.down(self.up(x).relu())


def test_a_width_that_the_code_fixes_is_left_as_it_was():
    original, rows = FixedHeads(), torch.randn(50, 8)
    pruned = prune(copy.deepcopy(original), 0.5, [rows[:3]], [[rows]])
    assert torch.equal(pruned.join.weight, original.join.weight)
    assert (pruned.split.out_features, pruned.up.out_features) == (32, 32)


def test_a_model_with_nothing_to_prune_says_so():
    rows = torch.randn(5, 4)
    with pytest.raises(ValueError, match="no hidden width"):
        prune(nn.Sequential(nn.Linear(4, 2)), 0.5, [rows], [[rows]])
