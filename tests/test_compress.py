import copy
import itertools
from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
import transformers
from torch import nn

from autotune.compress import merging
from autotune.compress import recover as recovery
from autotune.compress.augment import augment
from autotune.compress.balance import balance
from autotune.compress.downsample import downsample
from autotune.compress.layers import Constant
from autotune.compress.prune import prune, rank_parts
from autotune.compress.rounding import rounded
from autotune.workload.adapters import Flat, Logits
from tests import hub
from tests.samples import shapes

pytestmark = pytest.mark.alone


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def flat(model, keywords=None):
    module = Flat(model, keywords).eval()
    module.output_names = [""]
    return module


def weights(module):
    return sum(weight.numel() for weight in module.parameters())


def pruned(module, ratio, *inputs, classes=False):
    example, module = [each[:3] for each in inputs], copy.deepcopy(module)
    prune(module, ratio, example, rank_parts(module, example, [inputs] * 3, classes))
    return module


def error(module, original, *inputs):
    with torch.no_grad():
        [found], [expected] = module(*inputs), original(*inputs)
    return float((found - expected).norm() / (expected - expected.mean(0)).norm())


def bert():
    sizes = hub.SIZES | {"num_attention_heads": 4, "initializer_range": 0.2}
    model = transformers.BertForSequenceClassification(
        transformers.BertConfig(vocab_size=20, **sizes)
    )
    return flat(Logits(model), ["input_ids"]), torch.randint(1, 20, (200, 9))


def timm_vit():
    model = timm.models.VisionTransformer(32, 4, num_classes=3, embed_dim=32, depth=2, num_heads=4)
    return flat(model), torch.randn(16, 3, 32, 32)


def hub_vit():
    config = transformers.ViTConfig(image_size=32, patch_size=4, num_labels=3, **hub.SIZES)
    model = Logits(transformers.ViTForImageClassification(config))
    return flat(model, ["pixel_values"]), torch.randn(16, 3, 32, 32)


def resnet():
    model = timm.models.ResNet(
        timm.models.resnet.BasicBlock, (1, 1, 1, 1), 3, channels=(16,) * 4, zero_init_last=False
    )
    return flat(model), torch.randn(16, 3, 64, 64)


def test_tensors_shrink_and_answers_survive():
    original = flat(shapes.model())
    images = torch.from_numpy(shapes.bars(400, seed=1)[0])
    smaller = pruned(original, 0.6, images[:200], classes=True)
    assert weights(smaller) < 0.6 * weights(original)
    [found], [expected] = smaller(images[200:]), original(images[200:])
    assert (found.argmax(1) == expected.argmax(1)).float().mean() > 0.95


def test_channels_that_the_others_determine_cost_nothing():
    original = flat(nn.Sequential(nn.Linear(4, 64), nn.Linear(64, 2, bias=False)))
    rows = torch.randn(100, 4)
    smaller = pruned(original, 0.4, rows)
    assert smaller.model[0].weight.shape == (32, 4)
    assert error(smaller, original, rows) < 0.01


@pytest.mark.parametrize("build", [bert, timm_vit, hub_vit, resnet])
def test_a_deeper_cut_is_smaller_and_runs_on_other_rows(build):
    original, rows = build()
    shallow, deep = (pruned(original, ratio, rows) for ratio in (0.2, 0.7))
    assert weights(deep) < weights(shallow) < weights(original)
    assert deep(rows[:5])[0].shape == original(rows[:5])[0].shape


def test_the_head_and_the_branch_that_do_nothing_go_first():
    original, rows = bert()
    first, second = original.model.model.bert.encoder.layer
    with torch.no_grad():
        first.attention.output.dense.weight[:, 8:16] = 0
        second.output.dense.weight.zero_()
    for ratio in np.arange(0.05, 0.6, 0.03):  # the parts' shares of the time are measured
        smaller = pruned(original, ratio, rows)
        first, second = smaller.model.model.bert.encoder.layer
        if isinstance(second.output.dense, Constant) and first.attention.self.key.out_features < 32:
            break
    assert isinstance(second.output.dense, Constant)
    assert first.attention.self.key.out_features == 24
    assert error(smaller, original, rows) < 0.2


def test_the_deepest_cut_leaves_the_only_path_through_a_model():
    layers = [nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 3)]
    original, rows = flat(nn.Sequential(*layers)), torch.randn(500, 4)
    smaller = pruned(original, 0.95, rows)
    assert weights(smaller) < 0.05 * weights(original)
    assert error(smaller, original, rows) < 0.5


class Tagger(nn.Module):
    """Of its table's 64 columns, three directions reach the output."""

    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(600, 64), nn.Linear(64, 3)

    def forward(self, words):
        return self.head(self.table(words))


