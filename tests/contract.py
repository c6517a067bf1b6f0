"""The workloads and checks that every backend meets, on the CPU or a GPU."""

from dataclasses import replace

import numpy as np
import pandas as pd

from autotune.runtime.predictor import Predictor
from autotune.workload.metrics import drift
from tests import hub
from tests.conftest import Project, bench_for

VIT = """import torch, transformers
def model():
    torch.manual_seed(0)
    return transformers.ViTForImageClassification(transformers.ViTConfig(
        image_size=32, patch_size=4, num_channels=1, num_labels=3, hidden_size=32,
        num_hidden_layers=3, num_attention_heads=2, intermediate_size=64, initializer_range=0.2))
"""


def arrays(folder, target="cpu"):
    project = Project(folder, model="shapes.py:two_way")
    inputs = {"site": np.arange(900) % 4, "unused": np.ones(900), "image": project.images}
    np.savez(folder / "data.npz", **inputs)
    return bench_for(project.prepare(device=target), target)


def text(folder, target="cpu"):
    project = Project(folder, model="hf:bert", data="data.csv")
    hub.save_bert(folder / "bert", "BertForTokenClassification", list("ABCDE"))
    pd.DataFrame({"text": hub.sentences(400)}).to_csv(folder / "data.csv", index=False)
    return bench_for(project.prepare(device=target), target)


def photos(folder, target="cpu"):
    project = Project(folder, model="shapes.py:attentive", metric="agreement")
    np.savez(folder / "data.npz", image=project.images.repeat(4, 2).repeat(4, 3))
    return bench_for(project.prepare(device=target), target)


def transformer(folder, target="cpu"):
    project = Project(folder, 90, model="vit.py:model", metric="agreement")
    (folder / "vit.py").write_text(VIT)
    images = np.random.default_rng(0).normal(size=(90, 1, 32, 32)).astype("float32")
    np.savez(folder / "data.npz", pixel_values=images)
    return bench_for(project.prepare(device=target), target)


def load(bench, recipe):
    bench.builder.build(recipe)
    return Predictor(bench.builder.artifact(recipe), bench.settings(recipe))


def check_outputs(bench, recipe, least_drift, most_drift):
    """A lossy technique must show: a setting that changes nothing is a lie."""
    bundle, model = bench.builder.bundle, load(replace(bench, tuned_batches=True), recipe)
    for part, rows in ((bundle.holdout, 37), (bundle.probes, 1), (bundle.probes, 100)):
        outputs, reference = part.collect(model.predict, rows), part.truth().reference
        assert [(n, a.shape, a.dtype) for n, a in outputs.items()] == [
            (n, a.shape, a.dtype) for n, a in reference.items()
        ]
        # One row of an array needs no tensor cores; a text has a row for each token.
        unrounded = recipe.precision == "tf32" and rows == 1 and not bundle.interface.text
        assert (0 if unrounded else least_drift) <= drift(outputs, reference) < most_drift
    nothing = model.predict(bundle.probes.inputs([]))
    assert not any(map(len, nothing.values() if isinstance(nothing, dict) else [nothing]))


def check_arrays_are_not_shared(bench, recipe):
    model, probes = load(bench, recipe), bench.builder.bundle.probes
    rows = probes.inputs([0])
    before = rows["image"].copy()
    first = model.predict(rows)
    kept = first["logits"].copy()
    model.predict(probes.inputs([1]))
    assert list(first) == ["extra.0", "logits"]
    assert np.array_equal(rows["image"], before)
    assert np.array_equal(first["logits"], kept)
