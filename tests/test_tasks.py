"""Tasks beyond one class a row, and the user's functions around a model."""

import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from autotune.errors import InputError
from autotune.recipe import Recipe
from autotune.trial import run_trial
from autotune.tuning.gate import packaging
from autotune.tuning.gate.accuracy import judge
from autotune.workload import boxes
from autotune.workload.data.coco import read_coco
from autotune.workload.metrics import Scoring, Truth
from tests import contract, hub, squares
from tests.conftest import bench_for
from tests.test_workloads import TEXTS, save_photos, served, write_table

ONNX = Recipe("onnxruntime", fusion=True)
LINE = """import torch
def model():
    line = torch.nn.Linear(3, 3, bias=False)
    line.weight.data = torch.eye(3)
    return line
"""


@torch.no_grad()
def test_sentence_pairs(project):
    model, tokenizer = hub.save_bert(project.folder / "bert", "BertForSequenceClassification")
    write_table(project, answer=hub.sentences(60)[::-1], question=hub.sentences(60))
    project.configure(model="hf:bert")
    with pytest.raises(InputError, match="or to a pair"):
        project.prepare()
    project.configure(inputs=["question", "answer"])
    firsts, seconds = TEXTS[::2], TEXTS[:1:-1]
    encoded = tokenizer(firsts, seconds, padding=True, truncation=True, return_tensors="pt")
    predict = contract.load(bench_for(project.prepare()), ONNX).predict
    for rows in (
        list(zip(firsts, seconds, strict=True)),
        pd.DataFrame({"answer": seconds, "question": firsts}),
    ):
        np.testing.assert_allclose(predict(rows), model(**encoded).logits, atol=1e-4)
    with pytest.raises(ValueError, match="pairs of strings"):
        predict(["ab"])


@torch.no_grad()
def test_a_language_model_is_scored_by_its_perplexity(project):
    _, tokenizer = hub.save_bert(project.folder / "gpt", "BertModel")
    config = transformers.GPT2Config(
        vocab_size=len(tokenizer),
        n_positions=24,
        n_embd=32,
        n_layer=2,
        n_head=2,
        initializer_range=0.2,
    )
    (model := transformers.GPT2LMHeadModel(config).eval()).save_pretrained(project.folder / "gpt")
    (project.folder / "lines.txt").write_text("\r\n\r\n".join(hub.sentences(60)))
    project.configure(model="hf:gpt", data="lines.txt")
    bench = bench_for(bundle := project.prepare())
    texts = bundle.holdout.inputs(range(len(bundle.holdout)))
    encoded = tokenizer(texts, padding=True, return_tensors="pt")
    loss = model(**encoded, labels=encoded.input_ids.where(encoded.attention_mask > 0, -100)).loss
    scoring = bundle.facts.scoring
    assert scoring.shown(bundle.facts.original_score) == pytest.approx(float(loss.exp()), rel=1e-4)
    contract.check_outputs(bench, ONNX, 0, 1e-4)
    truth = bundle.holdout.truth()
    worse = {name: each - 0.02 for name, each in truth.reference.items()}
    assert judge(scoring, worse, truth, 0.99, len(texts)).status == "failed"


@pytest.mark.parametrize("form", ["columns", "names"])
def test_several_labels_a_row(project, form):
    (project.folder / "line.py").write_text(LINE)
    scores = np.random.default_rng(0).normal(size=(900, 3))
    scores = scores[(scores > 0).any(axis=1)]
    inputs, marks = dict(zip("abc", scores.T, strict=True)), (scores > 0).astype(int)
    if form == "columns":
        write_table(project, **inputs, **dict(zip("xyz", marks.T, strict=True)))
        project.configure(label=list("xyz"))
    else:
        write_table(
            project, **inputs, label=["; ".join(np.array(list("xyz"))[e > 0]) for e in marks]
        )
    project.configure(model="line.py:model")
    bundle = project.prepare()
    scoring, truth = bundle.facts.scoring, bundle.holdout.truth()
    assert (scoring.task, scoring.metric) == ("labels", "average_precision")
    assert bundle.facts.original_score == pytest.approx(1)

    def verdict(shift):
        return judge(scoring, {"output": truth.reference["output"] + shift}, truth, 0.99, 500)

    assert verdict([0, 0.01, 0]).status == "passed"
    assert "for label 1" in verdict([0, -1, 0]).reason  # which no ranking shows


