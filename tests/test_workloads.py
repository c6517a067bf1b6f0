"""Each kind of model and data, prepared and served as the original."""

import json
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from autotune.errors import InputError
from autotune.runtime.feeds import TextFeeder
from autotune.runtime.manifest import Settings
from autotune.runtime.predictor import Predictor
from autotune.workload import prepare
from tests import hub
from tests.samples import shapes

TEXTS = ["the film was good " * 30, "", "bad", "not a very playful plot"]


def served(bundle):
    return Predictor(bundle.original, Settings(max_batch_size=2)).predict


def write_table(project, **columns):
    pd.DataFrame(columns).to_csv(project.folder / "data.csv", index=False)
    project.configure(data="data.csv")


def save_photos(folder, count):
    generator = np.random.default_rng(0)
    folder.mkdir()
    for at in range(count):
        Image.fromarray(generator.integers(0, 255, (30, 40, 3), np.uint8)).save(
            folder / f"{at}.png"
        )
    return [Image.open(folder / f"{at}.png") for at in range(count)]


def is_among(row, rows):
    return any(np.allclose(row, other, atol=1e-4) for other in rows)


@torch.no_grad()
def test_text_classification(project):
    model, tokenizer = hub.save_bert(project.folder / "bert", "BertForSequenceClassification")

    def expected(texts):
        return model(**tokenizer(texts, padding=True, truncation=True, return_tensors="pt")).logits

    texts = hub.sentences(60)
    write_table(project, text=texts, label=np.array(["neg", "Pos"])[expected(texts).argmax(1)])
    project.configure(model="hf:bert", metric="accuracy")
    bundle = project.prepare()
    assert bundle.facts.original_score == 1
    np.testing.assert_allclose(served(bundle)(TEXTS), expected(TEXTS), atol=1e-4)


@torch.no_grad()
def test_token_classification_scores_the_first_token_of_each_word(project):
    names = ["O", "B-PER", "B-LOC"]
    model, tokenizer = hub.save_bert(project.folder / "ner", "BertForTokenClassification", names)
    texts, tags = [" ".join(text.split()[:9]) for text in hub.sentences(60)], []
    for text in texts:
        encoded = tokenizer(text.split(), is_split_into_words=True, return_tensors="pt")
        classes = model(**encoded).logits[0].argmax(1)
        firsts = [encoded.word_ids().index(word) for word in range(len(text.split()))]
        tags.append(" ".join(names[classes[first]] for first in firsts))
    write_table(project, text=texts, label=tags)
    project.configure(model="hf:ner")
    bundle = project.prepare()
    assert (bundle.facts.original_score, bundle.facts.labelled) == (1, True)
    encoded = tokenizer(TEXTS, padding=True, truncation=True, return_tensors="pt")
    expected = model(**encoded).logits * encoded.attention_mask[..., None]
    np.testing.assert_allclose(served(bundle)(TEXTS), expected, atol=1e-4)


def test_sentence_embeddings_keep_their_own_pipeline(project):
    model = hub.save_sentence_model(project.folder / "embedder")
    write_table(project, text=hub.sentences(30))
    project.configure(model="hf:embedder")
    bundle = project.prepare()
    assert bundle.facts.scoring.metric == "cosine"
    np.testing.assert_allclose(served(bundle)(TEXTS), model.encode(TEXTS), atol=1e-4)


@torch.no_grad()
def test_image_classification_uses_the_models_processor(project):
    model, processor = hub.save_vit(project.folder / "vit")
    photos = save_photos(project.folder / "photos", 9)
    project.configure(model="hf:vit", data="photos")
    expected = model(**processor(photos, return_tensors="pt")).logits
    bundle = project.prepare()
    assert bundle.facts.scoring.metric == "agreement"
    assert all(is_among(row, expected) for row in bundle.holdout.truth().reference["output"])


@torch.no_grad()
def test_timm_uses_the_models_transform_and_class_names(project):
    import timm

    model = timm.create_model("test_resnet", pretrained=False).eval()
    timm.models.save_for_hf(model, project.folder / "net", safe_serialization=True)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    expected = model(
        torch.stack([transform(each) for each in save_photos(project.folder / "photos", 6)])
    )
    synsets = [timm.data.ImageNetInfo().index_to_label_name(int(at)) for at in expected.argmax(1)]
    write_table(project, path=[f"photos/{at}.png" for at in range(6)], label=synsets)
    project.configure(model=f"timm:local-dir:{project.folder}/net")
    bundle = project.prepare()
    assert bundle.facts.original_score == 1
    assert all(is_among(row, expected) for row in bundle.holdout.truth().reference["output"])


def test_a_table_of_numbers_is_served_by_column_name(project):
    (project.folder / "line.py").write_text(
        "import torch\n"
        "def model():\n"
        "    line = torch.nn.Linear(2, 1, bias=False)\n"
        "    line.weight.data = torch.tensor([[1.0, -2.0]])\n"
        "    return line\n"
    )
    a, b = np.random.default_rng(0).normal(size=(2, 60))
    write_table(project, a=a, b=b, label=a - 2 * b)
    project.configure(model="line.py:model")
    bundle = project.prepare()
    assert (bundle.facts.scoring.metric, round(bundle.facts.original_score, 4)) == ("r2", 1)
    assert served(bundle)(pd.DataFrame({"b": [1], "a": [5]})).tolist() == [[3]]
    with pytest.raises(ValueError, match=r"shape \(rows, 2\)"):
        served(bundle)(np.ones(2))


