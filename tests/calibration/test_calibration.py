import itertools

import pytest
import torch
from torch import nn

import zoo
from qtf_calibration import ranges
from qtf_calibration.amax import amax_state, ranges_from_amax
from qtf_calibration.calibration import Options, calibrate
from qtf_calibration.errors import CalibrationError
from qtf_calibration.folds import split_folds, split_holdout
from qtf_calibration.model import QuantizedModel
from qtf_calibration.objective import Batch, Objective, judge
from qtf_calibration.outliers import best_exponents, check_outliers, initial_ratios, refresh_ratios
from qtf_calibration.search import GridPoint, best_point
from qtf_calibration.sensitivity import fit_budget
from qtf_calibration.signature import Call
from qtf_calibration.statistics import Channels, gather
from qtf_calibration.training import Trainer, fine_tune, lr_for_width

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


def limits(module, batches, **options):
    model = QuantizedModel(module, batches[0].call)
    calibrate(model, batches, Objective(), Options(**zoo.PLAIN | options))
    return {item.units[0].name: float(item.scale * item.top) for item in model.quantizers}


def test_max_min_is_the_largest_input_whatever_the_batching():
    module, samples = zoo.build("residual"), torch.randn(12, 3, 16, 16)
    expected = {}
    for name in ("stem.0", "a.0", "b.0", "last.0", "fc"):
        module.get_submodule(name).register_forward_pre_hook(
            lambda _, args, name=name: expected.update({name: float(args[0].detach().abs().max())})
        )
    module(samples)
    for batches in (zoo.as_batches(samples, 1), zoo.as_batches(samples, 5), zoo.as_batches(samples.flip(0), 12)):
        assert limits(zoo.build("residual"), batches) == pytest.approx(expected, rel=1e-5)


