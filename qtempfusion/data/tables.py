"""The JSON tables of a dataroot: where they are, and the fields of their rows that qtf reads."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from qtempfusion.errors import QtfError
from qtf_engines.files import parse_json

log = logging.getLogger(__name__)

Row = dict[str, Any]
_MAX_BYTES = 16 * 2**30
"""Of one table. nuScenes' largest has 1.3 GB."""
_OFFICIAL = {"v1.0-mini", "v1.0-trainval", "v1.0-test"}


class Token(msgspec.Struct, gc=False):
    token: str


class Named(Token):
    name: str


class Log(Token):
    vehicle: str | None = None


class Sensor(Token):
    channel: str
    modality: str = ""


class Placed(Token):
    translation: tuple[float, float, float]
    rotation: tuple[float, float, float, float]


class Calibration(Placed):
    sensor_token: str
    camera_intrinsic: list[list[float | None]] | None = None
    camera_distortion: list[float | None] | None = None


class Sample(Token):
    timestamp: float
    scene_token: str


class Record(Token):
    """A row of `sample_data`."""

    sample_token: str | None
    ego_pose_token: str
    calibrated_sensor_token: str
    timestamp: float
    is_key_frame: bool
    filename: str
    prev: str | None
    width: int | None = None
    height: int | None = None
    is_valid: bool = True
    """False in T4 for a dropped frame, whose file is absent or blank."""


class Instance(Token):
    category_token: str


class Label(Placed):
    """A row of `sample_annotation`."""

    sample_token: str
    instance_token: str
    size: tuple[float, float, float]
    attribute_tokens: tuple[str, ...]
    prev: str | None
    next: str | None
    num_lidar_pts: int
    num_radar_pts: int


def outline[Outline](content: bytes, path: Path, kind: type[Outline], expected: str) -> Outline:
    """The top of a large JSON file, with `msgspec.Raw` for the parts that are read one at a time. NaN becomes null."""
    try:
        with suppress(msgspec.DecodeError):
            return msgspec.json.decode(content, type=kind)
        # msgspec is strict, but Python writes NaN and Windows a byte order mark.
        return msgspec.json.decode(msgspec.json.encode(parse_json(content, path)), type=kind)
    except (msgspec.ValidationError, RecursionError, UnicodeError) as error:
        raise QtfError(f"{path} is not {expected}.") from error


def read_rows[Row: Token](path: Path, kind: type[Row]) -> Iterator[Row]:
    """One at a time, so that a caller holds only those that it keeps."""
    if not path.is_file():
        raise QtfError(f"The table {path} is missing. Unpack the dataset's metadata archive again.")
    if path.stat().st_size > _MAX_BYTES:
        raise QtfError(f"{path} is larger than the {_MAX_BYTES >> 30} GB that a table may have. Split the dataset.")
    rows = outline(path.read_bytes(), path, list[msgspec.Raw], "a nuScenes table: a list of rows with a token each")
    decode = msgspec.json.Decoder(kind, strict=False).decode
    for number, row in enumerate(rows, 1):
        try:
            yield decode(row)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise QtfError(f"{path}, row {number}: {error}. Mend that row, or unpack the tables again.") from error


def find_tables(path: Path, split: object = None) -> Path:
    """The folder of tables, such as `v1.0-mini`. `path` is that folder, or one or two above it."""
    if (path / "scene.json").is_file():
        return path.absolute()
    if not path.is_dir():
        raise QtfError(f"{path} is not a folder. Give a nuScenes dataroot, or make one with `qtf simulate`.")
    tables = sorted(path.glob("*/scene.json")) or sorted(path.glob("*/*/scene.json"))
    found = {str(table.parent.relative_to(path)): table.parent.absolute() for table in tables}
    if not found:
        raise QtfError(f"{path} is not a nuScenes dataroot: it has no tables, such as v1.0-mini/scene.json.")
    if len(found) == 1:
        return found.popitem()[1]
    wanted = {"mini_train": "v1.0-mini", "mini_val": "v1.0-mini", "test": "v1.0-test"}.get(str(split))
    for name in (wanted, "v1.0-trainval") if found.keys() <= _OFFICIAL else ():
        if name in found:
            log.info("Of the versions in %s, using %s.", path, name)
            return found[name]
    raise QtfError(f"{path} holds several versions ({', '.join(found)}). Name one, as in {tables[-1].parent}.")
