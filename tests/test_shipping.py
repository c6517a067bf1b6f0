"""Triton repositories, tables of outputs, joined requests, and the files in deploy/."""

import importlib.util
import json
import re
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import yaml
from google.protobuf import text_format
from PIL import Image

from autotune.errors import InputError
from autotune.recipe import Recipe
from autotune.serving import pieces, tables, triton
from autotune.serving.follower import Served
from autotune.tracking.package import variant_of
from autotune.tuning.gate import packaging
from tests import contract
from tests.conftest import AUTOTUNE, ROOT, bench_for
from tests.servers import program

DEPLOY = ROOT / "deploy"
SECRETS = (
    "POSTGRES_PASSWORD",
    "MLFLOW_PASSWORD",
    "MLFLOW_SECRET_KEY",
    "RAY_AUTH_TOKEN",
    "GRAFANA_PASSWORD",
)


@pytest.fixture(scope="module")
def arrays(tmp_path_factory):
    return contract.arrays(tmp_path_factory.mktemp("arrays"))


def packaged(bench, recipe, path):
    bench.builder.build(recipe)
    packaging.package(bench, recipe, path)
    return SimpleNamespace(
        number=3, provenance=SimpleNamespace(recipe=recipe), tags={"cpu_flags": "avx2"}
    )


def tritons_schema():
    """Without the client's package, which imports gRPC."""
    file = Path(importlib.util.find_spec("tritonclient").origin).parent / "grpc/model_config_pb2.py"
    spec = importlib.util.spec_from_file_location("model_config_pb2", file)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module.ModelConfig()


@pytest.mark.parametrize(
    "recipe", [Recipe(fusion=True), Recipe("onnxruntime"), Recipe("openvino", fusion=None)], ids=str
)
def test_a_triton_model_meets_tritons_schema_and_runs_under_its_names(arrays, recipe, tmp_path):
    version = packaged(arrays, recipe, tmp_path / "package")
    assert triton.refusal(version, tmp_path / "package") is None
    (folder := tmp_path / "m").mkdir()
    triton.write("m", version, tmp_path / "package", folder)
    config = text_format.Parse((folder / "config.pbtxt").read_text(), tritons_schema())
    rows = arrays.builder.bundle.probes
    feed = dict(
        zip((each.name for each in config.input), rows.inputs(range(8)).values(), strict=True)
    )
    for each in config.input:
        assert list(feed[each.name].shape[1:]) == list(
            each.reshape.shape if each.HasField("reshape") else each.dims
        )
    wanted = config.output[-1].name
    if config.backend == "onnxruntime":
        import onnxruntime

        [found] = onnxruntime.InferenceSession(folder / "3/model.onnx").run([wanted], feed)
    elif config.backend == "openvino":
        import openvino

        found = openvino.compile_model(
            folder / "3/model.xml", "CPU", {"INFERENCE_PRECISION_HINT": "f32"}
        )(feed)[wanted]
    else:
        import torch

        found = torch.jit.load(folder / "3/model.pt")(*map(torch.tensor, feed.values()))[
            int(wanted[-1])
        ]
    np.testing.assert_allclose(found, rows.truth().reference["logits"], atol=1e-3)
    version.tags["cpu_flags"] = "avx512_bf16"
    assert bool(triton.refusal(version, tmp_path / "package")) == (recipe.runtime == "openvino")


def test_requests_are_joined_and_a_bad_one_harms_no_other(arrays, tmp_path):
    version, probes = packaged(arrays, Recipe(), tmp_path / "package"), arrays.builder.bundle.probes
    assert "eager" in triton.refusal(version, tmp_path / "package")
    served = Served(
        SimpleNamespace(download=lambda _, to: (tmp_path / "package").replace(to)), version
    )
    first, second = ({n: a.tolist() for n, a in probes.inputs(e).items()} for e in ([0], [1, 2]))
    for requests in ([first, second], [first, first | {"image": [[1]]}, second]):
        answers = served.answer(requests)
        found = np.vstack([answers[0]["logits"], answers[-1]["logits"]])
        np.testing.assert_allclose(found, probes.truth().reference["logits"][:3], atol=1e-4)
    assert "must have shape" in str(answers[1])
    served.close()


