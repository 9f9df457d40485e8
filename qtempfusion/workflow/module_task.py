"""A model of the user's own, with their data, loss and metric."""

import math
import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from qtempfusion.errors import QtfError
from qtempfusion.metrics.output_snr import OutputSnrEvaluator
from qtempfusion.progress import track
from qtempfusion.workflow.batches import CONSECUTIVE_BATCHES, read_batches
from qtempfusion.workflow.sampling import (
    HELD_OUT_SAMPLES,
    Draw,
    Reservoir,
    count_samples,
    draw_samples,
    exclude_samples,
    hash_all_samples,
    hash_samples,
    require_fitting_shapes,
)
from qtempfusion.workflow.spool import Spool
from qtempfusion.workflow.submodules import calls_of, submodule
from qtempfusion.workflow.task import (
    FLOAT,
    Lessons,
    NoiseMeter,
    Sample,
    Split,
    StageScore,
    TorchRunner,
    to_arrays,
    to_tensors,
)
from qtf_calibration import ranks
from qtf_calibration.eager import cast_to_float32, count_tensor_bytes, get_device, list_tensors, move_tensors
from qtf_calibration.equivalence import check_equivalence
from qtf_calibration.folds import spread_indices
from qtf_calibration.model import QuantizedModel, float_copy
from qtf_calibration.objective import Batch, Judged, Objective, judge
from qtf_calibration.signature import Signature
from qtf_engines.arrays import Tensors
from qtf_engines.row_matching import align_rows
from qtf_engines.runners import Runner
from qtf_engines.spec import Spec

DEFAULT_FRAMES = 128
_MAX_RETAINED_BATCHES = 2048
_MAX_RETAINED_BYTES = 2**30
"""What QAT can reuse of a generator that calibration has consumed."""
_FLOAT64_CHECK_BATCHES = 8


