"""A later version of a model inherits the cuts and the recovery of an earlier one."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch

from autotune.compress.balance import balance
from autotune.compress.downsample import downsample
from autotune.compress.legacy import Cuts, bequeath, inherit
from autotune.compress.prune import prune, rank_parts
from autotune.compress.recentre import recentre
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


class Scores(torch.nn.Sequential):
    def forward(self, rows):
        return (super().forward(rows),)


def biased(classes, *after):
    """Also gives rows, and its scores of them without the bias."""
    torch.manual_seed(0)
    rows, heir = 3 * torch.randn(192, 8), Scores(torch.nn.Linear(8, classes), *after)
    [unbiased] = heir.requires_grad_(False)(rows)
    heir[0].bias[0] += 2
    return heir, rows, unbiased


@pytest.mark.parametrize("classes", [1, 4])
def test_recentring_undoes_a_bias_and_leaves_the_confidence(classes):
    heir, rows, unbiased = biased(classes)
    recentre(heir, [[rows[:40]], [rows[40:]]], 2 * unbiased)
    left = (heir(rows)[0] - unbiased).mean(0)
    assert (left.abs() if classes == 1 else left.diff().abs()).max() < 0.15


def test_recentring_leaves_scores_that_no_bias_ends():
    heir, rows, unbiased = biased(3, torch.nn.Tanh())
    [before] = heir(rows)
    recentre(heir, [[rows]], unbiased)
    assert heir(rows)[0].equal(before)


def ranking_on(builder, share):
    bundle, facts = builder.bundle.copied_to(builder.bundle.folder), builder.bundle.facts
    rows = facts.rows | {"search": int(share * facts.rows["search"])}
    vars(bundle)["facts"] = replace(facts, rows=rows)
    return replace(builder, bundle=bundle)


@pytest.mark.parametrize("rounds", [(), (Round(0.6, 1),)])
def test_a_legacy_passes_from_version_to_version_on_the_same_training_rows(tmp_path, rounds):
    project = Project(tmp_path)
    first, recipe = bench_for(project.prepare()), Recipe(pruning=0.6, recovery=rounds)
    first.builder.build(recipe)
    first.builder.bequeath_cuts(recipe)
    source = first.builder.bundle.facts.source

    project.configure(model="shapes.py:shifted")
    second = bench_for(project.prepare())
    legacy = second.builder.inheritance(recipe, source)
    heir = replace(recipe, recovery=(Round(0.6, 0),), inherited=legacy.name)
    assert second.builder.steps(heir)[0].name == "cuts.inherit"
    assert legacy in second.builder.needs(heir)
    before, after = (load(*e).predict(project.images) for e in [(first, recipe), (second, heir)])
    # Recentring only moves the new version's extra bias among the classes.
    assert np.ptp(after - before, axis=0).max() < 1e-3
    assert np.allclose((after - before).sum(axis=1), 0.5, atol=0.01)
    assert second.builder.legacy(heir).exists()

    # A shorter budget ranks on fewer rows, and a much longer one on many that were trained on.
    assert ranking_on(second.builder, 0.5).inheritance(recipe, source) == legacy
    assert ranking_on(second.builder, 2).inheritance(recipe, source) is None

    # With more rows, some that the first trained on would now be holdout.
    images, labels = (
        np.concatenate(each) for each in zip(*[bars(900, 0), bars(9, 1)], strict=True)
    )
    np.savez(tmp_path / "data.npz", image=images, label=labels)
    assert bench_for(project.prepare()).builder.inheritance(recipe, source) is None
