"""Source images to network images."""

from functools import lru_cache

import numpy as np

from qtf_engines.arrays import Array, kernel
from qtf_engines.frame import Camera
from qtf_engines.spec import CameraSpec

_FRACTION_BITS = 22
_HALF = 1 << (_FRACTION_BITS - 1)


def crop_window(source_height: int, source_width: int, spec: CameraSpec) -> tuple[float, float, float]:
    """The scale, then the crop's top and left edges in scaled pixels."""
    scale = max(spec.scaled_width / source_width, spec.height / source_height)
    spare_rows = source_height * scale - spec.height
    top = min(max(source_height * scale * spec.crop_centre - spec.height / 2, 0.0), spare_rows)
    return scale, top, (source_width * scale - spec.width) / 2


def projection(camera: Camera, spec: CameraSpec, global_from_grid: Array, pixel_centre: float) -> Array:
    """3 x 4, from the grid's frame to the network image, in which pixel (0, 0) covers [0, 1) x [0, 1).

    `pixel_centre` is added to the source coordinates that the intrinsics give.
    """
    scale, top, left = crop_window(camera.image.shape[0], camera.image.shape[1], spec)
    shift = scale * pixel_centre
    network_from_source = np.array([[scale, 0, shift - left], [0, scale, shift - top], [0, 0, 1]])
    camera_from_grid = np.linalg.inv(camera.global_from_camera) @ global_from_grid
    return np.asarray(network_from_source @ camera.intrinsics @ camera_from_grid[:3])


def edge_projection(camera: Camera, spec: CameraSpec, global_from_grid: Array) -> Array:
    """Like `projection`, but into an image whose edges are -1 and 1."""
    to_edges = np.array([[2 / spec.width, 0, -1], [0, 2 / spec.height, -1], [0, 0, 1]])
    return np.asarray(to_edges @ projection(camera, spec, global_from_grid, 0.5))


def write_image(image: Array, spec: CameraSpec, out: Array) -> None:
    """(3, height, width) float32: resized with an antialiasing filter, cropped and normalised."""
    scale, top, left = crop_window(image.shape[0], image.shape[1], spec)
    bicubic = spec.resampling == "bicubic"
    rows = _filter(image.shape[0], spec.height, scale, top, bicubic)
    columns = _filter(image.shape[1], spec.width, scale, left, bicubic)
    mean, std = np.array([spec.mean, spec.std], np.float32)
    lines = np.ascontiguousarray(image).reshape(len(image), -1)
    (_resample_bytes if bicubic else _resample)(lines, *rows, *columns, mean, 1 / std, out)


@lru_cache(maxsize=64)
def _filter(source: int, target: int, scale: float, offset: float, bicubic: bool) -> tuple[Array, Array]:
    """For each target pixel, the source pixels that it reads and their weights: fixed-point ones if `bicubic`."""
    stretch = max(1 / scale, 1.0)
    radius = stretch * (2 if bicubic else 1)
    centre = (np.arange(target)[:, None] + 0.5 + offset) / scale - 0.5
    taps = np.ceil(centre - radius).astype(np.int64) + np.arange(int(2 * radius) + 1)
    x = np.abs(taps - centre) / stretch
    cubic = np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, (((x - 5) * x + 8) * x - 4) * -0.5 * (x < 2))
    weights = (cubic if bicubic else np.maximum(1 - x, 0)) * ((taps >= 0) & (taps < source))
    weights /= weights.sum(axis=1, keepdims=True)
    stored = np.rint(weights * 2**_FRACTION_BITS).astype(np.int32) if bicubic else weights.astype(np.float32)
    return taps.clip(0, source - 1).astype(np.uint32), stored


@kernel
def _resample(
    image: Array,
    rows: Array,
    row_weights: Array,
    columns: Array,
    column_weights: Array,
    mean: Array,
    gain: Array,
    out: Array,
) -> None:
    line = np.empty(image.shape[1], np.float32)
    pixels = line.reshape(-1, 3)
    for y in range(len(rows)):
        line[:] = 0
        for tap in range(rows.shape[1]):
            source, weight = image[rows[y, tap]], row_weights[y, tap]
            for i in range(len(line)):
                line[i] += weight * np.float32(source[i])
        for x in range(len(columns)):
            red = green = blue = np.float32(0)
            for tap in range(columns.shape[1]):
                column, weight = columns[x, tap], column_weights[x, tap]
                red += weight * pixels[column, 0]
                green += weight * pixels[column, 1]
                blue += weight * pixels[column, 2]
            out[0, y, x] = (red - mean[0]) * gain[0]
            out[1, y, x] = (green - mean[1]) * gain[1]
            out[2, y, x] = (blue - mean[2]) * gain[2]


@kernel
def _to_byte(total: int) -> int:
    return min(max(total >> _FRACTION_BITS, 0), 255)


@kernel
def _resample_bytes(
    image: Array,
    rows: Array,
    row_weights: Array,
    columns: Array,
    column_weights: Array,
    mean: Array,
    gain: Array,
    out: Array,
) -> None:
    """Bit for bit what Pillow gives, on which published models were trained: across first, in 8 bits, then down."""
    top, width = rows.min(), len(columns)
    across = np.empty((rows.max() + 1 - top, 3 * width), np.uint8)
    for y in range(len(across)):
        pixels, line = image[top + y].reshape(-1, 3), across[y].reshape(3, -1)
        for x in range(width):
            red = green = blue = _HALF
            for tap in range(columns.shape[1]):
                column, weight = columns[x, tap], column_weights[x, tap]
                red += weight * pixels[column, 0]
                green += weight * pixels[column, 1]
                blue += weight * pixels[column, 2]
            line[0, x], line[1, x], line[2, x] = _to_byte(red), _to_byte(green), _to_byte(blue)
    totals = np.empty(3 * width, np.int32)
    for y in range(len(rows)):
        totals[:] = _HALF
        for tap in range(rows.shape[1]):
            source, weight = across[rows[y, tap] - top], row_weights[y, tap]
            for i in range(len(totals)):
                totals[i] += weight * source[i]
        for channel in range(3):
            plane = totals[channel * width :]
            for x in range(width):
                out[channel, y, x] = (np.float32(_to_byte(plane[x])) - mean[channel]) * gain[channel]
