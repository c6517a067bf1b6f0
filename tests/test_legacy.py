"""A later version of a model inherits the recovery of an earlier one."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch

from autotune.compress.balance import balance
from autotune.compress.downsample import downsample
from autotune.compress.legacy import Cuts, bequeath, inherit
from autotune.compress.prune import prune, rank_parts
from autotune.recipe import Recipe, Round
from tests.conftest import Project, bench_for
from tests.contract import load
from tests.samples.shapes import bars
from tests.test_compress import bert, error, hub_vit, resnet, timm_vit


@torch.no_grad()
def moved(module, share):
    module = copy.deepcopy(module)
    for weight in module.parameters():
        weight += share * weight.std(correction=0) * torch.randn_like(weight)
    return module


def cut_and_trained(build, folder, ratios):
    torch.manual_seed(0)
    original, rows = build()
    module, example, cuts = copy.deepcopy(original), [rows[:3]], Cuts()
    if rows.is_floating_point():
        scales = balance(module, example, [[rows]])
        cuts = Cuts(scales, (0.5, downsample(module, 0.5, [[rows]], classes=True)))
    for ratio in ratios:
        rankings = rank_parts(module, example, [[rows]] * 3, classes=True)
        cuts = cuts.narrowed(prune(module, ratio, example, rankings))
    trained = moved(module, 0.01)
    bequeath(trained, copy.deepcopy(original), example, cuts, folder)
    return original, trained, rows


@pytest.mark.parametrize("build", [bert, timm_vit, hub_vit, resnet])
def test_the_same_model_inherits_the_same_weights(build, tmp_path):
    heir, trained, rows = cut_and_trained(build, tmp_path, [0.4, 0.6])
    inherit(heir, [rows[:3]], tmp_path)
    assert error(heir, trained, rows) < 1e-3


def test_an_heir_answers_as_its_own_version_does(tmp_path):
    original, trained, rows = cut_and_trained(bert, tmp_path, [0.1, 0.1])
    table = (later := copy.deepcopy(original)).model.model.bert.embeddings.word_embeddings
    table.weight.data = table.weight.data.flip(0)
    inherit(heir := copy.deepcopy(later), [rows[:3]], tmp_path)
    assert error(heir, later, rows) < 0.5 * error(trained, later, rows)


def test_a_model_of_other_layers_cannot_inherit(tmp_path):
    cut_and_trained(hub_vit, tmp_path, [0.5])
    other, images = timm_vit()
    with pytest.raises(ValueError, match="layers differ"):
        inherit(other, [images[:3]], tmp_path)


def test_a_legacy_passes_from_version_to_version_on_the_same_training_rows(tmp_path):
    project = Project(tmp_path)
    first, recipe = bench_for(project.prepare()), Recipe(pruning=0.6, recovery=(Round(0.6, 1),))
    first.builder.build(recipe)
    source = first.builder.bundle.facts.source

    project.configure(model="shapes.py:shifted")
    second = bench_for(project.prepare())
    legacy = second.builder.legacy(recipe, source)
    heir = replace(recipe, recovery=(Round(0.6, 0),), inherited=legacy.name)
    assert second.builder.steps(heir)[0].name == "cuts.inherit"
    assert legacy in second.builder.needs(heir)
    before, after = (load(*e).predict(project.images) for e in [(first, recipe), (second, heir)])
    assert np.allclose(after - before, [0.5, 0, 0], atol=1e-3)
    assert second.builder.legacy(heir).exists()

    # With more rows, some that the first trained on would now be holdout.
    images, labels = (
        np.concatenate(each) for each in zip(*[bars(900, 0), bars(9, 1)], strict=True)
    )
    np.savez(tmp_path / "data.npz", image=images, label=labels)
    assert not bench_for(project.prepare()).builder.legacy(recipe, source).exists()