def test_images_travel_as_files_and_meet_the_models_own_transform(project, tmp_path):
    (project.folder / "seeing.py").write_text(
        "import numpy as np, shapes\ndef model():\n    net = shapes.model()\n"
        "    net.transform = lambda image: np.asarray(image, np.float32)[None, :, :, 0] / 128\n    return net"
    )
    (photos := project.folder / "photos").mkdir()
    for at, image in enumerate(project.images[:70]):
        Image.fromarray((128 * image[0]).clip(0, 255).astype("uint8")).save(photos / f"{at:02}.png")
    project.configure(model="seeing.py:model", data="photos")
    packaged(bench_for(project.prepare()), Recipe(), package := tmp_path / "package")
    worker = pieces.Worker(pieces.packed(package))
    with tables.writer(tmp_path / "out.parquet") as write:
        for piece in pieces.read(photos, variant_of(package), None, rows_per_s=16):
            write(worker(piece))
    found = pd.read_parquet(tmp_path / "out.parquet")
    assert (found["image"].iloc[-1], list(found["row"])) == (
        str(photos / "69.png"),
        list(range(70)),
    )
    assert (np.stack(found["output"]).argmax(1) == project.labels[:70]).mean() > 0.9


def test_outputs_of_every_form_are_written_and_text_stays_text(tmp_path):
    boxes = [{"boxes": np.ones((count, 4), "float32")} for count in (0, 2)]
    for name in ("boxes.parquet", "boxes.jsonl"):
        with tables.writer(tmp_path / name) as write:
            for row in (0, 1):
                write(tables.table_of(range(row, row + 1), {}, boxes[row : row + 1]))
    assert list(map(len, pd.read_parquet(tmp_path / "boxes.parquet")["boxes"])) == [0, 2]
    assert (
        json.loads((tmp_path / "boxes.jsonl").read_text().splitlines()[1])["boxes"] == [[1] * 4] * 2
    )
    with tables.writer(tmp_path / "names.csv") as write:
        write(
            tables.table_of(range(2), {}, {"name": ["=1+1", "cat"], "score": np.array([-1.5, 2])})
        )
    assert pd.read_csv(tmp_path / "names.csv").values.tolist() == [
        [0, "'=1+1", -1.5],
        [1, "cat", 2],
    ]
    with (
        pytest.raises(InputError, match="too many axes"),
        tables.writer(tmp_path / "names.csv") as write,
    ):
        write(tables.table_of(range(2), {}, boxes))
    assert "cat" in (tmp_path / "names.csv").read_text() and len(list(tmp_path.iterdir())) == 3


def test_the_unit_passes_systemds_check(tmp_path):
    unit = (DEPLOY / "autotune.service").read_text().replace("/opt/autotune/bin/autotune", AUTOTUNE)
    (file := tmp_path / "autotune.service").write_text(unit)
    done = subprocess.run(
        [program("systemd-analyze"), "verify", file], capture_output=True, text=True
    )
    assert (done.returncode, "autotune.service" in done.stderr) == (0, False), done.stderr


def test_compose_needs_every_secret_and_publishes_only_on_loopback():
    def resolved(secrets):
        command = [
            program("docker-compose"),
            "--env-file=/dev/null",
            "-f",
            DEPLOY / "compose.yaml",
            "config",
        ]
        return subprocess.run(command, env=dict.fromkeys(secrets, "x"), capture_output=True).stdout

    assert not any(resolved(set(SECRETS) - {each}) for each in SECRETS)
    for name, service in yaml.safe_load(resolved(SECRETS))["services"].items():
        assert service["user"] not in ("root", "0")
        published = [each["host_ip"] for each in service.get("ports", ())]
        assert published == ["127.0.0.1"] * (name in ("mlflow", "prometheus", "grafana"))


def test_the_rules_pass_promtool_and_name_only_metrics_that_exist(tmp_path):
    panels = json.loads((DEPLOY / "grafana/dashboards/autotune.json").read_text())["panels"]
    rules = [{"record": f"panel_{e['id']}", "expr": e["targets"][0]["expr"]} for e in panels]
    (tmp_path / "panels.yml").write_text(
        yaml.safe_dump({"groups": [{"name": "a", "rules": rules}]})
    )
    subprocess.run(
        [program("promtool"), "check", "config", DEPLOY / "prometheus/prometheus.yml"], check=True
    )
    subprocess.run([program("promtool"), "check", "rules", tmp_path / "panels.yml"], check=True)
    used = set(
        re.findall(r"autotune_\w+", str(rules) + (DEPLOY / "prometheus/alerts.yml").read_text())
    )
    assert used == set(
        re.findall(r"autotune_\w+", (ROOT / "autotune/daemon/endpoints.py").read_text())
    )