def test_pruning_by_size_narrows_a_table_to_what_the_outputs_read():
    original, words = flat(Tagger()), torch.randint(600, (300, 9))
    smaller, example = copy.deepcopy(original), [words[:3]]
    rankings = rank_parts(smaller, example, [[words]] * 3, classes=False, by_size=True)
    assert error(smaller, original, words) < 1e-4
    prune(smaller, 0.6, example, rankings)
    assert weights(smaller) < 0.4 * weights(original)
    assert error(smaller, original, torch.arange(600)[None].T) < 0.01


class FixedWidth(nn.Module):
    def __init__(self):
        super().__init__()
        self.split, self.join = nn.Linear(8, 32), nn.Linear(32, 8)
        self.up, self.down = nn.Linear(8, 64), nn.Linear(64, 8)

    def forward(self, x):
        x = x + self.join(self.split(x).view(-1, 4, 8).softmax(-1).flatten(1))
        return x + self.down(self.up(x).relu())


def test_a_width_that_the_code_fixes_is_left_as_it_was():
    original = flat(FixedWidth())
    smaller = pruned(original, 0.4, torch.randn(50, 8)).model
    assert torch.equal(smaller.join.weight, original.model.join.weight)
    assert (smaller.split.out_features, smaller.up.out_features) == (32, 32)


def test_a_model_with_nothing_to_prune_says_so():
    with pytest.raises(ValueError, match="no neurons, heads or channels"):
        pruned(flat(nn.Sequential(nn.Linear(4, 2))), 0.5, torch.randn(5, 4))


@pytest.mark.parametrize("build", [timm_vit, hub_vit, resnet])
def test_downsampling_takes_the_same_images_and_computes_on_fewer_pixels(build, monkeypatch):
    original, images = build()
    monkeypatch.setattr("autotune.compress.downsample.find_attentions", lambda *_: [])
    downsample(smaller := copy.deepcopy(original), 0.5, [[images]], classes=True)
    seen = []
    first = next(layer for layer in smaller.modules() if isinstance(layer, nn.Conv2d))
    first.register_forward_hook(lambda _, inputs, __: seen.append(inputs[0].numel()))
    assert smaller(images)[0].shape == original(images)[0].shape
    assert 0.4 < seen[0] / images.numel() < 0.6


@pytest.mark.parametrize("build", [timm_vit, hub_vit])
def test_merging_tokens_that_are_alike_changes_nothing(build):
    original, images = build()
    for name, weight in original.named_parameters():
        weight.data.normal_(0, 0 if "pos" in name else 0.3)
    # Two kinds of patch, in unequal numbers: the merged ones must count for all their members.
    kinds = (torch.rand(16, 1, 8, 8) < 0.3).repeat_interleave(4, 2).repeat_interleave(4, 3)
    images = torch.where(kinds, images[..., :1, :1], images[..., 1:2, :1])
    images += 1e-4 * torch.randn_like(images)
    downsample(smaller := copy.deepcopy(original), 0.5, [[images]], classes=True)
    tokens = []
    for layer in smaller.modules():
        if isinstance(layer, nn.Linear):
            layer.register_forward_hook(lambda _, inputs, __: tokens.append(inputs[0].shape[1]))
    assert error(smaller, original, images) < 0.01
    assert tokens[0] == 65 and tokens[-2] < 30


@pytest.mark.parametrize("ratio", [0.1, 0.4, 0.67])
def test_the_merging_schedule_saves_its_ratio(ratio):
    counts = merging.schedule(196, 1, 12, ratio)
    assert counts[0] == 197 and counts == sorted(counts, reverse=True)
    assert np.mean(counts[:-1]) / 3 + np.mean(counts[1:]) * 2 / 3 == pytest.approx(
        197 * (1 - ratio), abs=2
    )


def test_balancing_changes_no_output_and_spares_int8():
    layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.GELU()]
    original, images = flat(nn.Sequential(*layers, nn.Conv2d(8, 2, 1))), torch.randn(16, 3, 9, 9)
    original.model[1].weight.data *= torch.logspace(0, 3, 8)
    original.model[3].weight.data /= torch.logspace(0, 3, 8)[:, None, None]
    balance(balanced := copy.deepcopy(original), [images[:3]], [[images]])
    assert error(balanced, original, images) == 0
    assert torch.equal(balanced.model[5].weight, original.model[5].weight)  # GELU would mind
    with rounded(balanced, 8), rounded(plain := copy.deepcopy(original), 8):
        assert error(balanced, original, images) < 0.3 * error(plain, original, images)


