"""Meeting an accuracy budget by returning the most harmful layers to float."""

from qtempfusion.workflow.settings import Settings
from qtempfusion.workflow.task import FLOAT, StageScore, Task, TorchRunner
from qtf_calibration.folds import spread_indices
from qtf_calibration.model import QuantizedModel
from qtf_calibration.modules import Unit
from qtf_calibration.probe import probe
from qtf_calibration.sensitivity import Harm, fit_budget

_CANDIDATE = "candidate"
_BATCHES = 16


def selection_scores(model: QuantizedModel, task: Task) -> tuple[StageScore, StageScore]:
    """The float model's and the quantized one's. Without selection data, the noise on calibration batches."""
    if scores := task.evaluate(model, {_CANDIDATE: TorchRunner(model)}, "selection"):
        return scores[FLOAT], scores[_CANDIDATE]
    batches = (task.calibration[row] for row in _select_rows(task))
    return StageScore(), StageScore(snr=task.objective.score(model, batches).snr)


def within_budget(reference: StageScore, score: StageScore, settings: Settings) -> bool:
    if settings.min_snr is not None and (score.snr is None or score.snr < settings.min_snr):
        return False
    if settings.max_drop is None or reference.metric is None or score.metric is None:
        return True
    return reference.metric - score.metric <= settings.max_drop


def meet_budget(model: QuantizedModel, task: Task, settings: Settings) -> None:
    if settings.max_drop is None and settings.min_snr is None:
        return
    fit_budget(list(harm_shares(model, task)), lambda: within_budget(*selection_scores(model, task), settings))


def harm_shares(model: QuantizedModel, task: Task) -> dict[Unit, float]:
    harm = Harm()
    for row in _select_rows(task):
        probe(model, task.calibration[row], task.objective, row, harm.add)
    return harm.shares()


def _select_rows(task: Task) -> list[int]:
    return spread_indices(len(task.calibration))[:_BATCHES]
