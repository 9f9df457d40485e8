"""A model's configuration from what users give: a preset's name, or a file of changes to one."""

import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from qtempfusion.errors import QtfError, unknown, validating
from qtempfusion.models.config import Config
from qtempfusion.models.presets import preset
from qtf_engines.files import read_json, read_text

GivenConfig = str | Path | Config
_OPEN_TABLES = "overrides", "capacities"
"""Their keys are the user's to choose."""


def configure(given: GivenConfig, cameras: Sequence[str] | str | None = None) -> Config:
    """`cameras` replaces the cameras' names."""
    if not isinstance(given, str | Path):
        config = given
    elif Path(given).suffix:
        changes = _read(Path(given))
        config = _changed(preset(str(changes.pop("preset", "tiny"))), changes, given)
    else:
        config = preset(str(given))
    if cameras is None:
        return config
    if not config.spec.cameras:
        raise QtfError("--cameras was given for a model that has none.")
    names = [name.strip() for name in (cameras.split(",") if isinstance(cameras, str) else cameras) if name.strip()]
    return _changed(config, {"spec": {"cameras": {"names": names}}}, "--cameras")


def _read(path: Path) -> dict[str, Any]:
    if path.suffix.lower() not in (".json", ".toml"):
        raise QtfError(f"{path} is neither a preset, nor a .toml or .json file of changes to one.")
    try:
        changes = read_json(path) if path.suffix.lower() == ".json" else tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise QtfError(f"{path} is not valid TOML: {error}.") from error
    if not isinstance(changes, dict):
        raise QtfError(f'{path} must hold keys and their values, as in {{"preset": "tiny"}}.')
    return changes


def _changed(config: Config, changes: dict[str, Any], source: object) -> Config:
    with validating(source):
        merged = _merged(config.model_dump(mode="json"), changes, "", source)
        return TypeAdapter[Config](Config).validate_python(merged)


def _merged(fields: Any, changes: Any, path: str, source: object) -> Any:
    if not (isinstance(fields, dict) and isinstance(changes, dict)):
        return changes
    if changes.get("kind", fields.get("kind")) != fields.get("kind"):
        return changes
    for key in changes.keys() - fields.keys():
        if not path.rstrip(".").endswith(_OPEN_TABLES):
            known = [path + name for name in fields] + ["preset"] * (not path)
            raise QtfError(f"{source}: {unknown('key', path + key, known)}")
    return fields | {key: _merged(fields.get(key), value, f"{path}{key}.", source) for key, value in changes.items()}