def test_a_model_of_one_image_size_says_so():
    fixed = flat(nn.Sequential(nn.Flatten(), nn.Linear(3 * 32 * 32, 2)))
    with pytest.raises(ValueError, match="smaller images"):
        downsample(fixed, 0.5, [[torch.randn(4, 3, 32, 32)]], classes=True)


def course(teacher, steps, **options):
    feeds = ([torch.randint(1, 20, (32, 9))] for _ in itertools.count())
    checks, clock = list(itertools.islice(feeds, 4)), itertools.count().__next__
    return recovery.Course(
        copy.deepcopy(teacher), feeds, checks, True, steps, clock=clock, **options
    )


def test_recovery_brings_a_cut_closer_to_the_original():
    original, rows = bert()
    smaller, unseen = pruned(original, 0.5, rows), torch.randint(1, 20, (500, 9))
    before = error(smaller, original, unseen)
    assert error(recovery.recover(smaller, course(original, 300)), original, unseen) < 0.9 * before


def test_recovery_that_learns_a_few_rows_by_heart_does_no_harm(monkeypatch):
    monkeypatch.setattr(recovery, "STEP_SIZE", 0.05)
    original, rows = bert()
    smaller, unseen = pruned(original, 0.2, rows), torch.randint(1, 20, (500, 9))
    rote = replace(course(original, 150), feeds=itertools.repeat([rows[:2]]))
    careful = recovery.recover(copy.deepcopy(smaller), rote)
    careless = recovery.recover(copy.deepcopy(smaller), replace(rote, checks=[[rows[:2]]]))
    errors = [error(each, original, unseen) for each in (careful, smaller, careless)]
    assert errors[0] < 1.05 * errors[1] < errors[2]


def test_aware_recovery_leaves_weights_on_the_grid_and_beats_rounding():
    original, _ = bert()
    with rounded(plain := copy.deepcopy(original), 4):
        unseen = torch.randint(1, 20, (500, 9))
    trained = recovery.recover(copy.deepcopy(original), course(original, 300, bits=4))
    weight = trained.model.model.bert.encoder.layer[0].intermediate.dense.weight
    assert max(len(row.unique()) for row in weight) <= 16
    assert error(trained, original, unseen) < 0.9 * error(plain, original, unseen)


@pytest.mark.parametrize(("saturates", "codes"), [(False, 127), (True, 63.5), (True, 64)])
def test_a_runtimes_int8_does_not_scale_an_aware_layer(saturates, codes):
    layer = nn.Linear(512, 64)
    nn.init.normal_(layer.weight)
    layer.weight.data[:, 0] = 20
    with rounded(layer, 8, saturates):
        trained = layer.weight.detach().clone()
    served = (layer.weight.detach() * codes / 20).round() * 20 / codes
    assert served[:, 1:].abs().sum() / trained[:, 1:].abs().sum() == pytest.approx(1, abs=0.015)


def test_an_interrupted_round_goes_on_from_its_checkpoint(tmp_path):
    original, rows = bert()
    smaller, whole = pruned(original, 0.5, rows), course(original, 200, checkpoint=tmp_path / "c")
    feeds = itertools.chain(itertools.islice(whole.feeds, 140), map(int, "x"))
    with pytest.raises(ValueError, match="'x'"):
        recovery.recover(copy.deepcopy(smaller), replace(whole, feeds=feeds))
    resumed = course(original, 200, checkpoint=tmp_path / "c")
    recovered = recovery.recover(copy.deepcopy(smaller), resumed)
    assert resumed.clock() < 30
    assert error(recovered, original, rows) < 0.95 * error(smaller, original, rows)


def test_recovery_that_does_harm_is_undone(monkeypatch):
    monkeypatch.setattr(recovery, "STEP_SIZE", 100)
    original, rows = bert()
    smaller = pruned(original, 0.1, rows)
    assert error(recovery.recover(copy.deepcopy(smaller), course(original, 5)), smaller, rows) == 0


def test_augmentation_keeps_the_form_of_the_rows():
    generator = np.random.default_rng(0)
    texts = [*hub.sentences(50), ""]
    changed = augment(texts, generator)
    assert len(changed) == len(texts) and sum(map(str.__ne__, texts, changed)) > 25
    assert "zebra" in " ".join(augment(texts, generator, ["zebra"]))
    arrays = {"image": shapes.bars(9, seed=0)[0], "site": np.arange(9)}
    changed = augment(arrays, generator)
    assert np.array_equal(changed["site"], arrays["site"])
    assert (changed["image"].shape, changed["image"].dtype) == ((9, 1, 8, 8), np.float32)
    assert not np.allclose(changed["image"], arrays["image"])