def test_regression_by_an_error_that_should_be_low(project):
    (project.folder / "line.py").write_text(LINE)
    values, noise = np.random.default_rng(0).normal(size=(2, 900, 3))
    np.savez(project.folder / "data.npz", input=values, label=values + 0.1 * noise)
    project.configure(model="line.py:model", metric="rmse")
    bundle = project.prepare()
    scoring, truth = bundle.facts.scoring, bundle.holdout.truth()
    assert scoring.shown(bundle.facts.original_score) == pytest.approx(0.1, rel=0.1)
    near, far = (
        judge(scoring, {"output": truth.reference["output"] + e}, truth, 0.99, 600)
        for e in (2e-3, 0.03)
    )
    assert (near.status, far.status) == ("passed", "failed")


def test_functions_are_served_and_timed_with_a_graph(project, tmp_path_factory):
    (project.folder / "line.py").write_text(LINE)
    (project.folder / "around.py").write_text("""import time, numpy as np
NAMES = np.array(list("abc"))
def count(texts):
    time.sleep(0.01)
    return np.array([[text.count(name) for name in NAMES] for text in texts], float)
def name(scores, texts):
    return [f"{text}: {best}" for text, best in zip(texts, NAMES[scores.argmax(1)])]
""")
    write_table(project, text=["a" * (at % 5) + "b" * (at % 7) + "c" for at in range(35)])
    project.configure(
        model="line.py:model", preprocess="around.py:count", postprocess="around.py:name"
    )
    bench = bench_for(project.prepare())
    result = run_trial(bench, ONNX)
    assert result.quality.exact and result.measurement.timing.mean_ms >= 10
    packaging.package(bench, ONNX, package := tmp_path_factory.mktemp("out") / "package")
    (project.folder / "around.py").unlink()
    assert packaging.package_fault(bench, ONNX, package, {"output": 1e-4}) is None
    assert "torch" not in (package / "requirements.txt").read_text()
    code = f"import mlflow; print(mlflow.pyfunc.load_model('{package}').predict(['abb', 'c']))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd="/") == b"['abb: b', 'c: c']\n"


def test_numbers_that_postprocess_gives_are_the_ones_scored(project):
    (project.folder / "line.py").write_text(
        LINE + "def unscale(outputs): return outputs * 50 + 7\n"
    )
    values = np.random.default_rng(0).normal(size=(90, 3))
    np.savez(project.folder / "data.npz", input=values, label=values * 50 + 7)
    project.configure(model="line.py:model", postprocess="line.py:unscale")
    assert project.prepare().facts.original_score == pytest.approx(1)


def test_a_detector_is_scored_on_coco_and_takes_any_size(project):
    squares.lay_out(project, 30)
    bundle = project.prepare()
    assert (bundle.facts.scoring.metric, bundle.facts.original_score) == ("map", 1)
    photo = np.zeros((90, 23, 3), np.uint8)
    photo[70:79, 5:14, 1] = 255
    found, nothing = served(bundle)([photo, photo[:50]])
    assert (found["boxes"].tolist(), found["labels"].tolist()) == ([[5, 70, 14, 79]], [1])
    assert (nothing["boxes"].shape, served(bundle)([])) == ((0, 4), [])


@pytest.mark.parametrize(("section", "key"), [("categories", "name"), ("images", "file_name")])
def test_a_coco_entry_that_lacks_a_key_is_named(project, section, key):
    squares.lay_out(project, 3)
    content = json.loads((file := project.folder / "coco.json").read_text())
    del content[section][1][key]
    file.write_text(json.dumps(content))
    with pytest.raises(InputError, match=f"entry 2 of `{section}` has no `{key}`"):
        read_coco(file)


