"""Needs a CUDA device, and no Ray, Optuna or MLflow."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch

from autotune.backends import adapt
from autotune.compress import downsample
from autotune.measure.profile import MODEL
from autotune.recipe import Recipe, Round
from autotune.runtime.inductor_engine import PLATFORM_FILE
from autotune.runtime.predictor import Predictor
from autotune.runtime.torch_engine import load_module, to_tensors
from autotune.trial import run_trial
from autotune.workload.metrics import drift
from tests import contract
from tests.conftest import bench_for

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]
LAUNCHES = ("plain", "pinned", "graphs", "autotuned")
# PyTorch computes fp32 convolutions in TF32, so even the original moves with the batch size.
EXACT, ROUNDED, QUANTIZED = (0, 2e-3), (1e-5, 0.1), (1e-2, 0.8)
RECIPES = [
    (Recipe(), EXACT),
    (Recipe(fusion=True), EXACT),
    (Recipe(precision="tf32"), ROUNDED),
    (Recipe(precision="fp16"), ROUNDED),
    (Recipe(precision="bf16", fusion=True), ROUNDED),
    (Recipe(precision="fp16", options=("autocast",)), ROUNDED),
    (Recipe(precision="fp16", spared=0.25), ROUNDED),
    (Recipe("onnxruntime", fusion=True), EXACT),
    (Recipe("onnxruntime", precision="fp16", fusion=True), ROUNDED),
    (Recipe("onnxruntime", precision="fp16", fusion=True, options=("tensorrt",)), ROUNDED),
    (Recipe("inductor"), EXACT),
    (Recipe("inductor", precision="fp16"), ROUNDED),
    *(
        (Recipe("inductor", each, precision="bf16"), QUANTIZED)
        for each in ("fp8", "dynamic", "int4")
    ),
]
SLICED = """import torch
class Sliced(torch.nn.Sequential):
    def forward(self, image):
        return super().forward(image.flatten(1).repeat(1, 2).view(len(image), 2, -1)[:, 0, :64])
def model():
    return Sliced(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 3))
"""
GREEDY = """import torch, shapes
class Greedy(shapes.Net):
    def forward(self, image):
        torch.empty(10**12 if len(image) > 64 else 1, device=image.device)
        return super().forward(image)
def model():
    return Greedy()
