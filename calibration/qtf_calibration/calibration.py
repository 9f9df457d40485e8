"""Q-TempFusion's Algorithm 1, steps 1 to 3: ranges, a grid search, and the best point applied."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from typing import Literal

from qtf_calibration import ranges as methods
from qtf_calibration import ranks
from qtf_calibration.errors import CalibrationError
from qtf_calibration.folds import pool_snr, split_folds, split_holdout
from qtf_calibration.histograms import Histograms
from qtf_calibration.model import QuantizedModel
from qtf_calibration.modules import Unit
from qtf_calibration.objective import Batch, Judged, Objective, Score, judge
from qtf_calibration.outliers import check_outliers
from qtf_calibration.probe import Watcher, probe
from qtf_calibration.progress import Progress, silently
from qtf_calibration.ranges import RangeMethod, Ranges
from qtf_calibration.rounding import Compensation, can_compensate
from qtf_calibration.search import FEW_BITS, GridPoint, best_point, grid
from qtf_calibration.sensitivity import Harm, cheap_culprits
from qtf_calibration.statistics import Channels, Statistics, gather, magnitudes, merge_statistics
from qtf_calibration.tightening import Tightening

_MAX_TRIAL_SAMPLES = 16
_MIN_TRIAL_SAMPLES = 4
_BATCHES_PER_TRIAL_BATCH = 16
"""Without the search, which must stay fast."""
_GRADIENT_SAMPLES = 4
_SEARCH_GRADIENT_SAMPLES = 24
_CONTENDER_MARGIN_DB = 3.0
"""A method that is further behind on the trial batches is not cross-validated."""
_TIE_DB = 0.3
_UNCLIPPED = (1.0, 1.0)
_TIGHTENED = "a ratio per tensor"
_WORTH_A_FLOAT_LAYER_DB = 0.5


@dataclass(frozen=True)
class Options:
    ranges: Literal["max-min", "percentile", "mse"] = "max-min"
    outliers: bool = True
    """Give channels their own ratios and shifts."""
    search: bool = True
    """Cross-validate the choices and search the grid. Without it, a few held-out batches choose the method, and
    `rounding` and `float_budget` have no effect."""
    rounding: bool = True
    """Compensate the weights' rounding errors."""
    float_budget: float = 0.03
    """The share of multiply-adds that may stay in float to spare the noisiest layers."""
    seed: int = 0


@dataclass
class Findings:
    """Signal-to-noise ratios here are from calibration data: they explain choices, and are not a held-out score."""

    method: str = "max-min"
    trials: dict[str, float] = field(default_factory=dict)
    """On the trial batches, which are held out from what is being tried."""
    checks: dict[str, float] = field(default_factory=dict)
    """Cross-validated: each batch is scored with ranges from the other folds."""
    grid: list[GridPoint] = field(default_factory=list)
    clips: tuple[float, float] = _UNCLIPPED
    tightened: bool = False
    """Whether each tensor has a clipping ratio of its own."""
    outlier_channels: dict[str, list[int]] = field(default_factory=dict)
    harm: dict[str, float] = field(default_factory=dict)
    unreached: list[str] = field(default_factory=list)
    """Layers that stay in float because their input was zero in every batch."""


def calibrate(
    model: QuantizedModel,
    batches: Sequence[Batch],
    objective: Objective,
    options: Options,
    *,
    start: Mapping[str, RangeMethod] | None = None,
    progress: Progress = silently,
) -> tuple[Findings, Callable[[], None]]:
    """Set every range of `model`. Also returns a function that sets it to plain max-min, to compare with.

    `start` gives ranges from elsewhere by name. They compete with the others, or without a search are kept.
    """
    candidates: dict[str, RangeMethod] = {"max-min": methods.max_min}
    if options.outliers:
        candidates |= {"3-sigma": methods.three_sigma, "balanced": methods.balanced}
    if start:
        candidates = candidates | dict(start) if options.search else dict(start)
    work = _Calibration(model, batches, objective, options, progress)

    # Step 1: ranges. They are scored on held-out batches, since no range ever clips its own data.
    work.observe()
    work.spare_unreached()
    work.findings.method = work.select_method(candidates)
    method = candidates[work.findings.method]
    # Step 2: the grid search.
    if options.search:
        work.search(method)
    # Step 3: apply the best, with ranges from all the data.
    work.apply(method)
    if options.search:
        work.refine()
    work.note_outliers()
    return work.findings, work.apply_plain