class ModuleTask:
    """Validation batches alternate between choosing among models and giving the score that is reported.

    Without validation data, samples that calibration and QAT never see give that score, if the data has enough.
    """

    qat_lr = 2.5e-5  # a large model, trained a sample at a time, loses more to noisy gradients than it gains above this
    fragile: Sequence[str] = ()

    def __init__(
        self,
        model: nn.Module,
        data: Any,
        *,
        val_data: Any,
        loss: Callable[[Any, Any], Tensor] | None,
        metric: Callable[[Any, Any], Any] | None,
        part: str | None,
        frames: int | None,
        seed: int = 0,
    ) -> None:
        if part and (loss or metric):
            raise QtfError("A submodule is judged by its own outputs, so it takes no loss or metric.")
        if metric and val_data is None:
            raise QtfError("A metric needs --val-data: it is never computed on calibration data.")
        self.whole, self._part, self._metric, self._frames = model, part, metric, frames or DEFAULT_FRAMES
        self.model = submodule(model, part) if part else model
        self.objective = Objective(loss)
        self._data, self._val_data = data, val_data
        self._seed = seed
        self._first_batches: Sequence[Batch] = []
        self._retained: Reservoir | None = None
        """Batches of a generator, which cannot be read again."""

    def inherit(self, earlier: "ModuleTask") -> None:
        """Take over the held-out samples of `earlier`, and what it has read of generators that both were given."""
        if isinstance(self._data, Iterator) and self._data is earlier._data:
            self._draw = earlier._draw
            self._first_batches = earlier._first_batches
            self._retained = earlier._retained
        if self._val_data is earlier._val_data and isinstance(self._val_data, Iterator | None):
            self._validation = earlier._validation

    @property
    def held_out(self) -> Sequence[Batch]:
        """The samples of `data` that give the test score where there is no validation data."""
        return self._validation if self._val_data is None else []

    def restore_held_out(self, batches: Sequence[Batch]) -> None:
        """Use those that a run stored. A new draw could hold samples that calibration or QAT has used."""
        if self._val_data is None:
            self._validation = batches

    def _parse(self, data: Any, limit: int | None = None) -> Iterator[Batch]:
        labelled = bool(self.objective.loss or self._metric)
        return read_batches(data, self.whole, labelled=labelled, limit=limit, seed=self._seed)

    def _to_calls(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Return the whole model's `batches` as calls of the module that is quantized."""
        return calls_of(self.whole, self._part, batches) if self._part else iter(batches)

    def _retain(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        for batch in batches:
            if self._retained is None:
                batch_bytes = count_tensor_bytes(batch)
                capacity = min(_MAX_RETAINED_BATCHES, _MAX_RETAINED_BYTES // max(batch_bytes, 1))
                self._retained = Reservoir(max(capacity, 2 * HELD_OUT_SAMPLES + 1), self._seed + 1)
            self._retained.add(batch)
            yield batch

    def _thin(self, batches: Iterator[Batch], limit: int) -> Iterator[Batch]:
        """Yield the first batches and up to `limit` of the rest, so that the whole model need not run on all."""
        yield from islice(batches, CONSECUTIVE_BATCHES)
        reservoir = Reservoir(limit, self._seed + 2)
        for batch in batches:
            reservoir.add(batch)
        yield from reservoir.read_batches(shuffled=False)

    @cached_property
    def _draw(self) -> Draw:
        limit = self._frames + 2 * HELD_OUT_SAMPLES
        batches = self._parse(self._data, limit)
        if isinstance(self._data, Iterator):
            batches = self._retain(batches)
        batches = self._to_calls(self._thin(batches, limit) if self._part else batches)
        first_batches = Spool(islice(batches, CONSECUTIVE_BATCHES))  # copies, as a generator may reuse its buffers
        if not first_batches:
            raise QtfError("The data holds no batch. If it is a generator, it may have been used up.")
        if self.objective.loss and first_batches[0].target is None:
            raise QtfError("The loss needs targets. Give batches of (inputs, target), or an array named 'labels'.")
        self._first_batches = first_batches
        fitting = require_fitting_shapes(chain(first_batches, batches), self._signature)
        return draw_samples(fitting, self._signature, self._frames, self._seed, hold_out=self._val_data is None)

    @cached_property
    def _signature(self) -> Signature:
        call = cast_to_float32((self._first_batches or self.calibration)[0].call)
        return Signature(float_copy(self.model), move_tensors(call, get_device(self.model)))

    @property
    def has_metric(self) -> bool:
        return self._metric is not None

    def has(self, split: Split) -> bool:
        return bool(self._rows(split))

    @property
    def example(self) -> Batch:
        return self.calibration[0]

    @cached_property
    def calibration(self) -> Sequence[Batch]:
        return self._draw.calibration

    @cached_property
    def _validation(self) -> Sequence[Batch]:
        if self._val_data is None:
            return self._draw.held_out
        if not (batches := Spool(self._to_calls(self._parse(self._val_data)))):
            raise QtfError("The validation data holds no batch.")
        return batches

    def _rows(self, split: Split) -> range:
        if self._val_data is None:
            return range(0 if split == "selection" else len(self._validation))
        return range(split == "selection", len(self._validation), 2)

    def check_capture(self, model: QuantizedModel) -> None:
        """Raise `CalibrationError` unless the captured `model` in float equals the module on consecutive batches."""
        batches = self.calibration
        calls = [batch.call for batch in self._first_batches]
        if any(tensor.dtype == torch.float64 for tensor in list_tensors(calls)):  # its magnitude can grow along a log
            calls += [batches[index].call for index in spread_indices(len(batches))[:_FLOAT64_CHECK_BATCHES]]
        check_equivalence(model, self.model, calls or [self.example.call])

    def lessons(self, model: QuantizedModel, seed: int, batch_size: int, workers: int) -> Lessons:
        """The data brings its own workers."""

        def from_step(step: int) -> Iterator[Judged]:
            own = islice(self._epochs(seed), step * batch_size + ranks.rank(), None, ranks.size())
            return (judge(model, batch) for batch in own)

        return Lessons(torch.zeros(0, 1), from_step)

    def _epochs(self, seed: int) -> Iterator[Batch]:
        """The data in its own order the first time, which is kept, then shuffled. It may be a generator."""
        held_out = hash_all_samples(self._validation, self._signature) if self._val_data is None else set()
        retained = self._retained.read_batches(shuffled=True) if self.calibration and self._retained else ()
        calls = self._to_calls(chain(retained, self._parse(self._data)))
        batches = require_fitting_shapes(calls, self._signature, skip_short=self._retained is not None)
        rest = Spool()
        for batch in exclude_samples(batches, held_out, self._signature):
            rest.append(batch)
            yield batch
        if not rest:
            raise QtfError("The data holds nothing but the samples that are held out for the test score. Give more.")
        shuffler = random.Random(seed)
        while True:
            yield from (rest[index] for index in shuffler.sample(range(len(rest)), len(rest)))

    def samples(self, model: QuantizedModel, count: int, spec: Spec | None) -> Iterator[Sample]:
        signature, batches = model.signature, self.calibration
        for row in np.unique(np.linspace(0, len(batches) - 1, count).round().astype(int)):
            yield Sample(to_arrays(signature.pieces(signature.flatten(batches[row].call))[0][0]))

    def evaluate(self, model: QuantizedModel, stages: Mapping[str, Runner], split: Split) -> dict[str, StageScore]:
        if split != "calibration" and not self.has(split):
            return {}
        batches = self.calibration if split == "calibration" else self._validation
        rows = range(len(batches)) if split == "calibration" else self._rows(split)
        has_metric = self.has_metric and split != "calibration"
        evaluators = {stage: OutputSnrEvaluator() for stage in stages}
        runners = {FLOAT: TorchRunner(model, in_float=True), **stages}
        meter, targets = NoiseMeter(self.objective), []
        kept: dict[str, list[Tensors]] = defaultdict(list)

        def run_row(row: int) -> tuple[Any, list[dict[str, Tensors]]]:
            batch = batches[row]
            return batch.target, [
                {stage: _first_rows(run(to_arrays(piece)), real) for stage, run in runners.items()}
                for piece, real in model.signature.pieces(model.signature.flatten(batch.call))
            ]

        for target, answers in ranks.mapped(run_row, track(rows, f"Scoring on {split} data")):
            targets.append(target)
            for outputs in answers:
                meter.add(outputs)
                for stage, evaluator in evaluators.items():
                    aligned = align_rows(outputs[stage], outputs[FLOAT], model.row_counts)
                    evaluator.add_batch(outputs[FLOAT], aligned, has_batch_axis=model.signature.has_batch_axis)
                for stage in runners if has_metric else ():
                    kept[stage].append(outputs[stage])
        results = {stage: StageScore(snr=meter.snr(stage)) for stage in runners}
        for stage, evaluator in evaluators.items():
            results[stage].output_snrs = evaluator.compute_snrs()
        for stage, pieces in kept.items():
            results[stage].metric = self._measure(model, pieces, targets)
        return results

    def _measure(self, model: QuantizedModel, pieces: list[Tensors], targets: list[Any]) -> float:
        """One call, on all batches joined along axis 0."""
        assert self._metric is not None
        outputs = model.signature.outputs.rebuild(_joined([to_tensors(piece) for piece in pieces]).values())
        value = float(self._metric(outputs, _joined(targets)))
        if math.isnan(value):
            raise QtfError("The metric returned NaN.")
        return value

    def describe(self) -> dict[str, Any]:
        return {"calibration_frames": self._count_samples(self.calibration)}

    def _count_samples(self, batches: Iterable[Batch]) -> int:
        return sum(count_samples(batch, self._signature) for batch in batches)

    def notes(self) -> list[str]:
        if not self._validation:
            return ["There is no held-out score. Give --val-data for one."]
        if self._val_data is None:
            count = self._count_samples(self._validation)
            return [f"Scores are from {count} samples of the data that were held out from calibration and QAT."]
        calibrated = hash_all_samples(self.calibration, self._signature)
        keys = (key for batch in self._validation for key in hash_samples(batch, self._signature))
        if reused := sum(key in calibrated for key in keys):
            return [f"NOT a held-out score: {reused} validation samples are calibration samples too."]
        count = len(self._rows("test"))
        return [f"Scores are from {count} of the {len(self._validation)} validation batches; the rest chose the model."]


def _first_rows(outputs: Tensors, count: int | None) -> Tensors:
    return outputs if count is None else {name: value[:count] for name, value in outputs.items()}


def _joined(items: list[Any]) -> Any:
    if isinstance(items[0], Tensor):
        return torch.cat([torch.atleast_1d(item) for item in items])
    if isinstance(items[0], dict):
        return {key: _joined([item[key] for item in items]) for key in items[0]}
    if isinstance(items[0], tuple):
        return tuple(_joined(list(column)) for column in zip(*items, strict=True))
    if items[0] is None:
        return None
    return list(chain.from_iterable(items)) if isinstance(items[0], list) else items
