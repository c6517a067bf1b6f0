"""The contract that every backend keeps."""

import ast
import math
import os
import pickle
import shutil
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from autotune import runtime, trial
from autotune.backends import BACKENDS, adapt, cascades
from autotune.cluster.fleet import Fleet
from autotune.compress import balance, downsample, sparsity
from autotune.measure import doubt
from autotune.measure.quality import assess
from autotune.measure.server import Server
from autotune.recipe import Recipe, Round
from autotune.runtime import inductor_engine, predictor
from autotune.runtime.cuda import padded_length
from autotune.runtime.predictor import Predictor
from autotune.storage import compressed_mb, folder_mb
from autotune.trial import Scored, Shortcuts, run_trial
from autotune.tuning.budget import Budget
from autotune.tuning.gate import packaging, speed
from autotune.tuning.gate.accuracy import Verdict
from autotune.tuning.gate.examiner import Examiner
from autotune.tuning.gate.ledger import Ledger
from autotune.tuning.gate.schedule import Schedule
from autotune.workload.metrics import drift
from tests import contract
from tests.conftest import bench_for
from tests.contract import load
from tests.figures import goal, measurement, quality, scored

ON_CPU = [name for name in BACKENDS if name != "inductor"]  # whose builds are slow, and so fewer
TECHNIQUES = {
    "plain": {"fusion": False},
    "fused": {},
    "bf16": {"precision": "bf16"},
    "fp16": {"precision": "fp16", "fusion": False},
    "dynamic": {"quantization": "dynamic"},
    "smoothed": {"quantization": "smoothed"},
    "static": {"quantization": "static"},
    "int4": {"quantization": "int4"},
    "pruned": {"pruning": 0.25},
}


@pytest.fixture(scope="module")
def arrays(tmp_path_factory):
    return contract.arrays(tmp_path_factory.mktemp("arrays"))


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return contract.text(tmp_path_factory.mktemp("text"))


@pytest.mark.parametrize(
    ("workload", "name", "technique"),
    [
        (workload, name, each)
        for workload in ("arrays", "text")
        for name in ON_CPU
        for each in TECHNIQUES
    ],
)
def test_a_recipe_is_declined_or_serves_the_originals_outputs(request, workload, name, technique):
    bench = request.getfixturevalue(workload)
    bundle = bench.builder.bundle
    asked = replace(
        Recipe(name, fusion=True, batch_size=4, threads=2, streams=2), **TECHNIQUES[technique]
    )
    recipe = adapt(asked, bench.builder.hardware, bundle.facts)
    if isinstance(recipe, str):
        assert technique not in ("plain", "fused", "pruned")
        return
    low, high = (0, 1e-4) if technique in ("plain", "fused") else (1e-5, 0.5)
    high = 0.8 if technique == "int4" else high  # unrelated outputs give 1.4
    contract.check_outputs(bench, recipe, low, high)


EXACT, LOSSY = (0, 1e-4), (1e-5, 0.8)
ORT = partial(Recipe, "onnxruntime", fusion=True)
SLOW_TO_COMPILE = (
    Recipe(options=("compiled",)),
    Recipe("inductor", "int4"),
    Recipe("inductor", "static"),
)
REFINEMENTS = [
    ("arrays", Recipe(precision="bf16", options=("autocast",)), LOSSY),
    ("text", Recipe(precision="bf16", options=("autocast",)), LOSSY),
    ("arrays", Recipe(options=("channels-last", "folded")), EXACT),
    ("arrays", Recipe(options=("compiled",)), EXACT),
    ("arrays", Recipe(sparsity=0.3), LOSSY),
    ("text", Recipe("inductor", "static"), LOSSY),
    ("arrays", Recipe("inductor", "int4"), LOSSY),
    ("text", Recipe("inductor"), EXACT),
    ("arrays", Recipe("inductor", "dynamic"), LOSSY),
    ("text", ORT(options=("extended",)), EXACT),
    ("text", ORT(fusion=False, options=("unoptimised",)), EXACT),
    ("text", ORT(options=("transformer",)), EXACT),
    ("text", ORT("dynamic", options=("per-tensor", "transformer")), LOSSY),
    ("text", ORT("static", options=("percentile",)), LOSSY),
    ("arrays", ORT("static", options=("entropy",)), LOSSY),
    ("arrays", ORT("static", spared=0.5), LOSSY),
    ("arrays", Recipe("openvino", "static", spared=0.5), LOSSY),
    ("text", ORT("dynamic", options=("parts",)), LOSSY),
    ("arrays", Recipe("openvino", "static", options=("parts",)), LOSSY),
]


