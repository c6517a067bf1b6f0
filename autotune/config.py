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
MAX_YAML_BYTES, MAX_YAML_DEPTH, MAX_YAML_ALIASES = 100_000, 20, 20
GIVEN_SUFFIX = ".given"  # of a model or rows that the Python API has pickled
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


def _key(description: str, default: Any = None, **rules: Any) -> Any:
    """Editors show the description."""
    return Field(default, description=description, **rules)


class Config(Strict):
    model: str = _key("hf:ID, timm:NAME, file.py:function, an MLflow URI, .pt2 or .onnx", ...)
    data: str = _key("A table, an image folder, .txt, .npz, COCO .json or file.py:function", ...)
    name: str = _key(
        "Of the experiment and the registered model", ..., pattern=r"^\w[\w.-]*$", max_length=200
    )
    unlabelled: str | None = _key("More inputs, for calibration, recovery and ranking")
    holdout: str | None = _key("A file for the gate alone, in place of a split of data")
    label: str | list[str] | None = _key("The column or array of labels; by default `label`")
    inputs: list[str] | None = _key("The input column or columns")
    group: str | None = _key("A column whose equal values stay on one side of the split")
    preprocess: str | None = _key("file.py:function, served before the model", pattern=r"\.py:\w+$")
    postprocess: str | None = _key("file.py:function, served after the model", pattern=r"\.py:\w+$")
    metric: str = _key("auto, a name, or file.py:function", "auto")
    direction: Literal["higher", "lower"] = _key("In which your own metric is better", "higher")
    threshold: float | None = _key("The probability at which you decide", gt=0, lt=1)
    objective: Objective = _key("latency, throughput or memory", "latency")
    accuracy_floor: float = _key("The share of the original's score to keep", 0.99, gt=0.5, le=1)
    limits: Limits = _key("That a variant must meet; batch_size is the rows of a request", Limits())
    space: str = _key("default, quick, lossless, everything or a .yaml file", "default")
    target: Literal["auto", "cpu", "cuda"] = _key(
        "What will serve: cpu or cuda; auto takes a GPU", "auto"
    )
    resources: Resources = _key("The most that a search may use of a machine", Resources())
    promote: Literal["champion", "candidate"] = _key(
        "candidate leaves the last step to you", "champion"
    )
    agent: Llm | None = _key("An LLM that suggests recipes")

    def as_written(self) -> dict[str, Any]:
        """Without the defaults, which a later release may change."""
        return self.model_dump(mode="json", exclude_unset=True)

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


def json_schema() -> dict[str, Any]:
    """Of the file, where `name` has a default and one input needs no list."""
    schema: dict[str, Any] = Config.model_json_schema() | {"title": str(DEFAULT_FILE)}
    schema["required"].remove("name")
    schema["properties"]["inputs"]["anyOf"].append({"type": "string"})
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}


def read_yaml(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise InputError(f"{path} does not exist.")
    if path.stat().st_size > MAX_YAML_BYTES:
        raise InputError(f"{path} is over {MAX_YAML_BYTES // 1000} kB, too large for settings.")
    with as_input_error(f"{path} is not valid YAML"):
        _refuse_tangled(path)
        values = yaml.safe_load(path.read_bytes())
    if not isinstance(values, dict):
        raise InputError(f"{path} must hold `key: value` lines.")
    return {key: value for key, value in values.items() if value is not None}


def _refuse_tangled(path: Path) -> None:
    depth = aliases = 0
    for event in yaml.parse(path.read_bytes()):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(
            event, yaml.CollectionEndEvent
        )
        aliases += isinstance(event, yaml.AliasEvent)
        if depth > MAX_YAML_DEPTH or aliases > MAX_YAML_ALIASES:
            raise InputError(
                f"{path} is over the limit of {MAX_YAML_DEPTH} levels or {MAX_YAML_ALIASES} aliases."
            )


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
