"""From an image file and its calibration to the pinhole camera that the models assume."""

from pathlib import Path

import numpy as np
from PIL import Image
from scipy.spatial.transform import Rotation

from qtempfusion.errors import QtfError
from qtf_engines.arrays import Array

DISTORTION_LENGTHS = (4, 5, 8, 12, 14)
"""Of OpenCV's coefficients: k1, k2, p1, p2, k3, k4, k5, k6, s1, s2, s3, s4, tau_x, tau_y."""
_MAX_CENTER_OFFSET = 0.1
"""Of the principal point from the image center, as a fraction of the image size."""
_MESH_CELLS = 64
"""Along each image axis. The distortion is interpolated bilinearly within a cell."""


def fit_intrinsics(intrinsics: Array, table_size: Array, image_size: Array, path: Path) -> Array:
    """Return the 3 x 3 intrinsics for the image at `path`. Both sizes are (width, height); 0 means not recorded.

    Where the sizes differ, the principal point shows which of them `intrinsics` was calibrated for.
    """
    if (table_size <= 0).any() or np.array_equal(table_size, image_size):
        return intrinsics
    offsets = np.abs(intrinsics[:2, 2] / np.stack([table_size, image_size]) - 0.5)
    fits_table, fits_image = (offsets < _MAX_CENTER_OFFSET).all(axis=1)
    if fits_image and not fits_table:
        return intrinsics
    scale = image_size / table_size
    keeps_aspect_ratio = abs(table_size[1] * scale[0] - image_size[1]) <= 1
    if fits_table and not fits_image and keeps_aspect_ratio:
        image_from_table = np.diag([*scale, 1.0])
        image_from_table[:2, 2] = (scale - 1) / 2  # pixel centers are at integer coordinates
        return np.asarray(image_from_table @ intrinsics)
    raise QtfError(
        f"{path} has {image_size[0]} x {image_size[1]} pixels, but sample_data.json records {table_size[0]} x "
        f"{table_size[1]}, so its intrinsics are unknown. Use the original images, or write this image's width and "
        "height to sample_data.json and its camera_intrinsic to calibrated_sensor.json."
    )


def undistort_image(image: Array, intrinsics: Array, coefficients: Array) -> Array:
    """Resample a (height, width, 3) uint8 image for the same `intrinsics` without OpenCV's 14 `coefficients`."""
    if not coefficients.any():
        return image
    height, width = image.shape[:2]
    columns, rows = (np.unique(np.linspace(0, length, _MESH_CELLS + 1, dtype=int)) for length in (width, height))
    # Pillow's pixel centers are at half-integer coordinates.
    target = np.stack(np.meshgrid(columns, rows), axis=-1)
    source = _distort_pixels(target - 0.5, intrinsics, coefficients) + 0.5
    boxes = np.concatenate([target[:-1, :-1], target[1:, 1:]], axis=-1).reshape(-1, 4)
    quads = np.concatenate([source[:-1, :-1], source[1:, :-1], source[1:, 1:], source[:-1, 1:]], axis=-1).reshape(-1, 8)
    mesh = list(zip(boxes.tolist(), quads.tolist(), strict=True))
    result = Image.fromarray(image).transform((width, height), Image.Transform.MESH, mesh, Image.Resampling.BILINEAR)
    return np.asarray(result)


def _distort_pixels(pixels: Array, intrinsics: Array, coefficients: Array) -> Array:
    """Map (..., 2) pinhole pixel coordinates to those of the distorted image."""
    k1, k2, p1, p2, k3, k4, k5, k6, s1, s2, s3, s4, tau_x, tau_y = coefficients
    x, y = np.moveaxis((pixels - intrinsics[:2, 2]) @ np.linalg.inv(intrinsics[:2, :2]).T, -1, 0)
    r2 = x**2 + y**2
    radial = np.polyval([k3, k2, k1, 1], r2) / np.polyval([k6, k5, k4, 1], r2)
    distorted_x = x * radial + 2 * p1 * x * y + p2 * (r2 + 2 * x**2) + s1 * r2 + s2 * r2**2
    distorted_y = y * radial + 2 * p2 * x * y + p1 * (r2 + 2 * y**2) + s3 * r2 + s4 * r2**2
    tilt = Rotation.from_euler("xy", [-tau_x, -tau_y]).as_matrix()
    sensor_from_tilted = np.array([[tilt[2, 2], 0, -tilt[0, 2]], [0, tilt[2, 2], -tilt[1, 2]], [0, 0, 1]])
    points = np.stack([distorted_x, distorted_y, np.ones_like(x)], axis=-1) @ (intrinsics @ sensor_from_tilted @ tilt).T
    return np.asarray(points[..., :2] / points[..., 2:])