@pytest.mark.parametrize(
    ("workload", "asked", "drifts"),
    [
        pytest.param(
            *each,
            id=f"{each[0]} {each[1]}",
            marks=[pytest.mark.slow] * (each[1] in SLOW_TO_COMPILE),
        )
        for each in REFINEMENTS
    ],
)
def test_each_switch_serves_the_originals_outputs(request, workload, asked, drifts):
    bench = request.getfixturevalue(workload)
    recipe = adapt(asked, bench.builder.hardware, bench.builder.bundle.facts)
    if isinstance(recipe, str):
        pytest.skip(recipe)
    contract.check_outputs(bench, recipe, *drifts)


@pytest.mark.parametrize(
    "whole",
    [
        Recipe(precision="bf16"),
        Recipe(quantization="dynamic"),
        ORT("dynamic"),
        ORT("static"),
        Recipe("openvino", "static"),
    ],
    ids=str,
)
def test_sparing_the_sensitive_layers_lowers_the_error(text, whole):
    rows = text.builder.bundle.holdout
    spared, plain = (
        drift(rows.collect(load(text, each).predict, 1), rows.truth().reference)
        for each in (replace(whole, spared=0.5), whole)
    )
    assert 1e-5 < spared < 0.8 * plain


def test_transformer_fusions_keep_an_input_that_nothing_reads(project):
    source = contract.VIT.replace("return transformers.ViTForImageClassification", "return Deaf")
    source += """class Deaf(transformers.ViTForImageClassification):
    def forward(self, image, unused):
        return super().forward(image).logits
"""
    (project.folder / "vit.py").write_text(source)
    images = np.random.default_rng(0).normal(size=(60, 1, 32, 32)).astype("float32")
    np.savez(project.folder / "data.npz", image=images, unused=np.ones(60))
    project.configure(model="vit.py:model", metric="agreement")
    contract.check_outputs(bench_for(project.prepare()), ORT(options=("transformer",)), *EXACT)


def test_a_compiled_model_refuses_a_cpu_without_its_instructions(text, monkeypatch):
    text.builder.build(recipe := Recipe("inductor"))
    monkeypatch.setattr(inductor_engine, "cpu_info", lambda *_: "")
    with pytest.raises(RuntimeError, match="compiled for CPU instructions"):
        load(text, recipe)


def test_int8_convolutions_are_compiled_rightly_or_refused(arrays):
    recipe = adapt(
        Recipe("inductor", "static"), arrays.builder.hardware, arrays.builder.bundle.facts
    )
    if isinstance(recipe, str):
        pytest.skip(recipe)
    try:
        contract.check_outputs(arrays, recipe, *LOSSY)
    except ValueError as error:
        assert "does not compute what the graph does" in str(error)


def test_zeroed_weights_compress_and_two_of_four_keeps_the_larger_pair(arrays):
    dense = arrays.builder.bundle.original
    arrays.builder.build(recipe := Recipe(sparsity=0.5))
    assert compressed_mb(arrays.builder.artifact(recipe)) < 0.8 * compressed_mb(dense)
    layer = torch.nn.Linear(64, 64)
    before = layer.weight.detach().reshape(-1, 4).abs()
    after = sparsity.two_of_four(layer).weight.detach().reshape(-1, 4).abs()
    assert torch.equal(after.sort().values[:, 2:], before.sort().values[:, 2:])
    assert not after.sort().values[:, :2].any()


