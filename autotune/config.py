"""autotune.yaml as pydantic models."""

import difflib
import re
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args

import yaml
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    field_validator,
)

from autotune.errors import InputError, as_input_error

DEFAULT_FILE = Path("autotune.yaml")
MAX_YAML_BYTES = 100_000
MLFLOW_SCHEMES = ("models:/", "runs:/")
Objective = Literal["latency", "throughput", "memory"]
_FORMS = {
    "preprocess": "file.py:function",
    "postprocess": "file.py:function",
    "agent.model": "PROVIDER:NAME",
    "agent.url": "an http(s) URL with no password or query; put a key in AUTOTUNE_LLM_API_KEY",
}
Section = TypeVar("Section", bound="Strict")


class Strict(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True
    )


class Limits(Strict):
    p99_ms: PositiveFloat | None = None
    memory_mb: PositiveFloat | None = None
    batch_size: PositiveInt | None = Field(default=None, le=65_536)


class Resources(Strict):
    cores: PositiveInt | None = None
    gpus: NonNegativeInt | None = None
    gpu_memory_mb: PositiveFloat | None = None


class Llm(Strict):
    model: str = Field(pattern=r"^[\w/-]+:\S+$")
    url: str | None = Field(default=None, pattern=r"^https?://[^\s@?]+$")  # it is logged
    max_calls: PositiveInt = 10
    max_tokens: PositiveInt = 100_000  # of all calls, both ways


class Config(Strict):
    model: str
    data: str
    name: str = Field(pattern=r"^\w[\w.-]*$", max_length=200)
    unlabelled: str | None = None
    holdout: str | None = None
    label: str | list[str] | None = None  # None: the column `label` if there is one
    inputs: list[str] | None = None
    group: str | None = None
    preprocess: str | None = Field(default=None, pattern=r"\.py:\w+$")
    postprocess: str | None = Field(default=None, pattern=r"\.py:\w+$")
    metric: str = "auto"
    direction: Literal["higher", "lower"] = "higher"  # in which the user's own metric is better
    threshold: float | None = Field(None, gt=0, lt=1)
    objective: Objective = "latency"
    accuracy_floor: float = Field(0.99, gt=0.5, le=1)
    limits: Limits = Limits()
    space: str = "default"
    target: Literal["auto", "cpu", "cuda"] = "auto"
    resources: Resources = Resources()
    promote: Literal["champion", "candidate"] = "champion"
    agent: Llm | None = None

    @field_validator("inputs", mode="before")
    @classmethod
    def _accept_one_name(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value


def load_config(path: Path | None, overrides: dict[str, Any]) -> Config:
    """The file's settings under the command line's. With a model and data, no file is needed."""
    overrides = {key: value for key, value in overrides.items() if value is not None}
    if path is None and not {"model", "data"} <= overrides.keys():
        if not DEFAULT_FILE.exists():
            raise InputError(
                f"There is no {DEFAULT_FILE} here. Write one, or pass --model and --data."
            )
        path = DEFAULT_FILE
    values = _anchor(read_yaml(path), path.parent) if path else {}
    values |= _anchor(overrides, Path.cwd())
    values.setdefault("name", _default_name(str(values.get("model", ""))))
    return validate(Config, values, str(path or "command line"))


def read_yaml(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise InputError(f"{path} does not exist.")
    if path.stat().st_size > MAX_YAML_BYTES:
        raise InputError(f"{path} is over {MAX_YAML_BYTES // 1000} kB, too large for settings.")
    with as_input_error(f"{path} is not valid YAML"):
        values = yaml.safe_load(path.read_bytes())
    if not isinstance(values, dict):
        raise InputError(f"{path} must hold `key: value` lines.")
    return {key: value for key, value in values.items() if value is not None}


def validate(section: type[Section], values: dict[str, Any], origin: str) -> Section:
    try:
        return section.model_validate(values)
    except ValidationError as error:
        problems = [_explain(section, problem) for problem in error.errors()[:5]]
        raise InputError(f"{origin}: {'; '.join(problems)}") from error


def _explain(section: type[Strict], problem: Any) -> str:
    key = ".".join(map(str, problem["loc"]))
    if problem["type"] == "missing":
        return f"`{key}` is required"
    if problem["type"] == "string_pattern_mismatch" and key in _FORMS:
        return f"`{key}` must be {_FORMS[key]}"
    if problem["type"] != "extra_forbidden":
        return f"`{key}`: {problem['msg']}"
    known = [
        *section.model_fields,
        *(
            f"{name}.{inner}"
            for name, field in section.model_fields.items()
            for kind in (field.annotation, *get_args(field.annotation))
            for inner in getattr(kind, "model_fields", ())
        ),
    ]
    close = difflib.get_close_matches(key.lower(), known, n=1)
    return f"unknown key `{key}`" + (f" (did you mean `{close[0]}`?)" if close else "")


def _anchor(values: dict[str, Any], base: Path) -> dict[str, Any]:
    """Make every path absolute, so that workers need no working folder."""

    def absolute(reference: str) -> str:
        return str(base.absolute() / Path(reference).expanduser())

    anchored = dict(values)
    for key, value in values.items():
        if not isinstance(value, str):
            continue
        if key == "model" and value.startswith("hf:"):
            if value[3:] and Path(absolute(value[3:])).is_dir():
                anchored[key] = f"hf:{absolute(value[3:])}"
        elif (
            key in ("data", "unlabelled", "holdout")
            or (key in ("model", "metric", "preprocess", "postprocess") and ".py:" in value)
            or (key == "model" and is_model_file(value))
            or (key == "space" and value.endswith((".yaml", ".yml")))
        ):
            anchored[key] = absolute(value)
    return anchored


def is_model_file(reference: str) -> bool:
    return reference.lower().endswith((".pt2", ".onnx")) and not reference.startswith(
        ("hf:", "timm:", *MLFLOW_SCHEMES)
    )


def _default_name(model: str) -> str:
    source = Path(model.partition(".py:")[0].removeprefix("hf:").removeprefix("timm:")).name
    if model.startswith("models:/"):
        source = re.split("[/@]", model.removeprefix("models:/"))[0]
    elif is_model_file(model):
        source = Path(model).stem
    return (re.sub(r"[^\w.-]+", "-", source).strip(".-") or "model") + "-optimized"
