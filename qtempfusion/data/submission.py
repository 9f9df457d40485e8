"""Detections in the nuScenes submission format."""

import gzip
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, repeat
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import DecodeError, Raw, Struct
from msgspec.json import decode, encode

from qtempfusion.data import poses
from qtempfusion.data.tables import outline
from qtempfusion.data.taxonomy import ATTRIBUTES, CLASS_NAMES
from qtempfusion.errors import QtfError, unknown
from qtf_engines.arrays import Array
from qtf_engines.boxes import Boxes
from qtf_engines.files import staged
from qtf_engines.spec import Spec

MAX_BOXES = 500
_MAX_BYTES = 4 * 2**30
"""Four times the full validation split with every box that is allowed."""
_META = {"use_radar": False, "use_map": False, "use_external": False}


class _Submission(Struct):
    results: dict[str, Raw]


class _Box(Struct, gc=False):
    translation: tuple[float, float, float]
    size: tuple[float, float, float]
    rotation: tuple[float, float, float, float]
    velocity: tuple[float | None, float | None]
    detection_name: str
    detection_score: float
    attribute_name: str


@contextmanager
def submission_writer(path: Path, spec: Spec | None = None) -> Iterator[Callable[[str, Boxes], None]]:
    """Takes one sample at a time, so that memory does not grow. `spec` says which sensors were used."""
    meta = {"use_camera": not spec or bool(spec.cameras), "use_lidar": not spec or bool(spec.lidar.cloud), **_META}
    commas = chain([b""], repeat(b","))

    def write(sample: str, boxes: Boxes) -> None:
        file.write(b"%b%b:%b" % (next(commas), encode(sample), encode(_rows(sample, boxes))))

    with staged(path) as draft, _open(draft, "wb") as file:
        file.write(b'{"meta":%b,"results":{' % encode(meta))
        yield write
        file.write(b"}}\n")


def write_submission(path: Path, predictions: Iterable[tuple[str, Boxes]]) -> None:
    with submission_writer(path) as write:
        for sample, boxes in predictions:
            write(sample, boxes)


def _open(path: Path, mode: str) -> Any:
    return gzip.open(path, mode) if path.suffix.lower() == ".gz" else path.open(mode)


def read_submission(path: Path) -> dict[str, Boxes]:
    """Global boxes by sample token, in file order, from `.json` or `.json.gz`."""
    try:
        with _open(path, "rb") as file:
            file.seek(_MAX_BYTES)
            if file.read(1):
                raise QtfError(f"{path} holds more than the {_MAX_BYTES >> 30} GB that a submission may. Split it.")
            file.seek(0)
            content = file.read()
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise QtfError(f"{path} is cut short or is not gzip: {error}.") from error
    expected, predictions = "a nuScenes submission: it needs 'results', with boxes by sample token", {}
    for sample, rows in outline(content, path, _Submission, expected).results.items():
        try:
            predictions[sample] = parse_boxes(decode(rows, type=list[_Box], strict=False))
        except (ValueError, DecodeError) as error:
            raise QtfError(f"{path}, sample {sample}: {error}") from error
    return predictions


def _rows(sample: str, boxes: Boxes) -> list[dict[str, Any]]:
    columns = {
        "translation": boxes.centre,
        "size": boxes.size[:, [1, 0, 2]],
        "rotation": poses.quaternions(boxes.heading, boxes.up),
        "velocity": boxes.velocity,
        "detection_name": boxes.name,
        "detection_score": boxes.score,
        "attribute_name": boxes.attribute,
    }
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    return [{"sample_token": sample, **dict(zip(columns, row, strict=True))} for row in rows]


def parse_boxes(rows: list[_Box]) -> Boxes:
    if len(rows) > MAX_BOXES:
        raise ValueError(f"it has {len(rows)} boxes, and the benchmark allows {MAX_BOXES}.")
    size = _numbers(rows, "size", 3)[:, [1, 0, 2]]
    if not (size > 0).all():
        raise ValueError("every size must be positive.")
    return Boxes(
        centre=_numbers(rows, "translation", 3),
        size=size,
        yaw=poses.yaws(poses.rotations(_numbers(rows, "rotation", 4))),
        velocity=_numbers(rows, "velocity", 2, finite=False),
        name=_names(rows, "detection_name", CLASS_NAMES),
        attribute=_names(rows, "attribute_name", (*ATTRIBUTES, "")),
        score=_numbers(rows, "detection_score", 1)[:, 0],
    )


def _numbers(rows: list[_Box], key: str, width: int, *, finite: bool = True) -> Array:
    fields = map(attrgetter(key), rows)
    values = np.fromiter(chain.from_iterable(fields) if width > 1 else fields, np.float64).reshape(-1, width)
    if finite and not np.isfinite(values).all():
        raise ValueError(f"a {key} is NaN or infinite.")
    return values


def _names(rows: list[_Box], key: str, known: tuple[str, ...]) -> Array:
    names = list(map(attrgetter(key), rows))
    for name in set(names).difference(known):
        raise unknown(key, name, filter(None, known))
    return np.array(names, str)
