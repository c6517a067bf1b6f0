import pytest
from hypothesis import given
from hypothesis import strategies as st

from autotune.config import load_config
from autotune.errors import InputError, require_extra
from autotune.state import State
from autotune.tuning.budget import parse_duration


@pytest.mark.parametrize(
    ("text", "seconds"), [("90s", 90), ("10m", 600), ("4h", 14400), ("1h30m", 5400), ("1.5H", 5400)]
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@given(st.integers(0, 99), st.integers(0, 999), st.integers(1, 999))
def test_a_duration_is_the_sum_of_its_parts(hours, minutes, seconds):
    assert parse_duration(f"{hours}h{minutes}m{seconds}s") == hours * 3600 + minutes * 60 + seconds


@pytest.mark.parametrize("text", ["", "90", "0s", "-5m", "5m1h", "10 minutes", "1e9h", "999d"])
def test_bad_durations(text):
    with pytest.raises(InputError, match="--budget"):
        parse_duration(text)


def test_paths_are_relative_to_the_file_and_flags_to_the_working_folder(tmp_path, monkeypatch):
    (tmp_path / "sub/local").mkdir(parents=True)
    (tmp_path / "sub/a.yaml").write_text("model: hf:local\ndata: a.csv\nmetric: m.py:score\n")
    monkeypatch.chdir(tmp_path)
    config = load_config(tmp_path / "sub/a.yaml", {"unlabelled": "b.csv"})
    assert config.model == f"hf:{tmp_path}/sub/local"
    assert (config.data, config.metric) == (f"{tmp_path}/sub/a.csv", f"{tmp_path}/sub/m.py:score")
    assert config.unlabelled == f"{tmp_path}/b.csv"
    assert config.name == "local-optimized"


def test_a_model_and_data_on_the_command_line_ignore_another_models_file(tmp_path, monkeypatch):
    (tmp_path / "autotune.yaml").write_text("name: other\nmodel: timm:x\ndata: x.csv\n")
    monkeypatch.chdir(tmp_path)
    assert load_config(None, {"model": "hf:org/bert", "data": "a.csv"}).name == "bert-optimized"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model: a\ndata: b\nobjectiv: memory", "unknown key `objectiv` .did you mean `objective`"),
        ("model: a\ndata: b\nlimits: {p99: 3}", "did you mean `limits.p99_ms`"),
        ("model: a", "`data` is required"),
        ("model: a\ndata: b\naccuracy_floor: 99", "accuracy_floor"),
        ("model: a\ndata: b\nname: ../x", "`name`"),
        ("model: [", "not valid YAML"),
        ("- a", "key: value"),
        ("model: " + "[" * 5000, "20 levels"),
        ("a: &a [1]\nmodel: [" + "*a," * 30 + "]", "20 aliases"),
    ],
)
def test_bad_configs(tmp_path, text, message):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_config(tmp_path / "a.yaml", {})


def test_a_missing_extra_is_named_with_its_command():
    with pytest.raises(InputError, match=r'pip install "\.\[hf\]"'):
        require_extra("hf", "json", "no_such_module")


def test_state_from_a_newer_release_is_left_alone(tmp_path):
    (tmp_path / "format.json").write_text('{"format": 999}')
    with pytest.raises(InputError, match="newer"):
        State(tmp_path).create()
    assert [entry.name for entry in tmp_path.iterdir()] == ["format.json"]
