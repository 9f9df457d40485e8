"""Reading image and point-cloud files."""

from pathlib import Path

import numpy as np
from PIL import Image

from qtempfusion.errors import QtfError
from qtf_engines.arrays import Array
from qtf_engines.files import refuse_lfs_pointer

POINT_BYTES = 20
_VALUE_BYTES = 4
_DISK_BLOCK_BYTES = 512
_MAX_POINTS, _MAX_PIXELS = 10_000_000, 64_000_000
_MAX_COORDINATE, _MAX_INTENSITY, _MAX_STRANGE_SHARE = 1e4, 1e6, 0.1
_FORMAT = "rows of five float32 values: x, y, z, intensity and ring"


def read_points(path: Path) -> Array:
    """(n, 5) float32: x, y, z, intensity, ring.

    An incomplete last point is dropped: one cloud of the Lyft dataset lacks its last two values. A file that ends
    inside a value, or inside a point at a disk block's boundary as an interrupted copy does, is an error.
    """
    if path.stat().st_size > _MAX_POINTS * POINT_BYTES:
        raise QtfError(f"{path} has more than the {_MAX_POINTS:,} points that one sweep may have. Thin it out.")
    content = np.fromfile(path, np.uint8)
    refuse_lfs_pointer(content[:64].tobytes(), path)
    point_count, extra_bytes = divmod(len(content), POINT_BYTES)
    if not point_count or extra_bytes % _VALUE_BYTES or (extra_bytes and not len(content) % _DISK_BLOCK_BYTES):
        raise QtfError(f"{path} has {len(content)} bytes, so it is cut short or is not {_FORMAT}. Copy or convert it.")
    points = content[: point_count * POINT_BYTES].view("<f4").reshape(-1, 5)
    # Another width or type puts coordinates, or halves of numbers, where the intensity should be. -1 is "unknown".
    some = points[:: len(points) // 512 | 1]
    some = some[np.isfinite(some).all(axis=1)]
    strange = ((some[:, 3] < 0) & (some[:, 3] != -1)) | (some[:, 3] > _MAX_INTENSITY)
    if (strange | (np.abs(some[:, :3]) > _MAX_COORDINATE).any(axis=1)).sum() > _MAX_STRANGE_SHARE * len(some):
        raise QtfError(f"{path} has another column count or float type. Convert it to {_FORMAT}.")
    return points


def read_image(path: Path) -> Array:
    """(height, width, 3) uint8 RGB."""
    try:
        with Image.open(path) as image:
            if image.width * image.height > _MAX_PIXELS:
                raise Image.DecompressionBombError
            if image.mode.startswith("I"):  # 16-bit grey, which Pillow would clip and not scale
                return np.repeat((np.asarray(image) >> 8).astype(np.uint8)[..., None], 3, axis=2)
            return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
    except Image.DecompressionBombError as error:
        raise QtfError(f"{path} has more than the {_MAX_PIXELS:,} pixels that an image may have. Shrink it.") from error
    except (OSError, SyntaxError) as error:
        with path.open("rb") as file:
            refuse_lfs_pointer(file.read(64), path)
        raise QtfError(f"Cannot read the image {path}: it is cut short or damaged. Copy it again.") from error