class Table(nn.Module):
    """The bias makes a padded row far larger than any real one."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        self.first.weight.data, self.first.bias.data = torch.eye(4), torch.full((4,), -50.0)

    def forward(self, rows, table):
        return self.second(self.first(rows)).index_select(0, table)


def test_max_min_ignores_padding():
    real = 50 + torch.randn(6, 4)
    batch = Batch(Call((torch.cat([real, torch.zeros(10, 4)]), torch.arange(6)), {}))
    assert limits(Table(), [batch])["second"] == pytest.approx(float((real - 50).abs().max()), rel=1e-4)


@pytest.mark.parametrize("method", ["percentile", "mse"])
def test_other_ranges_clip_a_heavy_tail(method):
    samples = torch.randn(16384, 64)
    samples[0, 0] = 20
    (limit,) = limits(nn.Linear(64, 8), zoo.as_batches(samples, 4096), ranges=method).values()
    assert 3.5 < limit < 12


def test_nan_is_traced_to_its_first_layer():
    module = zoo.build("residual")
    module.a[0].weight.data[0] = torch.nan
    with pytest.raises(CalibrationError, match=r"input of b\.0 holds NaN"):
        limits(module, zoo.batches("residual"))


def test_nan_in_a_late_batch_is_found():
    data = zoo.batches("residual")
    data[-1].call.args[0][0, 0, 0, 0] = torch.nan
    with pytest.raises(CalibrationError, match=r"input of stem\.0 holds NaN"):
        limits(zoo.build("residual"), data)


def test_large_outliers_do_not_mask_smaller_ones():
    peaks = torch.linspace(0.9, 1.1, 100)
    peaks[[5, 50]] = torch.tensor([1000.0, 4.0])
    assert check_outliers(peaks).nonzero().flatten().tolist() == [5, 50]
    assert initial_ratios(peaks)[[0, 5, 50]].tolist() == [1, 64, 4]


def test_the_best_exponent_just_covers_a_channel():
    rows = torch.linspace(-1, 1, 500)[:, None] * torch.tensor([100.0, 400.0, 900.0])
    assert best_exponents(rows, torch.tensor(1.0), 127).tolist() == [0, 2, 3]


def test_three_sigma_gives_powers_of_two_and_halves_the_noise():
    model = QuantizedModel(zoo.build("vit"), zoo.batches("vit")[0].call)
    statistics = {unit: Channels() for unit in model.units}
    gather(model, enumerate(zoo.batches("vit")), Objective(), statistics, total=8, differentiate=True)
    ranges.max_min(model, statistics).apply(model)
    plain = zoo.held_out_snr(model, "vit")
    ranges.three_sigma(model, statistics).apply(model)
    exponents = model.layers[1].quantizer.ratio.log2()
    assert torch.equal(exponents, exponents.round())
    assert (exponents[[3, 40]] >= 4).all()
    assert zoo.held_out_snr(model, "vit") > plain + 3


def test_refreshing_ratios_rescues_a_channel_that_grew():
    module, data = nn.Linear(64, 8), zoo.as_batches(torch.randn(64, 64), 64)
    model = QuantizedModel(module, data[0].call)
    calibrate(model, data, Objective(), Options(**zoo.PLAIN))
    x = torch.randn(64, 64)
    x[:, 7] *= 10
    before = (model(x) - module(x)).norm()
    refresh_ratios(model.quantizers[0], x)
    assert (model.quantizers[0].ratio > 1).nonzero().flatten().tolist() == [7]
    assert (model(x) - module(x)).norm() < before / 5


@pytest.mark.parametrize(
    ("name", "gain"), [("vit", 12), ("concat", 12), ("swin", 0.5), ("residual", 1), ("convolutions", 0), ("encoder", 0)]
)
def test_the_default_beats_max_min_on_new_data(name, gain):
    assert (
        zoo.held_out_snr(zoo.calibrated(name), name) > zoo.held_out_snr(zoo.calibrated(name, **zoo.PLAIN), name) + gain
    )


def test_compensated_rounding_uses_correlated_inputs():
    module, mixing = nn.Linear(96, 32), torch.randn(6, 96)
    data, new = (zoo.as_batches(torch.randn(512, 6) @ mixing, 64) for _ in range(2))
    scores = []
    for rounding in (False, True):
        model = QuantizedModel(module, data[0].call, bits=6)
        calibrate(model, data, Objective(), Options(rounding=rounding, outliers=False, float_budget=0))
        weight, _ = model.layers[0].quantized_parameters()
        scores.append(
            sum(float((b.call.args[0] @ (weight[0, ..., 0] - module.weight.data).T).square().sum()) for b in new)
        )
    assert scores[1] < scores[0] / 3


def test_the_search_records_every_point_with_its_loss():
    data = [batch._replace(target=torch.zeros(4, dtype=torch.long)) for batch in zoo.batches("residual")]
    model = QuantizedModel(zoo.build("residual"), data[0].call, bits=4)
    findings, _ = calibrate(model, data, Objective(nn.functional.cross_entropy), Options())
    assert findings.grid[0][:2] == (1, 1)
    assert len({point.snr for point in findings.grid}) == len({point.loss for point in findings.grid}) == 18
    assert findings.clips[0] < 1
    assert sum(findings.harm.values()) == pytest.approx(1)


def test_the_loss_decides_only_among_quiet_points():
    points = [GridPoint(1, 1, 30.0, 2.0), GridPoint(0.9, 1, 30.2, 1.9), GridPoint(0.5, 1, 20.0, 1.0)]
    assert best_point(points) == points[1]
    assert best_point([point._replace(loss=None) for point in points])[:2] == (1, 1)


def test_the_noisiest_layer_is_ranked_first():
    module = nn.Sequential(*(nn.Linear(32, 32, bias=False) for _ in range(4)))
    module[1].weight.data[0] *= 200
    module[2].weight.data[:, 0] /= 200
    data = zoo.as_batches(torch.randn(64, 32), 8)
    model = QuantizedModel(module, data[0].call)
    findings, _ = calibrate(model, data, Objective(), Options(outliers=False, float_budget=0.3))
    assert next(iter(findings.harm)) == "2"
    assert [layer.name for layer in model.layers if layer.kept_float] == ["2"]


@pytest.mark.parametrize("needed", [set(), {0}, {1, 4}, {0, 1, 2, 3, 4, 5}, {5}])
def test_a_budget_floats_only_the_layers_that_it_needs(needed):
    layers = QuantizedModel(nn.Sequential(*(nn.Linear(2, 2) for _ in range(6))), Call((torch.ones(1, 2),), {})).layers
    fit_budget(layers, lambda: all(layers[index].kept_float for index in needed))
    assert {index for index, layer in enumerate(layers) if layer.kept_float} == needed


def test_distillation_recovers_accuracy_at_four_bits():
    model = zoo.calibrated("residual", bits=4, **zoo.PLAIN)
    before = zoo.held_out_snr(model, "residual")
    data = itertools.cycle([judge(model, batch) for batch in zoo.batches("residual", count=32, seed=5)])
    fine_tune(Trainer(model, Objective(), 150, lr_for_width(2e-4, 4)), data)
    assert zoo.held_out_snr(model, "residual") > before + 3
    assert not any(item.requires_grad for item in model.parameters())


def test_amax_state_is_for_the_unfolded_model_and_comes_back_the_same():
    model, module = zoo.calibrated("residual", **zoo.PLAIN), zoo.build("residual")
    state = amax_state(model)
    torch.testing.assert_close(state["a.0._weight_quantizer._amax"], module.a[0].weight.abs().amax((1, 2, 3), True))
    assert state["a.0._input_quantizer._amax"].shape == ()
    state = {key: value * 0.8 for key, value in state.items()}
    modelopt = {key.replace("._input", ".input").replace("._weight", ".weight"): value for key, value in state.items()}
    start = {"amax": ranges_from_amax(model, modelopt)}
    calibrate(model, zoo.batches("residual"), Objective(), Options(search=False), start=start)
    torch.testing.assert_close(amax_state(model), state)
    with pytest.raises(CalibrationError, match="No _amax entry"):
        ranges_from_amax(model, {"other._input_quantizer._amax": torch.ones(())})


@pytest.mark.parametrize("seed", range(6))
def test_a_few_trial_samples_cannot_talk_it_into_clipping(seed):
    torch.manual_seed(seed)
    module, data = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 4)), zoo.as_batches(torch.randn(16, 8), 1)
    findings, _ = calibrate(QuantizedModel(module, data[0].call), data, Objective(), Options())
    assert findings.clips == (1, 1)
    assert findings.checks[findings.method] >= findings.checks["max-min"]


def test_a_tensor_is_clipped_where_its_peaks_do_not_reach_the_output():
    class FirstToken(nn.Linear):
        def forward(self, x):
            return super().forward(x)[:, 0]

    class Both(nn.Module):
        """One ratio for all would have to clip the second layer's input too."""

        def __init__(self):
            super().__init__()
            self.first, self.second = FirstToken(32, 32), nn.Linear(32, 8)

        def forward(self, x):
            return self.second((3 * self.first(x)).tanh())

    module, samples = Both(), torch.randn(256, 5, 32) * torch.tensor([1.0, 3, 3, 3, 3])[:, None]
    data = zoo.as_batches(samples, 16)
    model = QuantizedModel(module, data[0].call, bits=6)
    findings, _ = calibrate(model, data, Objective(), Options(outliers=False, float_budget=0))
    assert findings.tightened
    assert findings.trials["a ratio per tensor"] > max(point.snr for point in findings.grid) + 2


