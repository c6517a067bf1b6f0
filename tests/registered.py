"""Source models in a registry: ONNX graphs with seeded weights, which are quick to search."""

import tempfile
from pathlib import Path

import numpy as np
import yaml
from onnx import TensorProto, helper, numpy_helper, save

ROWS = np.random.default_rng(0).normal(size=(300, 16)).astype(np.float32)
SPACE = {
    "runtime": "onnxruntime",
    "quantization": "none",
    "pruning": 0,
    "fusion": [True, False],
    "threads": 1,
}


def weights(seed):
    return np.random.default_rng(seed).normal(size=(16, 8)).astype(np.float32)


def register(client, seed, name="net"):
    """Returns the version's number."""
    rows, scores = (
        helper.make_tensor_value_info(n, TensorProto.FLOAT, ["n", w])
        for n, w in (("x", 16), ("y", 8))
    )
    layer = helper.make_node("MatMul", ["x", "w"], ["y"])
    graph = helper.make_graph(
        [layer], "net", [rows], [scores], [numpy_helper.from_array(weights(seed), "w")]
    )
    if not client.search_registered_models(f"name = '{name}'"):
        client.create_registered_model(name)
    with tempfile.TemporaryDirectory() as folder:
        save(
            helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 18)]),
            f"{folder}/model.onnx",
        )
        Path(folder, "MLmodel").write_text(
            yaml.safe_dump({"flavors": {"onnx": {"data": "model.onnx"}}})
        )
        run = client.create_run("0").info
        client.log_artifacts(run.run_id, folder, "model")
    return int(client.create_model_version(name, f"{run.artifact_uri}/model", run.run_id).version)


def seed_of(outputs, seeds=range(1, 10)):
    """Whose outputs these are, for the first rows."""
    expected = {seed: ROWS[: len(outputs)] @ weights(seed) for seed in seeds}
    return next(seed for seed in seeds if np.allclose(outputs, expected[seed], atol=1e-3))
