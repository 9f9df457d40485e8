"""Table timestamps in the schema's microseconds, whichever unit an exporter wrote."""

from pathlib import Path

import numpy as np

from qtempfusion.errors import QtfError
from qtf_engines.arrays import Array

_MICROSECONDS_PER_UNIT = (1e6, 1e3, 1.0, 1e-3)
_MIN_UNIX_TIME = 3e14
_MAX_UNIX_TIME = 5e15
"""In microseconds: the years 1979 to 2128."""
_MIN_INTERVAL = 5e3
_MAX_INTERVAL = 15e6
"""Between consecutive samples, in microseconds."""
_MAX_DUPLICATE_FRACTION = 0.25


def convert_to_microseconds(timestamps: Array, consecutive: Array, table: Path) -> Array:
    """Unix times may be in seconds, milliseconds, microseconds or nanoseconds, since their magnitude gives the unit.

    Times from another origin must be in microseconds.

    Args:
        timestamps: (n,) float64, as written in `table`.
        consecutive: (2, m) indices into `timestamps`, of each sample and the next one of its scene.
        table: The file to name in errors.
    """
    if not np.isfinite(timestamps).all():
        raise QtfError(f"{table} has a timestamp that is not finite. Write every timestamp in microseconds.")
    factors = np.zeros_like(timestamps)
    for factor in _MICROSECONDS_PER_UNIT:
        factors[(timestamps >= _MIN_UNIX_TIME / factor) & (timestamps < _MAX_UNIX_TIME / factor)] = factor
    converted = np.where(factors == 1, timestamps, np.rint(timestamps * factors))
    if not consecutive.size:
        return converted if factors.all() else timestamps
    if (_compute_intervals(timestamps, consecutive) == 0).mean() > _MAX_DUPLICATE_FRACTION:
        raise QtfError(f"{table}: consecutive samples have equal timestamps. Write every timestamp in microseconds.")
    # Microseconds of uptime can have the magnitude of Unix seconds or milliseconds; their intervals tell them apart.
    if factors.all() and (factors.max() <= 1 or np.median(_compute_intervals(converted, consecutive)) < _MAX_INTERVAL):
        return converted
    interval = np.median(_compute_intervals(timestamps, consecutive))
    if not _MIN_INTERVAL <= interval < _MAX_INTERVAL:
        raise QtfError(
            f"{table}: the timestamps of consecutive samples differ by {interval:g}, so their unit is not "
            "microseconds, and they are not all Unix times, whose unit is inferred. Convert them to microseconds."
        )
    return timestamps


def _compute_intervals(timestamps: Array, consecutive: Array) -> Array:
    return np.asarray(np.abs(np.diff(timestamps[consecutive], axis=0)))
