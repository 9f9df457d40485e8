"""A user's module is reproduced, call after call, or refused with the cause."""

import copy
import random
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import qtempfusion as qtf
from oracles import snr
from qtempfusion.workflow.batches import read_batches
from qtf_calibration.equivalence import matches_record, record_outputs
from qtf_calibration.model import QuantizedModel
from qtf_calibration.signature import Call, Signature

PLAIN = {"search": False, "outliers": False}
GLOBAL_STATE = {"count": 0}


class Idiom(nn.Module):
    """Applies `function(self, hidden)` between two linear layers."""

    def __init__(self, function):
        super().__init__()
        self.first = nn.Linear(6, 6)
        self.second = nn.Linear(6, 6)
        self.function = function
        self.previous = None
        self.count = 0
        self.history = []
        self.window = deque(maxlen=20)
        self.cache = {}
        self.tracker = SimpleNamespace(mean=torch.zeros(()))
        self.register_buffer("memory", torch.zeros(6))

    def forward(self, x):
        return self.second(self.function(self, self.first(x)))


def add_previous(module, hidden):
    result = hidden if module.previous is None else hidden + module.previous
    module.previous = hidden.detach()
    return result


def subtract_first_input(module, hidden):
    if module.previous is None:
        module.previous = hidden.detach()
    return hidden - module.previous / 2


def rebind_buffer(module, hidden):
    module.memory = 0.9 * module.memory + 0.1 * hidden.mean(0)
    return hidden + module.memory


def warm_up(module, hidden):
    module.count += 1
    return hidden if module.count < 500 else -hidden


def refresh_periodically(module, hidden):
    module.count += 1
    return hidden if module.count % 50 else -hidden


def read_long_history(module, hidden):
    module.window.append(hidden.detach())
    return hidden + module.window[0] if len(module.window) == 20 else hidden


def average_slowly(module, hidden):
    module.tracker.mean = 0.999999 * module.tracker.mean + 1e-6 * hidden.mean()
    return hidden - module.tracker.mean


def count_globally(module, hidden):
    GLOBAL_STATE["count"] += 1
    return hidden * GLOBAL_STATE["count"]


def cache_constant(module, hidden):
    if hidden.shape not in module.cache:
        module.cache[hidden.shape] = torch.arange(6.0).expand_as(hidden) / 6
    return hidden + module.cache[hidden.shape]


def record_for_debugging(module, hidden):
    module.count += 1
    module.previous = hidden
    module.history.append(hidden.detach())
    return hidden


REFUSED = [
    (add_previous, "state between calls in 'previous'"),
    (subtract_first_input, "state between calls in 'previous'"),
    (rebind_buffer, "memory"),
    (warm_up, "state between calls in 'count'"),
    (refresh_periodically, "state between calls in 'count'"),
    (read_long_history, "state between calls in 'window'"),
    (average_slowly, "state between calls in 'tracker.mean'"),
    (count_globally, "outside the module"),
    (lambda _, hidden: nn.functional.dropout(hidden, 0.2), "random numbers"),
    (lambda _, hidden: hidden * random.uniform(1, 2), "random numbers"),
    (lambda _, hidden: hidden if hidden.sum() > 0 else -hidden, "cannot capture"),
    (lambda _, hidden: hidden if torch.compiler.is_exporting() else -hidden, "differs from the model's own"),
]
ROW_WISE = [cache_constant, record_for_debugging, lambda _, hidden: hidden.softmax(1), lambda _, hidden: hidden.relu()]
ROW_MIXING = [
    lambda _, hidden: hidden - hidden.mean(0),
    lambda _, hidden: hidden + hidden.amax(0),
    lambda _, hidden: hidden.cumsum(0),
    lambda _, hidden: hidden + hidden.roll(-1, 0),
    lambda _, hidden: hidden + torch.arange(len(hidden))[:, None],
]


@pytest.mark.parametrize(("function", "message"), REFUSED)
@pytest.mark.parametrize("batch_count", [1, 4])
def test_what_an_engine_cannot_reproduce_is_refused(function, message, batch_count):
    with pytest.raises(qtf.QtfError, match=message):
        qtf.calibrate(Idiom(function), list(torch.randn(batch_count, 4, 6)), **PLAIN)


