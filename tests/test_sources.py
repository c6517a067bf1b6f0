"""Graph files and MLflow's flavours as the model."""

import mlflow
import numpy as np
import pytest
import torch

from autotune.backends import adapt
from autotune.config import load_config
from autotune.errors import InputError
from autotune.recipe import Recipe
from autotune.tuning.space import load_space, plan_recipes
from tests import contract, hub
from tests.conftest import bench_for
from tests.samples import shapes
from tests.test_workloads import TEXTS, served, write_table

REQUIREMENTS = {"pip_requirements": []}  # or MLflow loads the model to find them


@pytest.fixture(scope="module")
def net():
    return shapes.model().eval()


def save_graph(net, path, rows):
    """With `rows` fixed, or any number."""
    sizes = None if rows else ({0: torch.export.Dim("rows")},)
    program = torch.export.export(net, (torch.zeros(rows or 2, 1, 8, 8),), dynamic_shapes=sizes)
    if path.suffix == ".pt2":
        torch.export.save(program, path)
    else:
        torch.onnx.export(program, verbose=False).save(path, external_data=True)


@pytest.mark.parametrize(
    ("file", "rows"), [("net.pt2", None), ("net.pt2", 1), ("net.onnx", None), ("net.onnx", 4)]
)
def test_a_graph_takes_any_number_of_rows_on_each_runtime(project, net, file, rows):
    save_graph(net, project.folder / file, rows)
    project.configure(model=file)
    bench = bench_for(bundle := project.prepare())
    expected = net(torch.tensor(project.images[:7])).detach()
    config = load_config(project.folder / "autotune.yaml", {})
    plan = plan_recipes(load_space("default"), config, bench.builder.hardware, bundle.facts)
    for recipe in (plan.original, Recipe("onnxruntime"), Recipe("openvino")):
        np.testing.assert_allclose(
            contract.load(bench, recipe).predict(project.images[:7]), expected, atol=1e-4
        )
    static = adapt(
        Recipe("onnxruntime", "static", fusion=True), bench.builder.hardware, bundle.facts
    )
    contract.check_outputs(bench, static, 1e-5, 0.1)
    assert "needs modules" in plan.left_out["pruning"]
    assert ("torch" in plan.left_out) == file.endswith("onnx")


def test_a_graph_that_was_exported_in_training_mode_is_refused(project):
    save_graph(shapes.model(), project.folder / "net.pt2", None)
    project.configure(model="net.pt2")
    with pytest.raises(InputError, match="different outputs"):
        project.prepare()


@pytest.mark.parametrize("form", ["pickle", "pt2", "onnx"])
def test_mlflow_flavours_of_a_module(project, net, form):
    folder = project.folder / "saved"
    if form == "onnx":
        import onnx

        save_graph(net, project.folder / "net.onnx", None)
        mlflow.onnx.save_model(onnx.load(project.folder / "net.onnx"), folder, **REQUIREMENTS)
    else:
        example = project.images[:1]
        mlflow.pytorch.save_model(
            net, folder, serialization_format=form, input_example=example, **REQUIREMENTS
        )
    project.configure(model="models:/net@best")
    bundle = project.prepare(downloaded=folder)
    assert (bundle.facts.form, bundle.facts.original_score > 0.95) == (
        form.replace("pickle", "module"),
        True,
    )


@torch.no_grad()
def test_the_transformers_flavour_keeps_its_tokenizer_and_labels(project):
    import transformers

    model, tokenizer = hub.save_bert(
        project.folder / "bert", "BertForSequenceClassification", ("yes", "no")
    )

    def expected(texts):
        return model(**tokenizer(texts, padding=True, truncation=True, return_tensors="pt")).logits

    pipeline = transformers.pipeline("text-classification", str(project.folder / "bert"))
    mlflow.transformers.save_model(pipeline, project.folder / "saved", **REQUIREMENTS)
    texts = hub.sentences(60)
    write_table(project, text=texts, label=np.array(["YES", "no"])[expected(texts).argmax(1)])
    bundle = project.prepare(downloaded=project.folder / "saved")
    assert bundle.facts.original_score == 1
    np.testing.assert_allclose(served(bundle)(TEXTS), expected(TEXTS), atol=1e-4)


def test_the_sentence_transformers_flavour(project):
    model = hub.save_sentence_model(project.folder / "embedder")
    mlflow.sentence_transformers.save_model(model, project.folder / "saved", **REQUIREMENTS)
    write_table(project, text=hub.sentences(30))
    bundle = project.prepare(downloaded=project.folder / "saved")
    np.testing.assert_allclose(served(bundle)(TEXTS), model.encode(TEXTS), atol=1e-4)
