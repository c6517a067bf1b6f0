"""A variant equals the original, or its recipe is refused with the reason."""

import shutil

import numpy as np
import pytest
import torch

from autotune.recipe import Recipe
from autotune.runtime.torch_engine import load_module
from autotune.workload.adapters import flatten
from tests.conftest import ROOT, bench_for
from tests.contract import load

GRAPHS = [Recipe(fusion=True), Recipe("onnxruntime", fusion=True), Recipe("openvino")]
ROWS = np.random.default_rng(1).normal(size=(70, 6)).astype("float32")


def prepared(project, name, data="data.npz"):
    shutil.copy(ROOT / "tests/samples/traps.py", project.folder)
    np.savez(project.folder / "data.npz", x=np.random.default_rng(0).normal(size=(60, 6)))
    project.configure(model=f"traps.py:{name}", data=data)
    bench = bench_for(project.prepare())
    return bench, load_module(bench.builder.bundle.original).model


@torch.no_grad()
def check_equal(predict, original, rows):
    before = rows.copy()
    expected, found = flatten(original(torch.tensor(before))), predict(rows)
    found = found if isinstance(found, dict) else {"": found}
    assert list(found) == list(expected)
    for name, array in found.items():
        np.testing.assert_allclose(array, expected[name], atol=1e-4)
    assert np.array_equal(rows, before)


@pytest.mark.parametrize("name", ["Base", "Nested", "InPlace", "Tied"])
def test_training_mode_nesting_changes_in_place_and_tied_weights(project, name):
    bench, original = prepared(project, name)
    assert not any(each.training for each in original.modules())
    for recipe in [Recipe(), *GRAPHS]:
        predict = load(bench, recipe).predict
        for rows in (ROWS[:1], ROWS, np.asfortranarray(ROWS), ROWS[::-3]):
            check_equal(predict, original, rows)


def test_tied_weights_stay_one_tensor_when_cast(project):
    bench, _ = prepared(project, "Tied")
    model = load(bench, Recipe(precision="bf16")).engine.module.model
    assert model.again.weight is model.body[0].weight


@pytest.mark.parametrize(
    ("name", "data", "reason", "odd_rows"),
    [
        ("BranchOnRows", "data.npz", "another path for 41 rows", ROWS),
        ("CountsRows", "data.npz", "specialized", ROWS),
        ("BranchOnValue", "data.npz", "data-dependent", 1000 * ROWS),
        (
            "BranchOnLength",
            "traps.py:sequences",
            "a size of 513",
            np.tile(ROWS.reshape(3, 2, 70), 9),
        ),
        ("CountsLength", "traps.py:sequences", "specialized", ROWS.reshape(3, 2, 70)),
        ("CountsPixels", "traps.py:images", "specialized", ROWS.reshape(2, 1, 7, 30)),
    ],
)
def test_what_a_graph_would_fix_is_refused_and_runs_in_parts(project, name, data, reason, odd_rows):
    bench, original = prepared(project, name, data)
    for recipe in GRAPHS:
        with pytest.raises(Exception, match=reason):
            bench.builder.build(recipe)
    check_equal(load(bench, GRAPHS[1].with_option("parts")).predict, original, odd_rows)


@pytest.mark.parametrize(("name", "shape"), [("Sequences", (3, 2, 70)), ("Images", (2, 1, 7, 30))])
def test_sizes_that_vary_are_not_fixed(project, name, shape):
    bench, original = prepared(project, name, f"traps.py:{name.lower()}")
    rows = ROWS.reshape(shape)
    for recipe in GRAPHS:
        predict = load(bench, recipe).predict
        check_equal(predict, original, rows)
        mixed = predict([rows[0], rows[1][..., :9], rows[1]])
        np.testing.assert_allclose(mixed[[0, 2]], predict(rows[:2]), atol=1e-5)


def test_an_optional_input_that_the_data_lacked_is_not_ignored(project):
    bench, _ = prepared(project, "Nested")
    with pytest.raises(ValueError, match="without `scale`"):
        load(bench, Recipe()).predict({"x": ROWS, "scale": ROWS})


def test_fp16_refuses_rows_that_overflow_it(project):
    bench, _ = prepared(project, "Base")
    with pytest.raises(OverflowError, match="overflow fp16"):
        load(bench, Recipe(precision="fp16")).predict(1e5 * ROWS)


def test_fp16_is_refused_for_a_layer_that_overflows_unless_that_is_spared(project):
    bench, original = prepared(project, "Large")
    with pytest.raises(OverflowError, match=r"body\.0 has values"):
        bench.builder.build(Recipe(precision="fp16"))
    found = load(bench, Recipe(precision="fp16", spared=0.1)).predict(ROWS)
    np.testing.assert_allclose(found, original(torch.tensor(ROWS)).detach(), atol=0.01)


def test_an_attention_block_that_cannot_be_converted_stays_in_float(project):
    shutil.copy(ROOT / "tests/samples/traps.py", project.folder)
    np.savez(project.folder / "data.npz", image=project.images)
    project.configure(model="traps.py:Attends")
    bench, static = bench_for(project.prepare()), Recipe("onnxruntime", "static", fusion=True)
    with pytest.raises(Exception, match="data-dependent"):
        bench.builder.build(static)
    recipe = static.with_option("parts")
    found, expected = (load(bench, e).predict(project.images) for e in (recipe, Recipe()))
    assert 1e-5 < np.abs(found - expected).max() < 0.1
    parts = {each.name for each in (bench.builder.artifact(recipe) / "parts").iterdir()}
    assert "model.mix" in parts and "model.attention" not in parts