@pytest.mark.parametrize("seed", range(12))
def test_a_composition_of_idioms_equals_its_eager_module_or_is_refused(seed):
    generator = random.Random(seed)
    torch.manual_seed(seed)
    harmful = [function for function, _ in REFUSED]
    functions = generator.sample(ROW_WISE, 2) + generator.sample(ROW_MIXING + harmful, seed % 3)
    model = nn.Sequential(*map(Idiom, generator.sample(functions, len(functions)))).eval()
    batches = list(torch.randn(4, 5, 6))
    if set(functions) & set(harmful):
        with pytest.raises(qtf.QtfError):
            qtf.calibrate(model, batches, **PLAIN)
        return
    quantized = qtf.calibrate(model, batches, **PLAIN)
    for row_count in (5, 5, 2, 11):
        x = torch.randn(row_count, 6)
        if row_count != 5 and set(functions) & set(ROW_MIXING):
            with pytest.raises(qtf.QtfError, match="Axis 0 cannot be split"):
                quantized(x)
        else:
            with quantized.model.in_float():
                torch.testing.assert_close(quantized(x), model(x))


@pytest.mark.parametrize("row_count", [1, 2, 5000])
def test_a_batch_axis_is_told_from_rows_that_mix(row_count):
    for function in ROW_WISE + ROW_MIXING:
        signature = Signature(Idiom(function), Call((torch.randn(row_count, 6),), {}))
        assert signature.has_batch_axis == (function in ROW_WISE)
        assert signature.batch_size == (row_count if function in ROW_WISE else 1)


def test_points_are_not_counted_as_samples():
    quantized = qtf.calibrate(Idiom(ROW_MIXING[0]), list(torch.randn(6, 200, 6)), **PLAIN)
    assert quantized.task.describe()["calibration_frames"] == 6


class Timed(nn.Linear):
    def forward(self, x, times):
        return super().forward(x) * (times[:, 1:] - times[:, :1]).float()


def test_float64_is_cast_only_where_float32_is_enough():
    model = Timed(6, 3)
    x = np.random.default_rng(0).normal(size=(400, 6))
    times = np.arange(400.0)[:, None] + [0.0, 0.5]
    quantized = qtf.calibrate(model, list(zip(x[:, None], times[:, None], strict=True)), **PLAIN)
    inputs = torch.tensor(x).float(), torch.tensor(times)
    assert snr(model(*inputs).detach(), quantized(*inputs)) > 30
    times[200:] += 1.7e9
    with pytest.raises(qtf.QtfError, match="float64 precision of 'times'"):
        qtf.calibrate(model, list(zip(x[:, None], times[:, None], strict=True)), **PLAIN)


def test_a_float64_model_is_compared_in_float64():
    model = Idiom(lambda _, hidden: hidden).double()
    x = torch.randn(16, 6, dtype=torch.float64)
    assert snr(model(x).detach(), qtf.calibrate(model, [x], **PLAIN)(x)) > 30
    model.function = lambda _, hidden: (hidden + 1e9) - 1e9
    with pytest.raises(qtf.QtfError, match="float64 precision"):
        qtf.calibrate(model, [x], **PLAIN)


class OptionalInputs(nn.Linear):
    def forward(self, x, lengths=None, y=None, labels=None):
        if lengths is not None:
            x = x * (torch.arange(x.shape[1]) < lengths[:, None])
        output = super().forward(x if y is None else x + y)
        return output if labels is None else nn.functional.cross_entropy(output, labels)


class UnusedInput(nn.Linear):
    def forward(self, x, metadata=None):
        return super().forward(x)


X = torch.randn(2, 3)


@pytest.mark.parametrize(
    ("model_class", "batch", "input_count"),
    [
        (OptionalInputs, (X, torch.tensor([1, 2])), 2),
        (OptionalInputs, (X, torch.tensor([3, 3])), 2),
        (OptionalInputs, {"x": X, "y": X}, 2),
        (OptionalInputs, {"x": X, "labels": torch.tensor([1, 2])}, 1),
        (OptionalInputs, (X, ["a.jpg", "b.jpg"]), 1),
        (UnusedInput, (X, torch.tensor([1, 2])), 1),
    ],
)
def test_an_optional_input_that_changes_the_outputs_is_no_label(model_class, batch, input_count):
    ((call, target),) = read_batches([batch], model_class(3, 3), labelled=False)
    assert len(call.args) + len(call.kwargs) == input_count
    assert (target is None) == (input_count == 2)


def test_changed_code_is_noticed_and_rounding_noise_is_not():
    call = Call((torch.randn(4, 6),), {})
    model = Idiom(lambda _, hidden: hidden.sigmoid())
    record = record_outputs(QuantizedModel(model, call), call)
    edited = copy.deepcopy(model)
    edited.function = lambda _, hidden: 1 / (1 + (-hidden).exp())
    assert matches_record(QuantizedModel(edited, call), call, record)
    edited.function = lambda _, hidden: nn.functional.hardsigmoid(hidden)
    assert not matches_record(QuantizedModel(edited, call), call, record)