"""


@pytest.fixture(scope="module")
def arrays(tmp_path_factory):
    return contract.arrays(tmp_path_factory.mktemp("arrays"), "cuda")


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return contract.text(tmp_path_factory.mktemp("text"), "cuda")


@pytest.mark.parametrize("workload", ["arrays", "text"])
@pytest.mark.parametrize(("asked", "drifts"), RECIPES, ids=[str(each) for each, _ in RECIPES])
def test_every_launch_serves_the_originals_outputs(request, workload, asked, drifts):
    bench = request.getfixturevalue(workload)
    hardware, facts = bench.builder.hardware, bench.builder.bundle.facts
    launches = (replace(asked, batch_size=12, threads=2, streams=2, launch=e) for e in LAUNCHES)
    answers = [adapt(each, hardware, facts) for each in launches]
    if not (recipes := {each for each in answers if isinstance(each, Recipe)}):
        pytest.skip(answers[0])
    if workload == "arrays" and drifts == QUANTIZED:  # whose linear layers are too few to show
        drifts = ROUNDED[0], QUANTIZED[1]
    for recipe in recipes:
        contract.check_outputs(bench, recipe, *drifts)
        if workload == "arrays":
            contract.check_arrays_are_not_shared(bench, recipe)
    assert torch.backends.cuda.matmul.fp32_precision != "tf32"
    assert not torch.backends.cudnn.benchmark


@pytest.mark.parametrize("runtime", ["torch", "inductor"])
def test_threads_that_meet_new_shapes_at_once_get_their_own_rows(text, runtime):
    rows = text.builder.bundle.holdout
    requests = [rows.inputs(range(at, at + 1 + at % 9)) for at in range(200)]
    expected = list(map(contract.load(text, Recipe()).predict, requests))
    for launch in LAUNCHES[:3]:
        model = contract.load(text, Recipe(runtime, threads=2, streams=2, launch=launch))
        with ThreadPoolExecutor(6) as threads:
            for found, wanted in zip(threads.map(model.predict, requests), expected, strict=True):
                np.testing.assert_allclose(found, wanted, atol=1e-3)


def test_two_of_four_kernels_compute_what_the_zeroed_layer_does(arrays):
    recipe, rows = Recipe(precision="fp16", options=("two-of-four",)), arrays.builder.bundle.probes
    if isinstance(
        reason := adapt(recipe, arrays.builder.hardware, arrays.builder.bundle.facts), str
    ):
        pytest.skip(reason)
    found = contract.load(arrays, recipe).predict(rows.inputs(range(8)))["logits"]
    dense = load_module(arrays.builder.artifact(recipe)).cuda()
    _, expected = dense(*to_tensors(list(rows.inputs(range(8)).values()), "cuda"))
    np.testing.assert_allclose(found, expected.float().numpy(force=True), atol=0.05)


def test_two_of_four_kernels_read_a_slice_of_the_tokens(project):
    (project.folder / "sliced.py").write_text(SLICED)
    project.configure(model="sliced.py:model", metric="agreement")
    bench = bench_for(project.prepare(device="cuda"), "cuda")
    recipe = Recipe(precision="fp16", options=("two-of-four",))
    if isinstance(reason := adapt(recipe, bench.builder.hardware, bench.builder.bundle.facts), str):
        pytest.skip(reason)
    model, rows = contract.load(bench, recipe), project.images[:16]
    singly = np.concatenate([model.predict(row[None]) for row in rows])
    np.testing.assert_allclose(model.predict(rows), singly, atol=0.01)


def test_a_branch_on_a_value_is_not_captured(project):
    project.configure(model="shapes.py:branching")
    bench = bench_for(project.prepare(device="cuda"), "cuda")
    assert "captur" in run_trial(bench, Recipe(launch="graphs")).failure.cause
    rare = 1000 * project.images[:1]
    found, wanted = (contract.load(bench, Recipe(launch=e)).predict(rare) for e in LAUNCHES[:2])
    assert np.array_equal(found, wanted)


@pytest.mark.parametrize("runtime", ["torch", "inductor"])
def test_a_trial_counts_the_gpus_memory(arrays, runtime):
    recipe = Recipe(runtime, precision="fp16", launch="graphs")
    result = run_trial(arrays, recipe)
    assert result.failure is None
    assert result.quality.drift < 0.05
    assert 0 < result.measurement.gpu_memory_mb < result.measurement.memory_mb
    builder = replace(arrays.builder, hardware=replace(arrays.builder.hardware, gpu_memory_mb=0.1))
    assert run_trial(replace(arrays, builder=builder), recipe).failure.kind == "memory"


def test_a_compiled_model_refuses_another_generation_of_gpu(arrays, tmp_path):
    arrays.builder.build(recipe := Recipe("inductor", precision="fp16"))
    file = shutil.copytree(arrays.builder.artifact(recipe), tmp_path / "copy") / PLATFORM_FILE
    file.write_text(json.dumps(json.loads(file.read_text()) | {"GPU generation": ["6.1"]}))
    with pytest.raises(RuntimeError, match=r"compiled for GPU generation 6\.1"):
        Predictor(file.parent, arrays.settings(recipe))


@pytest.mark.parametrize("runtime", ["torch", "inductor"])
def test_merged_pruned_and_recovered_tokens_in_a_cascade(tmp_path, runtime, monkeypatch):
    monkeypatch.setattr(downsample, "CROPPED_SHARES", ())
    bench = contract.transformer(tmp_path, "cuda")
    rows, whole = bench.builder.bundle.holdout, Recipe(runtime, launch="graphs")
    cut = replace(whole, downsampling=0.5, pruning=0.1, recovery=(Round(0.1, 2),))
    eager, first, cascade = (
        rows.collect(contract.load(bench, each).predict, 5)
        for each in (Recipe().with_cuts_of(cut), cut, replace(cut, escalation=0.4, fallback=whole))
    )
    assert drift(first, eager) < 0.02 < drift(first, rows.truth().reference)
    passed_on = np.isclose(cascade["logits"], rows.truth().reference["logits"], atol=0.01).all(1)
    assert 0.1 < passed_on.mean() < 0.8


def test_a_model_for_the_cpu_recovers_on_the_gpu(tmp_path):
    bench = contract.photos(tmp_path)
    trainer = bench_for(bench.builder.bundle, "cuda").builder.hardware.trainer
    hardware = replace(bench.builder.hardware, trainer=trainer)
    bench = replace(bench, builder=replace(bench.builder, hardware=hardware))
    cut = Recipe(pruning=0.6)
    before, after = (run_trial(bench, e) for e in (cut, replace(cut, recovery=(Round(0.6, 8),))))
    assert after.quality.drift < before.quality.drift
    assert after.measurement.gpu_memory_mb == 0
    starved = replace(bench.builder, hardware=replace(hardware, gpu_memory_mb=0.001))
    result = run_trial(replace(bench, builder=starved), replace(cut, recovery=(Round(0.6, 1),)))
    assert "CUDA out of memory" in result.failure.cause


def test_the_profile_times_the_gpus_kernels(project, tmp_path):
    project.prepare(device="cuda")
    found = project.loader.profile(2, tmp_path / "trace.json")
    assert found.stages_ms[MODEL] > 0
    assert any("conv" in each.name and each.ms > 0 for each in found.operators)
    assert all(each.name.startswith("aten::") for each in found.operators)
    names = [each.name for each in found.modules]
    assert "features.0" in names
    assert len(names) == len(set(names))
    assert any("HtoD" in each.name for each in found.copies)
    assert any("DtoH" in each.name for each in found.synchronisations)
    assert '"kernel"' in (tmp_path / "trace.json").read_text()


@pytest.mark.parametrize("launch", ["plain", "graphs"])
def test_a_batch_that_does_not_fit_fails_for_memory_and_a_smaller_one_runs(project, launch):
    (project.folder / "greedy.py").write_text(GREEDY)
    project.configure(model="greedy.py:model")
    bench = replace(bench_for(project.prepare(device="cuda"), "cuda"), request_rows=None)
    assert run_trial(bench, Recipe(batch_size=256, launch=launch)).failure.kind == "memory"
    assert run_trial(bench, Recipe(batch_size=8, launch=launch)).failure is None
