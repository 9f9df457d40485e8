"""Models composed of ordinary idioms either equal their eager module after export, or are refused."""

import random

import pytest
import torch

import qtempfusion as qtf
from idioms import SUPPORTED, UNSUPPORTED, IdiomModel, create_batch
from oracles import snr

MIN_SNR_DB = 25
IDIOMS_PER_MODEL = 4


def export_model(model, output_directory, *, qat=False, **export_options):
    quantized = qtf.calibrate(
        model, [create_batch() for _ in range(8)], val_data=[create_batch() for _ in range(4)], search=False
    )
    if qat:
        quantized = qtf.qat(quantized, steps=2)
    qtf.export(quantized, output_directory, baselines=False, **export_options)
    return qtf.load_runner(output_directory, "cpu")


def assert_matches_eager(model, runner, description):
    for _ in range(3):
        batch = create_batch()
        with torch.no_grad():
            expected = model(**batch)
        actual = runner({name: value.numpy() for name, value in batch.items()}).values()
        snr_values = [snr(*pair) for pair in zip(expected, actual, strict=True)]
        assert all(value > MIN_SNR_DB for value in snr_values), (description, snr_values)


@pytest.mark.parametrize("seed", [0])
def test_composed_idioms_equal_the_eager_module_or_are_refused(seed, tmp_path):
    """Each idiom is in one model, with random neighbors and random options."""
    generator = random.Random(seed)
    torch.manual_seed(seed)
    shuffled = generator.sample(SUPPORTED + UNSUPPORTED, len(SUPPORTED + UNSUPPORTED))
    compositions = [shuffled[start : start + IDIOMS_PER_MODEL] for start in range(0, len(shuffled), IDIOMS_PER_MODEL)]
    refusals = []
    for index, idioms in enumerate(compositions):
        options = {"target": generator.choice(["desktop", "jetpack-5"]), "qat": generator.random() < 0.5}
        model = IdiomModel(idioms).eval()
        try:
            runner = export_model(model, tmp_path / str(index), **options)
        except qtf.QtfError as error:
            refusals.append((idioms, str(error)))
        else:
            assert_matches_eager(model, runner, (idioms, options))
    assert len(refusals) < len(compositions) / 2
    assert [refusal for refusal in refusals if set(refusal[0]).isdisjoint(UNSUPPORTED)] == []