def test_badly_imbalanced_classes_are_scored_by_average_precision(project):
    keep = (project.labels == 0) | (np.arange(900) < 30)
    np.savez(project.folder / "data.npz", image=project.images[keep], label=project.labels[keep])
    assert project.prepare().facts.scoring.metric == "average_precision"


def test_a_users_metric_is_better_in_the_direction_given(project):
    (project.folder / "mine.py").write_text(
        "def hits(outputs, labels): return (outputs.argmax(1) == labels).mean()\n"
        "def misses(outputs, labels): return 1.01 - hits(outputs, labels)\n"
    )
    project.configure(metric="mine.py:hits")
    assert project.prepare().facts.original_score > 0.95
    project.configure(metric="mine.py:misses")
    with pytest.raises(InputError, match="higher is better"):
        project.prepare()
    project.configure(direction="lower")
    facts = project.prepare().facts
    assert 0.01 <= facts.scoring.shown(facts.original_score) < 0.06


def test_changed_weights_code_or_data_are_a_new_source(project):
    def source():
        return project.prepare().facts.source

    sources = [source()]
    np.savez(project.folder / "data.npz", image=project.images[::-1], label=project.labels[::-1])
    assert source() == sources[0]
    np.savez(project.folder / "data.npz", image=project.images[1:], label=project.labels[1:])
    sources.append(source())
    project.configure(model="shapes.py:retrained")
    sources.append(source())
    code = project.folder / "shapes.py"
    code.write_text(
        code.read_text().replace("        return self.head(", "        return 1 * self.head(")
    )
    assert len({*sources, source()}) == 4


def test_the_eager_artifact_carries_imported_files_and_no_others(project):
    (project.folder / "parts").mkdir()
    (project.folder / "parts/late.py").write_text("import scipy\nSCALE = 2\n")
    (project.folder / "private.py").write_text("KEY = 1\n")
    (project.folder / "main.py").write_text(
        "import torch, shapes\n"
        "class Scale(torch.nn.Module):\n"
        "    def forward(self, x):\n"
        "        from parts.late import SCALE\n"
        "        return x * SCALE\n"
        "def model(): return torch.nn.Sequential(shapes.model(), Scale())\n"
    )
    project.configure(model="main.py:model")
    original = project.prepare().original
    carried = {str(file.relative_to(original / "code")) for file in original.rglob("*.py")}
    assert carried == {"main.py", "shapes.py", "parts/late.py"}
    assert "scipy" in json.loads((original / "environment.json").read_text())["packages"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, y: {"image": x, "label": y + 1}, "classes 0 to 2, but the data has `3`"),
        (lambda x, y: {"image": x, "label": (y + 1) % 3}, "shuffled labels score"),
        (lambda x, y: {"image": x[:, :, :4], "label": y}, "fails on its data"),
        (lambda x, y: {"image": np.where(x > 2, np.nan, x), "label": y}, "NaN"),
    ],
)
def test_data_that_does_not_fit(project, change, message):
    np.savez(project.folder / "data.npz", **change(*shapes.bars(900, seed=0)))
    with pytest.raises(InputError, match=message):
        project.prepare()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model": "shapes.py:noisy"}, "different outputs"),
        ({"model": "shapes.py:absent"}, "no function `absent`"),
        ({"model": "shapes.py:bars"}, "failed: TypeError"),
        ({"model": "weights.pt"}, "must be hf:"),
        ({"metric": "speed"}, "`metric` must be"),
        ({"group": "patient"}, "has no `patient`"),
    ],
)
def test_models_and_settings_that_cannot_be_used(project, config, message):
    project.configure(**config)
    with pytest.raises(InputError, match=message):
        project.prepare()


def test_rows_that_were_rationed_for_a_short_budget_are_prepared_again(project, monkeypatch):
    monkeypatch.setattr("autotune.workload.prepare._seconds_a_row", lambda *_: 0.1)
    short, long, longer = (project.prepare(seconds).facts for seconds in (120, 1000, 2000))
    assert short.rows["holdout"] < long.rows["holdout"] and longer == long
    medium, again = (project.prepare(seconds).facts for seconds in (300, 1000))
    assert medium.rows["holdout"] == again.rows["holdout"]
    assert medium.rows["search"] < again.rows["search"]


@pytest.mark.parametrize(("budget_s", "row_s"), [(480, 0.02), (30, 0.07)])
def test_a_few_padded_texts_set_the_pace_only_of_a_short_budget(monkeypatch, budget_s, row_s):
    calls_s = []
    original = SimpleNamespace(
        feeder=object.__new__(TextFeeder),
        predict=lambda rows: calls_s.append(len(rows) * (0.07 if len(rows) <= 8 else 0.02)),
    )
    monkeypatch.setattr(prepare, "_work_s", lambda _: sum(calls_s))
    found = prepare._seconds_a_row(original, SimpleNamespace(inputs=list), "cpu", budget_s)
    assert found == pytest.approx(row_s)