@torch.no_grad()
def test_a_hub_detector_gives_the_librarys_boxes(project):
    torch.manual_seed(0)
    backbone = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], out_features=["stage2"]
    )
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in
             {"layers": 1, "ffn_dim": 32, "attention_heads": 2}.items()}  # fmt: skip
    config = transformers.DetrConfig(
        backbone_config=backbone, d_model=32, num_queries=8, num_labels=4, init_std=0.1, **sizes
    )
    model = transformers.DetrForObjectDetection(config).eval()
    processor = transformers.DetrImageProcessor(size={"shortest_edge": 48, "longest_edge": 80})
    for each in (model, processor):
        each.save_pretrained(project.folder / "detr")
    photos = save_photos(project.folder / "photos", 9)
    project.configure(model="hf:detr", data="photos", threshold=1e-3)
    predict = contract.load(bench_for(project.prepare()), ONNX).predict
    odd = [photos[0], photos[1].resize((25, 100))]
    for photo, found in zip(odd, predict(odd), strict=True):
        outputs = model(**processor(photo, return_tensors="pt"))
        [expected] = processor.post_process_object_detection(outputs, 1e-3, [photo.size[::-1]])
        assert found["labels"].tolist() == expected["labels"].tolist() != []
        np.testing.assert_allclose(found["boxes"], expected["boxes"], atol=0.5)


def test_mean_average_precision_on_a_case_worked_by_hand():
    objects = np.array(
        [[[0, 0, 10, 10, 1, 0], [20, 0, 30, 10, 1, 0], [50, 0, 90, 90, 0, 0]]], float
    )
    hit, miss, in_crowd = [0, 0, 10, 10, 0.7, 0], [0, 40, 9, 50, 0.8, 0], [60, 0, 70, 9, 0.9, 0]
    found = boxes.detections([np.array([hit, miss, in_crowd])])
    # Half of the recall, at half of the precision: 51 of the 101 points.
    assert boxes.mean_average_precision(found, objects)(np.arange(1)) == pytest.approx(
        0.5 * 51 / 101
    )


@given(st.integers(0, 2**31), st.integers(1, 12))
def test_box_agreement_ignores_order_and_notices_a_lost_box(seed, count):
    generator = np.random.default_rng(seed)
    corners = generator.uniform(0, 100, (count, 2))
    scores, labels = generator.uniform(0.1, 1, count), generator.integers(0, 3, count)
    table = np.column_stack(
        [corners, corners + generator.uniform(1, 30, (count, 2)), scores, labels]
    )

    def agreement(other):
        return boxes.agreement(boxes.padded([other], 12), boxes.padded([table], 12))(np.arange(1))

    shuffled, shifted = (
        boxes.padded([e], 12) for e in (generator.permutation(table), table + 0.01)
    )
    assert [boxes.are_equal(e, boxes.padded([table], 12)) for e in (shuffled, shifted)] == [
        True,
        False,
    ]
    assert agreement(generator.permutation(table)) == pytest.approx(1)
    assert agreement(table[1:]) == pytest.approx(
        1 - scores[0] / (2 * scores.sum() - scores[0]), abs=1e-5
    )


def test_the_gate_refuses_boxes_whose_scores_are_shifted():
    reference = boxes.detections([np.array([[at, 0, at + 9, 9, 0.9, 0]]) for at in range(400)])
    truth, shifted = Truth({"output": reference}, None, np.arange(400)), reference.copy()
    shifted[:, 0, boxes.WEIGHT] -= 0.2
    verdict = judge(
        Scoring("boxes", "box_agreement", "output"), {"output": shifted}, truth, 0.99, 400
    )
    assert (verdict.kept, "scores shift" in verdict.reason) == (1, True)