class _Calibration:
    def __init__(
        self,
        model: QuantizedModel,
        batches: Sequence[Batch],
        objective: Objective,
        options: Options,
        progress: Progress,
    ) -> None:
        if not len(batches):
            raise CalibrationError("The calibration data holds no batch.")
        self._model, self._batches, self._objective = model, batches, objective
        self._options, self._progress = options, progress
        self.findings = Findings()
        self._kept_by_hand = [unit.kept_float for unit in model.units]
        trial_count = self._count_batches(_MAX_TRIAL_SAMPLES)
        if options.search:
            self._folds = split_folds(len(batches))
        else:
            proportional_count = max(len(batches) // _BATCHES_PER_TRIAL_BATCH, self._count_batches(_MIN_TRIAL_SAMPLES))
            self._folds = split_holdout(len(batches), min(trial_count, proportional_count))
        self._has_holdout = len(self._folds) > 1
        self._trial_rows = self._folds[0][:trial_count]
        self._fold_statistics: list[Statistics] = [{unit: Channels() for unit in model.units} for _ in self._folds]
        self.statistics: Statistics = {}
        self._fold_ranges: dict[tuple[RangeMethod, int], Ranges] = {}
        self._fold_snrs: dict[tuple[RangeMethod, tuple[float, float]], list[float]] = {}

    def _count_batches(self, sample_count: int) -> int:
        return math.ceil(sample_count / self._model.signature.batch_size)

    def _list_rows_without(self, excluded: Sequence[int]) -> list[int]:
        """Return the other batches' indices, or the only batch's."""
        return sorted(set(range(len(self._batches))) - set(excluded)) or [0]

    @cached_property
    def _trial(self) -> list[Judged]:
        return [judge(self._model, self._batches[row]) for row in self._trial_rows]

    def _probe(self, rows: Iterable[int], description: str, watch: Watcher) -> None:
        for row in self._progress(rows, description):
            probe(self._model, self._batches[row], self._objective, self._options.seed + row, watch)

    def _score(self, name: str | None = None) -> Score:
        score = self._objective.score(self._model, self._trial)
        if name:
            self.findings.trials[name] = score.snr
        return score

    def observe(self) -> None:
        """After the first batches, more are differentiated only to find padding, where there may be some."""
        if self._options.search:
            gradient_counts = [self._count_batches(_SEARCH_GRADIENT_SAMPLES // len(self._folds))] * len(self._folds)
        else:
            gradient_counts = [0] * (len(self._folds) - 1) + [self._count_batches(_GRADIENT_SAMPLES)]
        folds = list(zip(self._folds, gradient_counts, strict=True))
        self._gather([rows[:count] for rows, count in folds], "Measuring sensitivity", differentiate=True)
        signature = self._model.signature
        padded = any(item.padded for statistics in self._fold_statistics for item in statistics.values())
        may_be_padded = padded or not (len(signature.shapes) == 1 or signature.ragged)
        self._gather([rows[count:] for rows, count in folds], "Observing ranges", differentiate=may_be_padded)
        self.statistics = merge_statistics(self._fold_statistics)

    def _gather(self, fold_rows: Sequence[Sequence[int]], description: str, *, differentiate: bool) -> None:
        """Add the batches in `fold_rows[i]` to the statistics of fold i."""
        if not (all_rows := [row for rows in fold_rows for row in rows]):
            return
        pending = ((self._options.seed + row, self._batches[row]) for row in self._progress(all_rows, description))
        for rows, statistics in zip(fold_rows, self._fold_statistics, strict=True):
            batches = islice(pending, len(rows))
            total = len(self._batches)
            gather(self._model, batches, self._objective, statistics, total=total, differentiate=differentiate)
        next(pending, None)  # completes the progress bar

    def spare_unreached(self) -> None:
        """A tensor that was always zero has no range. That is the data's fault if one of its inputs was too."""
        silent = (item for item in self._model.quantizers if not magnitudes(item, self.statistics).any())
        if not (units := [unit for quantizer in silent for unit in quantizer.units if unit.quantizing]):
            return
        flat = (self._model.signature.flatten(batch.call) for batch in self._batches)
        used = {name for inputs in flat for name, x in inputs.items() if x.any() or not x.is_floating_point()}
        if idle := [name for name in self._model.signature.inputs.names if name not in used]:
            raise CalibrationError(
                f"Calibration never reached {units[0].name}: the input '{idle[0]}' is zero throughout the data. "
                f"Give data in which it is not, or leave that layer out with --keep-float {units[0].name}."
            )
        self.findings.unreached = [unit.name for unit in units]
        for unit in units:
            unit.kept_float = self._kept_by_hand[self._model.units.index(unit)] = True

    def _fit_without_fold(self, method: RangeMethod, fold_index: int) -> Ranges:
        """Return the ranges from the other folds, or from the only one."""
        if (method, fold_index) not in self._fold_ranges:
            others = [item for index, item in enumerate(self._fold_statistics) if index != fold_index]
            statistics = merge_statistics(others or self._fold_statistics)
            self._fold_ranges[method, fold_index] = method(self._model, statistics)
        return self._fold_ranges[method, fold_index]

    def _add_histogram_clipping(self, method: RangeMethod, ranges: Ranges, rows: Sequence[int]) -> RangeMethod:
        """Return `method` with the factors that `Options.ranges` gives for its `ranges` on the batches `rows`."""
        if self._options.ranges == "max-min":
            return method
        ranges.apply(self._model)
        histograms = Histograms()
        self._probe(rows, "Counting histograms", histograms.add)
        factors = histograms.factors(self._options.ranges)

        def fit_clipped(model: QuantizedModel, statistics: Statistics) -> Ranges:
            plain = method(model, statistics)
            return replace(plain, windows={key: item.scaled(factors[key]) for key, item in plain.windows.items()})

        return fit_clipped

    def _score_fold(self, fold_index: int) -> float:
        return self._objective.score(self._model, (self._batches[row] for row in self._folds[fold_index])).snr

    def _cross_validate(self, name: str, method: RangeMethod, clips: tuple[float, float]) -> list[float]:
        """Return each fold's SNR with ranges from the other folds, and record the pooled SNR under `name`."""
        if (method, clips) not in self._fold_snrs:
            snrs = []
            for fold_index in self._progress(range(len(self._folds)), f"Cross-validating {name}"):
                self._fit_without_fold(method, fold_index).apply(self._model, *clips)
                snrs.append(self._score_fold(fold_index))
            self._fold_snrs[method, clips] = snrs
        self.findings.checks[name] = pool_snr(self._fold_snrs[method, clips])
        return self._fold_snrs[method, clips]

    def select_method(self, candidates: Mapping[str, RangeMethod]) -> str:
        """Each at its better of no clipping and a middling one, since few bits need clipping before all else."""
        if len(candidates) == 1 or "max-min" not in candidates:
            return list(candidates)[-1]
        clips = [_UNCLIPPED]
        if self._options.search and self._model.bits <= FEW_BITS:
            clips.append((0.55, 1.0))
        best_clips = {}
        for name in self._progress(list(candidates), "Trying outlier treatments"):
            clip_snrs = {}
            for clip in clips:
                self._fit_without_fold(candidates[name], 0).apply(self._model, *clip)
                clip_snrs[clip] = self._score().snr
            best_clips[name] = max(clip_snrs, key=clip_snrs.__getitem__)
            self.findings.trials[name] = max(clip_snrs.values())
        snrs = dict(self.findings.trials)
        if self._options.search and self._has_holdout:
            floor = max(snrs.values()) - _CONTENDER_MARGIN_DB
            contenders = [name for name, snr in snrs.items() if snr >= floor or name == "max-min"]
            snrs = {
                name: pool_snr(self._cross_validate(name, candidates[name], best_clips[name])) for name in contenders
            }
        # In a near tie the later method wins: it leaves headroom for values that a few samples cannot show.
        min_snr = max(max(snrs.values()) - _TIE_DB, snrs["max-min"])
        return [name for name, snr in snrs.items() if snr >= min_snr][-1]

    def search(self, method: RangeMethod) -> None:
        """Set `findings.clips` and `findings.tightened`."""
        fitted_rows = self._list_rows_without(self._folds[0])
        method = self._add_histogram_clipping(method, self._fit_without_fold(method, 0), fitted_rows)
        ranges = self._fit_without_fold(method, 0)
        for clips in self._progress(grid(self._model.bits), "Searching the grid"):
            ranges.apply(self._model, *clips)
            self.findings.grid.append(GridPoint.scored(clips, self._score()))
        best = best_point(self.findings.grid)
        if best[:2] != _UNCLIPPED and self._confirm_clipping(method, best[:2]):
            self.findings.clips = best[:2]
        # It can overfit, so it needs data to be tried on. With more bits, one clipped peak undoes its gain.
        if self._model.bits <= FEW_BITS and self._has_holdout and self._options.ranges == "max-min":
            ranges.apply(self._model, *self.findings.clips)
            baseline_snr = self._score_fold(0)
            self._tightened(ranges, fitted_rows).apply(self._model, weight_clip=best.weight_clip)
            self._score(_TIGHTENED)
            if self._score_fold(0) > baseline_snr + _TIE_DB:
                self.findings.tightened = True
                self.findings.clips = (1.0, best.weight_clip)

    def _confirm_clipping(self, method: RangeMethod, clips: tuple[float, float]) -> bool:
        """Clipping gains a little on most samples and loses much on rare ones, which the trial batches can lack."""
        has_few_bits = self._model.bits <= FEW_BITS
        if not self._has_holdout:
            return has_few_bits
        unclipped = self._cross_validate("no clipping", method, _UNCLIPPED)
        clipped = self._cross_validate("the grid's best", method, clips)
        if has_few_bits:
            return pool_snr(clipped) > pool_snr(unclipped)
        return all(snr > baseline for snr, baseline in zip(clipped, unclipped, strict=True))

    def _tightened(self, ranges: Ranges, rows: Iterable[int]) -> Ranges:
        tightening = Tightening(ranges)
        self._probe(rows, "Clipping each tensor", tightening.add)
        return tightening.result()

    def apply(self, method: RangeMethod) -> None:
        """Apply what the search chose, with ranges from all batches."""
        rows = range(len(self._batches))
        ranges = method(self._model, self.statistics)
        if self._options.ranges != "max-min":
            ranges = self._add_histogram_clipping(method, ranges, rows)(self._model, self.statistics)
        if self.findings.tightened:
            ranges = self._tightened(ranges, rows)
        ranges.apply(self._model, *self.findings.clips)

    def apply_plain(self) -> None:
        methods.max_min(self._model, self.statistics).apply(self._model)
        for unit, kept in zip(self._model.units, self._kept_by_hand, strict=True):
            unit.kept_float = kept

    def refine(self) -> None:
        """Each refinement stays only if the output gains on the trial batches, which it was not fitted on."""
        snr = self._score("searched").snr
        if self._options.rounding:
            snr = self._compensate(snr)
        refined = self._model.snapshot()
        self.apply_plain()
        # These ranges have seen the trial batches, which favors max-min. So where cross-validation has compared the
        # two, only a large loss counts: a sign that the fit to all folds went wrong.
        margin = _CONTENDER_MARGIN_DB if self._has_holdout else 0.0
        if self._score("plain max-min").snr > snr + margin and self._options.ranges == "max-min":
            self.findings.method, self.findings.clips, self.findings.tightened = "max-min", _UNCLIPPED, False
        else:
            self._model.restore(refined)
        self._spare_noisy_layers()

    def _spare_noisy_layers(self) -> None:
        meter = Harm()
        self._probe(self._trial_rows, "Ranking layers", meter.add)
        harm = meter.shares()
        self.findings.harm = {unit.name: share for unit, share in harm.items()}
        if culprits := cheap_culprits(self._model, harm, self._options.float_budget):
            before = self._score().snr
            for unit in culprits:
                unit.kept_float = True
            if self._score("noisiest layers in float").snr < before + _WORTH_A_FLOAT_LAYER_DB:
                for unit in culprits:
                    unit.kept_float = False

    def _compensate(self, baseline_snr: float) -> float:
        """Keep compensated rounding if it beats `baseline_snr` on the trial batches. Return the better SNR.

        The ranks share the layers out, and each sees all the data.
        """
        model = self._model
        layers = list(filter(can_compensate, model.layers))
        own = layers[ranks.rank() :: ranks.size()]
        work: dict[Unit, Compensation] = {item: Compensation(item, model.signature.batch_size) for item in own}
        uncompensated = model.snapshot()

        def add_rows_and_round(rows: Sequence[int]) -> None:
            self._probe(
                rows, "Correlating inputs", lambda sight: work[sight.unit].add(sight) if sight.unit in work else None
            )
            for item in self._progress(list(work.values()), "Rounding weights"):
                item.apply()
            for index, layer in enumerate(layers):
                ranks.adopt(layer.parameters(), index % ranks.size())

        add_rows_and_round(self._list_rows_without(self._trial_rows))
        snr = self._score("compensated rounding").snr
        if snr < baseline_snr:
            model.restore(uncompensated)
        elif self._has_holdout:
            model.restore(uncompensated)
            add_rows_and_round(self._trial_rows)
        return max(snr, baseline_snr)

    def note_outliers(self) -> None:
        for quantizer in self._model.quantizers:
            if channels := check_outliers(magnitudes(quantizer, self.statistics)).nonzero()[:, 0].tolist():
                self.findings.outlier_channels[quantizer.units[0].name] = channels
