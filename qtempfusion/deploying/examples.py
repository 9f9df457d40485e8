"""Checking a new ONNX file against the simulation, and recording what `verify` will hold it to."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from qtempfusion.deploying.mismatch import describe_mismatch
from qtempfusion.errors import QtfError
from qtempfusion.workflow.quantized import ONNX, Quantized
from qtempfusion.workflow.task import FLOAT, NoiseMeter, Sample, TorchRunner
from qtf_engines.agreement import compare
from qtf_engines.arrays import Tensors
from qtf_engines.decoding import decode
from qtf_engines.deviation import TAP_VALUES_FILE, TAPS, TAPS_FILE, compute_output_deviations, tap_deviations
from qtf_engines.examples import Example
from qtf_engines.onnx_session import OnnxSession
from qtf_engines.spec import Spec
from qtf_export.taps import build_taps

SIMULATED = "simulated"
_TOLERATED_DB = 6.0
_GOOD_ENOUGH_DB = 50.0
_OUTPUT_MARGIN, _MIN_OUTPUT_LIMIT = 2.5, 0.005
"""Two runs whose rounding noise is independent differ by the root of two times that noise."""
_MIN_INTEGER_LIMIT = 0.5
"""A quarter of an integer output may differ: a label or an index changes at any near tie."""
_TAP_MARGIN, _MIN_TAP_LIMIT = 2.5, 0.05
_DITHER = 5e-4
"""About the spacing of fp16 numbers."""
_LOST_MARGIN, _LOST_SHARE, _LOST_BOXES = 2, 0.05, 2


def simulate(source: Quantized, inputs: Tensors) -> dict[str, Tensors]:
    return {stage: TorchRunner(source.model, in_float=stage == FLOAT)(inputs) for stage in (FLOAT, SIMULATED)}


def record_outputs(
    folder: Path, graph: ir.Model, session: OnnxSession, source: Quantized, spec: Spec | None, samples: Sequence[Sample]
) -> dict[str, Any]:
    """Returns the manifest's `examples`, but for the taps."""
    row_counts = source.model.row_counts
    meter = NoiseMeter(source.task.objective)
    frames: list[dict[str, Any]] = []
    for index, (inputs, frame) in enumerate(samples):
        meter.add(outputs := simulate(source, inputs) | {ONNX: session(inputs)})
        example, expected, exact = Example(folder, index), outputs[ONNX], outputs[FLOAT]
        example.write_tensors(inputs | expected)
        limits = {}
        for name, noise in compute_output_deviations(exact, expected, row_counts).items():
            min_limit = _MIN_OUTPUT_LIMIT if expected[name].dtype.kind == "f" else _MIN_INTEGER_LIMIT
            limits[name] = min(max(_OUTPUT_MARGIN * noise, min_limit), 1e9)
        frames.append({"limits": limits})
        if spec and frame:
            example.write_frame(frame, found := decode(expected, spec, frame))
            agreement = compare({"": found}, {"": decode(exact, spec, frame)}, spec)
            frames[-1]["lost_boxes"] = int(_LOST_MARGIN * agreement.lost + _LOST_SHARE * agreement.total) + _LOST_BOXES
    # Values on a rounding boundary fall either way, so the file must be as near to float, not identical.
    simulated, exported = meter.snr(SIMULATED) or 0.0, meter.snr(ONNX) or 0.0
    if exported < min(simulated - _TOLERATED_DB, _GOOD_ENOUGH_DB):
        raise QtfError(
            f"The ONNX file does not reproduce the simulation: it is {exported:.1f} dB from the float model in ONNX "
            f"Runtime, against {simulated:.1f} dB. It was not kept. "
            + describe_mismatch(graph, source.model, [sample.inputs for sample in samples])
        )
    return {"frames": frames, "unordered": list(row_counts), "row_counts": row_counts, "snr": simulated}


def record_taps(
    folder: Path, graph: ir.Model, model: Path, layers: Collection[str], inputs: Tensors
) -> list[dict[str, Any]]:
    """Each limit is from how far the tap moves when the inputs change just enough to be rounded anew."""
    part, taps = build_taps(graph, layers, TAPS)
    (folder / TAPS_FILE).write_bytes(part)
    run, random = OnnxSession(model.read_bytes() + part), np.random.default_rng(0)
    expected = run(inputs)[TAPS]
    (folder / TAP_VALUES_FILE).write_bytes(expected.tobytes())
    dithered = {
        name: array * (1 + _DITHER * random.standard_normal(array.shape, np.float32))
        if array.dtype.kind == "f"
        else array
        for name, array in inputs.items()
    }
    moved = tap_deviations(run(dithered)[TAPS], expected, taps)
    return [
        tap | {"limit": min(max(_TAP_MARGIN * found, _MIN_TAP_LIMIT), 1e9)}
        for tap, found in zip(taps, moved, strict=True)
    ]
