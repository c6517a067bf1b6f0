"""Rewrites of an exported ONNX graph, which must leave what it computes alone."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir
import onnxruntime
import pandas as pd
import pytest
import timm
import torch

from autotune.backends import modules, onnx_refit, onnx_tokens
from autotune.recipe import Recipe, Round
from autotune.runtime.onnxruntime_engine import MODEL_FILE
from autotune.workload.fingerprint import structure_fingerprint
from autotune.workload.metrics import drift
from autotune.workload.models.source import Source
from tests import hub
from tests.conftest import Project, bench_for
from tests.contract import load
from tests.test_compress import flat, pruned, weights

WHOLE = Recipe("onnxruntime", fusion=True)


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("bert"), model="hf:bert", data="data.csv")
    hub.save_bert(project.folder / "bert", "BertForSequenceClassification")
    pd.DataFrame({"text": hub.sentences(200)}).to_csv(project.folder / "data.csv", index=False)
    bench = bench_for(project.prepare())
    bench.builder.build(WHOLE)
    return bench


def graph_of(bench, recipe):
    return onnx_ir.load(bench.builder.artifact(recipe) / MODEL_FILE).graph


def run(model, inputs):
    session = onnxruntime.InferenceSession(onnx_ir.to_proto(model).SerializeToString())
    return session.run(None, {model.graph.inputs[0].name: inputs.numpy()})[0]


def drift_from_eager(bench, recipe):
    rows, eager = bench.builder.bundle.probes, replace(recipe, runtime="torch", fusion=False)
    expected = rows.collect(load(bench, eager).predict, 8)
    return max(drift(rows.collect(load(bench, recipe).predict, n), expected) for n in (1, 5))


def test_the_last_layer_works_on_the_one_token_that_is_read(classifier):
    products = [each for each in graph_of(classifier, WHOLE) if each.op_type == "MatMul"]
    assert [each.inputs[0].shape[1] == 1 for each in products] == [False] * 9 + [True] * 3
    assert drift_from_eager(classifier, WHOLE) < 1e-3


class Reader(torch.nn.Module):
    def __init__(self, read):
        super().__init__()
        self.first, self.second, self.read = torch.nn.Linear(5, 5), torch.nn.Linear(5, 5), read
        self.positions = torch.nn.Parameter(torch.randn(5, 5))

    def forward(self, tokens):
        return self.read(self, self.first(tokens).relu())


@pytest.mark.parametrize(
    ("read", "narrowed"),
    [
        (lambda model, x: (x + model.second(x))[:, -1], 2),
        (lambda model, x: model.second(x)[:, 2] + x.mean(1), 1),
        (lambda model, x: model.second(x + model.positions)[:, 1], 1),
        (lambda model, x: model.second(model.positions @ x)[:, 1], 1),
        (lambda model, x: model.second(torch.layer_norm(x, (5, 5)))[:, 1], 1),
        (lambda model, x: (y := model.second(x))[:, 0] + y[:, 1], 0),
    ],
)
def test_tokens_are_dropped_only_after_they_last_mix(read, narrowed):
    model, tokens = Reader(read).eval(), torch.randn(3, 5, 5)
    exported = torch.onnx.export(model, (tokens,), verbose=False).model
    onnx_tokens.drop_unread_tokens(exported)
    products = [each for each in exported.graph if each.op_type == "MatMul"]
    assert sum(each.outputs[0].shape[1] == 1 for each in products) == narrowed
    np.testing.assert_allclose(run(exported, tokens), model(tokens).detach(), atol=1e-5)


def test_pruned_convolutions_are_refitted_with_their_batch_norms():
    torch.manual_seed(0)
    block, images = timm.models.resnet.BasicBlock, torch.randn(16, 3, 32, 32)
    network = timm.models.ResNet(block, (1, 1, 1, 2), 3, channels=(16,) * 4, zero_init_last=False)
    network(images)  # which gives the norms statistics
    exported = torch.onnx.export(whole := flat(network), (images,), verbose=False).model
    onnx_refit.refit(exported, smaller := pruned(whole, 0.2, images))
    onnx_refit.follow_widths(exported)
    assert weights(smaller) < weights(whole)
    np.testing.assert_allclose(run(exported, images), smaller(images)[0].detach(), atol=1e-5)


@pytest.mark.parametrize(("ratio", "rounds"), [(0.3, ()), (0.7, (Round(0.7, 1),))])
def test_a_pruned_model_needs_no_export_of_its_own(classifier, ratio, rounds, monkeypatch):
    monkeypatch.setattr(modules, "export", None)
    cut = replace(WHOLE, pruning=ratio, recovery=rounds)
    assert drift_from_eager(classifier, cut) < 1e-3
    before, after = (
        sum(each.const_value.size for each in graph_of(classifier, recipe).initializers.values())
        for recipe in (WHOLE, cut)
    )
    assert after < before
    classifier.builder.build(replace(cut, quantization="smoothed", spared=0.25))


def test_a_refitted_graph_that_computes_something_else_gives_way_to_an_export(
    classifier, monkeypatch
):
    monkeypatch.setattr(onnx_refit, "refit", lambda *_: None)
    assert drift_from_eager(classifier, replace(WHOLE, pruning=0.5)) < 1e-3


def test_a_retrained_model_needs_no_export_and_gets_no_earlier_weight(classifier, monkeypatch):
    folder = classifier.builder.bundle.folder.parents[1]
    model, _ = hub.save_bert(folder / "retrained", "BertForSequenceClassification")
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    model.config.problem_type = "single_label_classification"  # as training sets it
    model.save_pretrained(folder / "retrained")
    second = bench_for(Project(folder, model="hf:retrained", data="data.csv").prepare())
    monkeypatch.setattr(modules, "export", None)
    for recipe in (replace(WHOLE, pruning=0.3), WHOLE):
        assert drift_from_eager(second, recipe) < 1e-3
    ours, earlier = (graph_of(each, WHOLE) for each in (second, classifier))
    assert [each.op_type for each in ours] == [each.op_type for each in earlier]
    [outline] = (folder / "cache").glob("outline-*")
    assert {outline} <= set(second.builder.needs(replace(WHOLE, quantization="dynamic")))
    constants = onnx_ir.load(outline / MODEL_FILE).graph.initializers.values()
    assert all(e.const_value.size <= 1 for e in constants if e.dtype.is_floating_point())


def test_a_graph_with_folded_weights_is_not_kept():
    tokens = torch.randn(3, 5, 5)
    for read, kept in (
        (lambda model, x: x + model.positions, True),
        (lambda model, x: x + model.positions.exp(), False),
    ):
        exported = torch.onnx.export(model := Reader(read).eval(), (tokens,), verbose=False).model
        assert onnx_refit.hollow(exported, model) == kept


def test_only_other_weights_leave_the_structure_as_it_is():
    def structure(eps=1e-5, width=4, trained=False):
        module = torch.nn.Sequential(torch.nn.Linear(3, width), torch.nn.BatchNorm1d(width, eps))
        if trained:
            module(torch.randn(8, 3))
        return structure_fingerprint(Source(module))

    assert structure() == structure(trained=True)
    assert len({structure(), structure(eps=0.1), structure(width=5)}) == 3
    assert structure_fingerprint(Source(torch.nn.ReLU(), code_files={Path(__file__)})) is None