def test_a_graph_in_fp16_keeps_its_inputs_and_outputs(text):
    """Built for a GPU, and run here on the CPU provider."""
    contract.check_outputs(text, ORT(precision="fp16"), 1e-5, 0.1)


@pytest.mark.parametrize("name", ON_CPU)
def test_pruning_and_int8_shrink_the_artifact(arrays, name):
    def size(**settings):
        builder = replace(arrays.builder, prunes_by_size=True)
        builder.build(recipe := Recipe(name, **settings))
        return folder_mb(builder.artifact(recipe))

    assert max(size(pruning=0.25), size(quantization="dynamic")) < 0.85 * size()


@pytest.mark.parametrize("name", ON_CPU)
def test_the_callers_arrays_are_left_alone_and_results_are_its_own(arrays, name):
    contract.check_arrays_are_not_shared(arrays, Recipe(name))


@pytest.mark.parametrize("name", ["onnxruntime", "openvino"])
def test_threads_that_make_the_first_call_together_do_not_deadlock(text, name):
    text.builder.build(recipe := Recipe(name, threads=2, streams=2))
    code = """import pickle, sys
model = pickle.load(sys.stdin.buffer)()
sys.setswitchinterval(1e-6)
print(len(model.predict(["a film"] * 8)))"""
    loader = pickle.dumps(replace(text, tuned_batches=True).loader(recipe))
    for _ in range(3):
        assert (
            subprocess.check_output([sys.executable, "-c", code], input=loader, timeout=30)
            == b"8\n"
        )


@pytest.mark.parametrize("name", ON_CPU)
def test_a_branch_that_no_row_takes_is_not_traced_away(project, name):
    project.configure(model="shapes.py:branching")
    with pytest.raises(Exception, match="data-dependent"):
        bench_for(project.prepare()).builder.build(Recipe(name, fusion=True))


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return contract.photos(tmp_path_factory.mktemp("photos"))


@pytest.fixture(scope="module")
def transformer(tmp_path_factory):
    return contract.transformer(tmp_path_factory.mktemp("vit"))


@pytest.mark.parametrize("name", ON_CPU)
def test_a_cascade_around_a_downsampled_pruned_and_recovered_model(photos, name, tmp_path):
    bundle, whole = photos.builder.bundle, Recipe(name)
    first = replace(whole, downsampling=0.6, pruning=0.3, recovery=(Round(0.3, 1, bits=8),))
    cascade = replace(first, escalation=0.3, fallback=whole)
    outputs = {
        each: bundle.holdout.collect(load(photos, each).predict, 7)["output"]
        for each in (first, cascade)
    }
    reference = bundle.holdout.truth().reference["output"]
    passed_on = np.isclose(outputs[cascade], reference, atol=1e-4).all(axis=1)
    assert 0.15 < passed_on.mean() < 0.45
    margins = np.diff(np.sort(outputs[first])[:, -2:])
    assert margins[passed_on].max() <= margins[~passed_on].min() + 1e-4
    assert np.array_equal(*(each[~passed_on].argmax(1) for each in outputs.values()))
    photos.builder.build(replace(first, quantization="dynamic"))  # its stages stay usable
    packaging.package(photos, cascade, tmp_path / "package")
    files = [file for file in (tmp_path / "package/data").rglob("*") if file.is_file()]
    assert not any(file.suffix == ".npy" or "rankings" in file.name for file in files)
    assert not any(file.stem == "cuts" for file in files)
    # With no autotune to import, as on a serving host.
    code = f"""import sys; sys.modules["autotune"] = None; import mlflow, numpy
print(mlflow.pyfunc.load_model("{tmp_path}/package").predict(numpy.ones((2, 1, 32, 32))).shape)"""
    assert subprocess.check_output([sys.executable, "-c", code], cwd="/") == b"(2, 3)\n"


