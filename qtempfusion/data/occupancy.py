"""SurroundOcc's label files: one for each keyframe's cloud, with a row of x, y, z and class per occupied voxel."""

from pathlib import Path

import numpy as np

from qtempfusion.errors import QtfError
from qtf_engines.arrays import Array
from qtf_engines.files import staged
from qtf_engines.spec import OccupancyHead

FOLDERS = "nuscenes_occ", "surroundocc"
"""As SurroundOcc and GaussianFormer name it."""


def find_labels(dataroot: Path) -> Path | None:
    """The folder is in the dataroot or beside it."""
    folders = (parent / name for parent in (dataroot, dataroot.parent) for name in FOLDERS)
    return next((folder for folder in folders if (folder / "samples").is_dir()), None)


def label_file(folder: Path, cloud: Path) -> Path:
    return folder / "samples" / f"{cloud.name}.npy"


def write_occupancy(path: Path, labels: Array, head: OccupancyHead) -> None:
    found = np.nonzero(labels != head.empty)
    with staged(path, durable=False) as draft:
        np.save(draft, np.column_stack([*found, labels[found]]).astype(np.min_scalar_type(max(head.shape))))


def read_occupancy(path: Path, head: OccupancyHead) -> Array:
    """uint8 in the head's shape."""
    try:
        rows = np.load(path)
    except (ValueError, EOFError) as error:
        raise QtfError(f"{path} is cut short, or is not an .npy file. Unpack the occupancy labels again.") from error
    if rows.shape[1:] != (4,) or not ((rows >= 0) & (rows < [*head.shape, head.empty + 1])).all():
        raise QtfError(f"{path} must hold rows of x, y, z and class, within {head.shape} and up to {head.empty}.")
    labels = np.full(head.shape, head.empty, np.uint8)
    labels[*rows[:, :3].astype(int).T] = rows[:, 3]
    return labels
