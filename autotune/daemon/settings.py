"""daemon.yaml."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveInt

from autotune.config import Config, Strict, load_config, read_yaml, validate
from autotune.errors import InputError
from autotune.tuning.budget import parse_duration

DEFAULT_FILE = Path("daemon.yaml")


def _seconds(value: object) -> float:
    try:
        return parse_duration(str(value))
    except InputError:
        raise ValueError("it must be like 90s, 10m, 4h or 1d, up to 30d") from None


Seconds = Annotated[float, BeforeValidator(_seconds)]


class Settings(Strict):
    watch: list[Path] = Field(default_factory=list)  # search configs whose model is registered
    budget: Seconds = 3600
    poll: Seconds = 30
    check_every: Seconds = 86_400
    retry_after: Seconds = 60  # doubled after each failure
    attempts: PositiveInt = 5
    cache_gb: NonNegativeFloat = 20
    keep_cache: Seconds = 7 * 86_400
    host: str = "127.0.0.1"
    port: int = Field(default=9464, ge=1, le=65_535)


def load_settings(path: Path | None, overrides: dict[str, Any]) -> Settings:
    """With no file it only works on the queue. A search's own config is watched."""
    path = path or (DEFAULT_FILE if DEFAULT_FILE.exists() else None)
    values = read_yaml(path) if path else {}
    if path and "model" in values:
        values = {"watch": path.name}
    if isinstance(values.get("watch"), str):
        values["watch"] = [values["watch"]]
    values |= {key: value for key, value in overrides.items() if value is not None}
    settings = validate(Settings, values, str(path or "command line"))
    base = path.absolute().parent if path else Path.cwd()
    watch = [base / each.expanduser() for each in settings.watch]
    if len({watched(each).name for each in watch}) < len(watch):
        raise InputError(f"{path}: two of the watched configs have the same `name`.")
    return settings.model_copy(update={"watch": watch})


def watched(path: Path) -> Config:
    config = load_config(path, {})
    source, slash, version = config.model.removeprefix("models:/").partition("/")
    if not config.model.startswith("models:/") or not ("@" in source or (slash and version)):
        raise InputError(
            f"{path}: the daemon watches `model: models:/NAME@ALIAS`, or `models:/NAME/latest` for "
            f"every new version, not {config.model}. For other models, use `autotune submit`."
        )
    return config