@pytest.mark.parametrize("name", ON_CPU)
def test_merged_tokens_survive_export(transformer, name, monkeypatch):
    monkeypatch.setattr(downsample, "CROPPED_SHARES", ())
    rows = transformer.builder.bundle.probes
    merged = Recipe(name, fusion=True, downsampling=0.5, pruning=0.1)
    eager = replace(merged, runtime="torch", fusion=False)
    expected = rows.collect(load(transformer, eager).predict, 8)
    assert drift(expected, rows.truth().reference) > 1e-3
    for size in (1, 5):
        assert drift(rows.collect(load(transformer, merged).predict, size), expected) < 1e-3


def test_smoothing_keeps_the_outputs_and_tames_an_outlier():
    import onnx_ir
    import onnxruntime

    from autotune.backends import onnx_smoothing

    torch.manual_seed(0)
    layer, rows = torch.nn.Linear(8, 4).eval(), torch.randn(2, 50, 8)
    rows[..., 3] *= 100
    for example in (rows, rows[0]):  # MatMul, then Gemm
        model = torch.onnx.export(layer, (example,), input_names=["x"], verbose=False).model
        onnx_smoothing.smooth(model, [[example.numpy()]])
        model.graph.outputs.append(model.graph[0].outputs[0])
        session = onnxruntime.InferenceSession(onnx_ir.to_proto(model).SerializeToString())
        found, smoothed = session.run(None, {"x": example.numpy()})
        assert np.allclose(found, layer(example).detach(), atol=1e-4)
        assert np.abs(smoothed).max() < 0.2 * example.abs().max()


@pytest.mark.parametrize(("per_channel", "saturates"), [(True, True), (False, False)])
def test_dynamic_int8_computes_what_onnx_runtimes_quantizer_does(tmp_path, per_channel, saturates):
    import onnx_ir
    import onnxruntime
    from onnxruntime import quantization

    from autotune.backends import onnx_dynamic

    class Twice(torch.nn.Sequential):
        def forward(self, rows):  # Gemm, then two MatMuls of one input
            hidden = self[0](self[0](rows).relu()).reshape(2, -1, 16)
            return self[1](hidden) * self[2](hidden)

    torch.manual_seed(0)
    layers = Twice(*(torch.nn.Linear(16, 16, bias=at != 1) for at in range(3))).eval()
    layers[1].weight.data[5] = 0
    rows, ours, theirs = torch.randn(6, 16), tmp_path / "ours.onnx", tmp_path / "theirs.onnx"
    model = torch.onnx.export(layers, (rows,), input_names=["x"], verbose=False).model
    proto = onnx_ir.to_proto(model)
    quantization.quantize_dynamic(proto, theirs, per_channel=per_channel, reduce_range=saturates)
    onnx_dynamic.quantize_products(model, (), per_channel, saturates)
    onnx_ir.save(model, ours)
    [found], [expected] = (
        onnxruntime.InferenceSession(each).run(None, {"x": rows.numpy()}) for each in (ours, theirs)
    )
    np.testing.assert_allclose(found, expected, atol=1e-6)
    assert not np.allclose(found, layers(rows).detach(), atol=1e-4)


def test_int8_embedding_tables_keep_each_rows_scale():
    import onnx_ir
    import onnxruntime

    from autotune.backends import onnx_graph

    table, rows = torch.nn.Embedding(2000, 64).eval(), torch.arange(2000).reshape(2, -1)
    table.weight.data *= torch.logspace(-3, 3, 2000)[:, None]
    model = torch.onnx.export(table, (rows,), input_names=["rows"], verbose=False).model
    onnx_graph.quantize_tables(model)
    content = onnx_ir.to_proto(model).SerializeToString()
    [found] = onnxruntime.InferenceSession(content).run(None, {"rows": rows.numpy()})
    expected = table(rows).detach().numpy()
    assert len(content) < 0.3 * expected.nbytes
    assert (np.abs(found - expected).max(2) < np.abs(expected).max(2) / 250).all()


