"""Calibration samples come from all of the data, and the test samples from none that calibration or QAT sees."""

import itertools
import tempfile

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import qtempfusion as qtf
from qtempfusion.workflow import batches as batch_reading
from qtempfusion.workflow.module_task import ModuleTask
from qtempfusion.workflow.spool import Spool
from qtf_calibration.objective import Batch
from qtf_calibration.signature import Call

LABELS = torch.arange(2000)
SAMPLES = LABELS[:, None].float().expand(-1, 4)
"""Sorted, and each holds its own index."""


def create_task(data, seed=0, part=None):
    model = nn.Sequential(nn.Linear(4, 2))
    return ModuleTask(model, data, val_data=None, loss=None, metric=None, part=part, frames=None, seed=seed)


def list_indices(batches):
    tensors = (next(iter([*batch.call.args, *batch.call.kwargs.values()])) for batch in batches)
    return [int(row[0]) for tensor in tensors for row in tensor]


@pytest.fixture(params=["npz", "compressed", "tensor", "list", "loader", "shuffled", "generator"])
def create_data(request, tmp_path):
    save = np.savez_compressed if request.param == "compressed" else np.savez
    save(tmp_path / "data.npz", input=SAMPLES.numpy(), labels=LABELS.numpy())
    pairs = list(zip(SAMPLES.split(64), LABELS.split(64), strict=True))
    return lambda: {
        "tensor": SAMPLES,
        "list": pairs,
        "loader": DataLoader(TensorDataset(SAMPLES, LABELS), batch_size=8),
        "shuffled": DataLoader(TensorDataset(SAMPLES, LABELS), batch_size=8, shuffle=True),
        "generator": iter(pairs),
    }.get(request.param, tmp_path / "data.npz")


def test_sorted_data_is_sampled_throughout_and_reproducibly(create_data):
    task = create_task(create_data())
    indices = list_indices(task.calibration)
    assert len(set(indices)) == 128
    assert np.bincount(np.array(indices) // 250, minlength=8).min() >= 5
    for batch in task.calibration:
        assert batch.target is None or batch.target.tolist() == list_indices([batch])
    assert list_indices(create_task(create_data()).calibration) == indices
    assert list_indices(create_task(create_data(), seed=1).calibration) != indices


def test_neither_calibration_nor_qat_sees_the_test_samples(create_data):
    task = create_task(create_data())
    held_out = set(list_indices(task._validation))
    assert len(held_out) == 32
    assert held_out.isdisjoint(list_indices(task.calibration))
    trained = set()
    for batch in task._epochs(0):
        if trained & (indices := set(list_indices([batch]))):
            break
        trained |= indices
    assert trained == set(range(2000)) - held_out


def test_a_submodule_is_sampled_throughout():
    indices = list_indices(create_task(iter(SAMPLES.split(4)), part="0").calibration)
    assert np.bincount(np.array(indices) // 500, minlength=4).min() >= 15


def test_an_endless_generator_is_read_up_to_a_bound_and_then_trains(monkeypatch):
    monkeypatch.setattr(batch_reading, "MAX_STREAMED_BATCHES", 300)
    data = (torch.randn(2, 4) for _ in itertools.count())
    tuned = qtf.qat(qtf.calibrate(nn.Linear(4, 2), data, search=False), steps=3)
    assert tuned.report.scores["QAT"].snr > 25
    assert "32 samples of the data that were held out" in tuned.report.notes[0]


def test_repeated_samples_are_not_called_held_out():
    task = create_task([torch.ones(8, 4)] * 40)
    assert not task.has("test")


def test_a_spool_leaves_no_file_with_a_name(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    spool = Spool(Batch(Call((part,), {})) for part in SAMPLES[:6].split(2))
    assert list_indices([spool[-1], spool[0]]) == [4, 5, 0, 1]
    spool.append(spool[1])
    assert list_indices(spool) == [0, 1, 2, 3, 4, 5, 2, 3]
    assert not list(tmp_path.iterdir())
