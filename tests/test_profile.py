"""The profile names what was planted."""

import json

import pytest

from autotune.measure import profile as stages

pytestmark = pytest.mark.alone
SLOW = """import time, torch, shapes
class Loops(shapes.Net):
    def forward(self, image):
        logits = super().forward(image)
        for _ in range(50):
            logits.max().item()
            time.sleep(0.001)
        return logits
def postprocess(outputs):
    time.sleep(0.05)
    return outputs
class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 12
    def __getitem__(self, at):
        time.sleep(0.05)
        return torch.full((1, 8, 8), float(at))
def loader():
    return torch.utils.data.DataLoader(Rows(), batch_size=4)
def rows():
    return list(torch.randn(12, 1, 8, 8))
"""


@pytest.mark.parametrize(
    ("config", "bottleneck"),
    [
        ({"data": "slow.py:loader"}, stages.LOADING),
        ({"data": "slow.py:rows", "postprocess": "slow.py:postprocess"}, stages.POSTPROCESSING),
    ],
)
def test_a_slow_stage_is_the_bottleneck(project, config, bottleneck):
    (project.folder / "slow.py").write_text(SLOW)
    project.configure(**config)
    project.prepare()
    found = project.loader.profile(0.3, project.folder / "trace.json")
    assert found.bottleneck == bottleneck
    assert found.most_speedup < 2


def test_the_command_names_a_loop_inside_forward_and_logs_the_trace(project):
    (project.folder / "slow.py").write_text(SLOW)
    finished = project.run("profile", "--model", "slow.py:Loops", "--data", "data.npz", "--json")
    assert finished.returncode == 0, finished.stderr
    found = json.loads(finished.stdout)
    assert f"The bottleneck is {stages.IN_FORWARD}" in finished.stderr
    assert [(each["name"], each["calls"]) for each in found["synchronisations"]] == [
        ("aten::item", 50)
    ]
    assert "features" in [each["name"] for each in found["modules"]]
    assert found["cold_start_ms"] > 0 and len(found["rows_per_s"]) > 1
    trace = project.mlflow.download_artifacts(found["run_id"], "profile/slow-optimized-trace.json")
    with open(trace) as file:  # noqa: PTH123
        assert "module: head" in {event.get("name") for event in json.load(file)["traceEvents"]}