def test_int8_refuses_a_cpu_on_which_it_could_saturate(arrays, monkeypatch):
    monkeypatch.setattr(predictor, "int8_can_saturate", lambda: True)
    settings = replace(arrays.settings(Recipe()), needs_vnni=True)
    with pytest.raises(RuntimeError, match="VNNI"):
        Predictor(arrays.builder.bundle.original, settings)


def test_the_runtime_imports_nothing_else_of_autotune():
    for file in Path(runtime.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert "autotune" not in ast.unparse(node)
                assert getattr(node, "level", 0) <= 1


def test_a_trial_on_its_own(text):
    result = run_trial(text, Recipe("onnxruntime", fusion=True))
    assert result.failure is None
    assert (result.quality.exact, result.quality.kept) == (True, 1)
    assert 10 < result.measurement.memory_mb < 300  # far less than this process, with its torch


def test_a_package_of_other_weights_is_caught(arrays, tmp_path):
    recipe, other = Recipe("onnxruntime"), Recipe("onnxruntime", pruning=0.25)
    for each, name in ((recipe, "right"), (other, "wrong")):
        arrays.builder.build(each)
        packaging.package(arrays, each, tmp_path / name)
    limits = {"logits": 1e-3}
    assert packaging.package_fault(arrays, recipe, tmp_path / "right", limits) is None
    assert "reproduce" in packaging.package_fault(arrays, recipe, tmp_path / "wrong", limits)
    assert "departs" in packaging.package_fault(arrays, other, tmp_path / "wrong", limits)


def test_short_of_time_the_gate_still_runs_a_variant_that_claims_to_be_exact(arrays, tmp_path):
    schedule = Schedule(goal(), arrays.builder.bundle.facts, Budget(60))
    examiner = Examiner(
        arrays, schedule, Ledger(tmp_path, "holdout"), Fleet(arrays.builder.hardware)
    )
    for quantization, passes in (("none", True), ("dynamic", False)):
        claimed = replace(scored(1.0), recipe=Recipe("onnxruntime", quantization))
        assert bool(examiner.walk([claimed], scored(1e9)).passed) == passes


@pytest.mark.alone
def test_the_original_timed_against_itself_is_no_speed_up(arrays):
    from autotune.measure.timing import Stint
    from autotune.measure.turns import take_turns

    with arrays.serve(Recipe()) as one, arrays.serve(Recipe()) as other:
        first, second = take_turns([one, other], Stint(0.6))
    assert speed.refusal(first, second, goal()) and speed.refusal(second, first, goal())


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
@pytest.mark.parametrize("runtime", ["torch", "inductor", "onnxruntime"])
def test_a_model_for_a_gpu_refuses_a_machine_without_one(arrays, runtime):
    arrays.builder.build(graph := Recipe("onnxruntime"))
    settings = replace(arrays.settings(Recipe(runtime)), device="cuda")
    with pytest.raises(RuntimeError, match="built for a CUDA GPU"):
        Predictor(arrays.builder.artifact(graph), settings)


def test_graphs_need_few_lengths_and_little_padding():
    lengths = range(1, 513)
    assert all(each <= padded_length(each) < max(each + 8, 1.25 * each) for each in lengths)
    assert len(set(map(padded_length, lengths))) == 20


def test_a_model_that_defeats_balancing_keeps_static_int8(project, monkeypatch):
    def fail(module, *_):
        next(module.parameters()).data.zero_()
        raise IndexError

    monkeypatch.setattr(balance, "balance", fail)
    project.configure(model="shapes.py:convolutional")
    bench, recipe = bench_for(project.prepare()), Recipe("openvino", "static")
    assert len(bench.builder.folders(recipe)) == 3
    contract.check_outputs(bench, recipe, 1e-5, 0.1)


def test_tempering_restores_a_cut_models_confidence_and_keeps_its_answers(photos):
    bundle, cut = photos.builder.bundle, Recipe(pruning=0.8, downsampling=0.6)
    plain, tempered = (
        bundle.search.collect(load(photos, each).predict, 50)["output"]
        for each in (cut, replace(cut, tempered=True))
    )
    original, before, after = (
        bundle.facts.scoring.probabilities(each).max(1).mean()
        for each in (bundle.search.truth().reference["output"], plain, tempered)
    )
    assert abs(after - original) < 0.5 * abs(before - original)
    assert np.array_equal(plain.argmax(1), tempered.argmax(1))


def test_a_beaten_variant_is_not_scored_and_a_hopeless_one_not_for_long(text, monkeypatch):
    recipe = Recipe("onnxruntime", "dynamic", fusion=True)
    stopped = run_trial(text, recipe, Shortcuts(rivals=(measurement(1e-4, memory_mb=1),)))
    assert (stopped.stopped, stopped.measurement.timing.calls > 0) == (True, True)
    monkeypatch.setattr(trial, "QUICK_S", 0)
    monkeypatch.setattr(trial, "SAMPLE_ROWS", (8, 16))
    larger = (measurement(1e-4, memory_mb=1e6),)
    hopeful, hopeless = (
        run_trial(text, recipe, Shortcuts(None, larger, bar)).scored_rows for bar in (0.1, 9)
    )
    assert (hopeful, hopeless) == (text.builder.bundle.facts.rows["search"], 8)
    assert run_trial(text, recipe, Shortcuts(outrun_ms=0)).scored_rows == 16


def test_a_rule_is_scored_from_its_stages_as_its_artifact_would_be(photos, monkeypatch):
    bench, bundle = photos, photos.builder.bundle
    first, whole = ORT(pruning=0.5), ORT()
    ruled = [replace(first, escalation=0.3, fallback=whole), replace(first, tempered=True)]
    assert all(run_trial(bench, each).quality for each in (first, whole))
    with monkeypatch.context() as patch:
        patch.setattr(cascades, "Predictor", None)  # the first stage does not run again
        bench.builder.build(ruled[0])
    for recipe in ruled:
        [served] = bundle.search.collect(load(bench, recipe).predict, 1).values()
        np.testing.assert_allclose(bench.builder.replayed_scores(recipe), served, atol=1e-5)
    assert run_trial(bench, ruled[0]).quality.drift < run_trial(bench, first).quality.drift
    shutil.rmtree(bench.builder.scores(whole))
    assert bench.builder.replayed_scores(ruled[0]) is None


def test_a_twin_or_an_exact_variant_has_scores_for_rows_that_it_skipped(photos, monkeypatch):
    monkeypatch.setattr(trial, "QUICK_S", 0)
    monkeypatch.setattr(trial, "SAMPLE_ROWS", (8, 16))
    builder, rows = photos.builder, photos.builder.bundle.search
    first, other, exact = ORT(pruning=0.5), ORT(pruning=0.3), ORT(fusion=False)
    twin = replace(first, options=("unoptimised",))  # which fusion overrides
    known = run_trial(photos, first)
    same, differs = (run_trial(photos, e, Shortcuts(relatives=(first,))) for e in (twin, other))
    assert (same.scored_rows, same.quality) == (8, known.quality)
    assert differs.scored_rows == len(rows)
    assert run_trial(photos, exact).scored_rows == 16
    for recipe in (twin, exact):
        [served] = rows.collect(load(photos, recipe).predict, 1).values()
        np.testing.assert_allclose(cascades.kept_scores(builder.scores(recipe)), served, atol=1e-4)


def test_a_whole_classifier_is_scored_until_its_rows_are_too_sure_to_change(photos, monkeypatch):
    monkeypatch.setattr(trial, "QUICK_S", 0)
    monkeypatch.setattr(trial, "SAMPLE_ROWS", (8, 16))
    monkeypatch.setattr(doubt, "BLOCK_ROWS", 16)
    recipe, bundle = ORT(quantization="dynamic"), photos.builder.bundle
    found = run_trial(photos, recipe)
    assert 8 < found.scored_rows < len(bundle.search)
    outputs = bundle.search.collect(load(photos, recipe).predict, 1)
    assert found.quality.kept == assess(bundle.facts.scoring, bundle.search, outputs).kept


@pytest.mark.parametrize(("tempered_ms", "both"), [(1.1, False), (1.5, True)])
def test_a_cut_gives_way_to_its_tempered_twin_unless_that_is_slower(arrays, tempered_ms, both):
    plain = replace(scored(1.0), recipe=Recipe(pruning=0.5))
    twin = replace(scored(tempered_ms), recipe=Recipe(pruning=0.5, tempered=True))
    schedule = Schedule(goal(), arrays.builder.bundle.facts, Budget(60))
    assert schedule.hopefuls([plain, twin], scored(9.0)) == [plain] * both + [twin]


@pytest.mark.parametrize(("pace", "judged"), [(1, [0, 1, 2, 3]), (2.5, [0, 2])])
def test_on_a_slowed_host_the_walk_leaves_time_to_finish(
    arrays, tmp_path, monkeypatch, pace, judged
):
    now = [0.0]
    for module in ("budget", "gate.examiner"):
        monkeypatch.setattr(
            f"autotune.tuning.{module}.time", SimpleNamespace(monotonic=lambda: now[0])
        )

    def judge(*_):
        now[0] += 10 * pace
        return Verdict("passed", "")

    monkeypatch.setattr(Examiner, "judge", judge)
    monkeypatch.setattr(Schedule, "judging_s", lambda *_: 10)
    monkeypatch.setattr(Schedule, "finish_s", lambda *_: 25)
    schedule = Schedule(goal(), arrays.builder.bundle.facts, Budget(115, started=0))
    examiner = Examiner(arrays, schedule, Ledger(tmp_path, "rows"), Fleet(arrays.builder.hardware))
    finalists = [
        Scored(ORT(spared=at / 10), measurement(ms), replace(quality(1, 0.1), regrets=(regret,)))
        for at, (ms, regret) in enumerate([(16, 0), (14, 0.001), (9, 0.002), (8, 0.012)])
    ]
    walked = examiner.walk(finalists, scored(60.0))
    assert [each.recipe for each in walked.passed] == [finalists[at].recipe for at in judged]
    assert walked.pace == pace
    assert schedule.budget.left_s >= 25 * pace
    assert replace(schedule, goal=goal(p99_ms=9)).final_timing_s(finalists[0], pace) == math.inf


@pytest.mark.parametrize(
    "recipe", [Recipe("onnxruntime", "dynamic", fusion=True), Recipe("openvino", fusion=None)]
)
def test_scoring_in_streams_gives_the_outputs_of_single_requests(text, recipe, monkeypatch):
    monkeypatch.setattr(trial, "QUICK_S", 0)
    monkeypatch.setattr(trial, "SAMPLE_ROWS", (8, 10**6))
    monkeypatch.setattr(trial, "RELOAD_SHARE", math.inf)
    monkeypatch.setattr("autotune.bench.TEXTS_A_CALL", 8)
    rows = text.builder.bundle.search
    with text.serve(recipe) as server:
        [served] = server.ask(Server.outputs, rows).values()
        *_, (count, found) = trial._Runner(text, server, recipe, measurement(1)).growing_samples()
        assert len(os.sched_getaffinity(server._process.pid)) == len(text.confines.cores)
    assert count == len(rows)
    np.testing.assert_allclose(found["output"], served, atol=1e-4)
    assert text.bulk_loader(Recipe()) is None
    assert replace(text, request_rows=4).bulk_loader(recipe) is None
