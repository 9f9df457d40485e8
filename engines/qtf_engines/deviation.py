"""How far a tensor is from what was expected, and the taps that find the first layer where it is too far.

Two correct int8 runs differ, since a value on a rounding boundary falls either way and the step spreads. So each
limit is measured at export, not fixed.
"""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from qtf_engines.arrays import Array, Tensors
from qtf_engines.deployment import Deployment
from qtf_engines.examples import EXAMPLES
from qtf_engines.row_matching import align_rows

TAPS_FILE, TAPS = f"{EXAMPLES}/taps.onnx-part", "qtf.taps"
"""Nodes that sample each layer's input, weight and output, and the one graph output that holds the samples."""
TAP_VALUES_FILE = f"{EXAMPLES}/taps.bin"


def deviation(found: Array, expected: Array, *, ordered: bool) -> float:
    """The root mean square of the difference, as a share of that of `expected`. Infinite for a new NaN or infinity.

    What follows a choice of the top few has no fixed order, and is compared sorted.
    """
    found, expected = (item.astype(np.float64).ravel() for item in (found, expected))
    if not ordered:
        found, expected = np.sort(found), np.sort(expected)
    known = np.isfinite(expected)
    if not np.isfinite(found[known]).all():
        return np.inf
    return float(np.linalg.norm(found[known] - expected[known]) / (np.linalg.norm(expected[known]) + 1e-30))


def compute_output_deviations(
    actual: Tensors, expected: Tensors, row_counts: Mapping[str, int], sorted_names: Collection[str] = ()
) -> dict[str, float]:
    """Return each output's `deviation`, with the rows of the outputs in `row_counts` matched jointly.

    For integers it is the root of the fraction that differ.
    """
    actual = align_rows(actual, expected, row_counts)
    deviations = {}
    for name, array in expected.items():
        if array.dtype.kind == "f":
            deviations[name] = deviation(actual[name], array, ordered=name not in sorted_names)
        else:
            deviations[name] = float(np.sqrt(np.mean(actual[name] != array))) if array.size else 0.0
    return deviations


def tap_deviations(found: Array, expected: Array, taps: list[dict[str, Any]]) -> list[float]:
    ends = np.cumsum([tap["count"] for tap in taps])[:-1]
    pairs = zip(np.split(found, ends), np.split(expected, ends), taps, strict=True)
    return [deviation(own, other, ordered=tap["ordered"]) for own, other, tap in pairs]


def tapped_model(deployment: Deployment) -> bytes:
    """Protocol buffers merge when they are joined, so this needs no ONNX library."""
    return deployment.onnx(check=False).read_bytes() + (deployment.folder / TAPS_FILE).read_bytes()


def first_divergence(samples: Array, deployment: Deployment) -> tuple[str, str] | None:
    """The layer, and what is wrong there."""
    taps, expected = deployment.manifest["examples"]["taps"], np.fromfile(deployment.folder / TAP_VALUES_FILE, "<f4")
    for tap, found in zip(taps, tap_deviations(samples, expected, taps), strict=True):
        if found > tap["limit"]:
            return tap["layer"], f"The {tap['part']} of {tap['layer']} {describe(found, tap['limit'])}."
    return None


def describe(found: float, limit: float) -> str:
    return "holds NaN or infinity" if found == np.inf else f"is off by {found:.1%}, where {limit:.1%} is allowed"