@pytest.mark.parametrize("seed", [0, 4])
def test_the_search_is_not_worse_on_new_data_than_no_search(seed):
    torch.manual_seed(seed)
    module = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 8))
    batches = zoo.as_batches(torch.cat([4 * torch.randn(16, 32) for _ in range(8)]), 16)
    test_batches = zoo.as_batches(4 * torch.randn(2048, 32), 2048)
    model = QuantizedModel(module, batches[0].call)
    snrs = {}
    for search in (False, True):
        calibrate(model, batches, Objective(), Options(search=search))
        snrs[search] = Objective().score(model, test_batches).snr
    assert snrs[True] > snrs[False] - 1.5


@pytest.mark.parametrize("batch_count", [1, 2, 8])
def test_no_search_rejects_a_method_that_is_worse_than_max_min(monkeypatch, batch_count):
    def clip_heavily(model, statistics):
        windows = ranges.max_min(model, statistics).windows
        return ranges.Ranges({quantizer: window.scaled(0.1) for quantizer, window in windows.items()})

    monkeypatch.setattr(ranges, "balanced", clip_heavily)
    batches = zoo.batches("residual", count=batch_count)
    model = QuantizedModel(zoo.build("residual"), batches[0].call)
    findings, _ = calibrate(model, batches, Objective(), Options(search=False))
    assert findings.method in ("max-min", "3-sigma")
    assert zoo.held_out_snr(model, "residual") > 35


def test_held_out_batches_are_spread_over_the_data():
    folds = split_folds(64)
    assert sorted(itertools.chain(*folds)) == list(range(64))
    for fold in folds:
        assert {index // 8 for index in fold} == set(range(8))
        assert len({index % 4 for index in fold}) == 4
    holdout, rest = split_holdout(32, 4)
    assert sorted(holdout + rest) == list(range(32))
    assert len({index // 8 for index in holdout}) >= 3
