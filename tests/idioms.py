"""Idioms of ordinary model code, and helpers that build and run models of them.

Each idiom maps `x` (1, 8, 16) and int32 `indices` (1, 8) to a tensor shaped like `x`.
"""

import onnx_ir as ir
import torch
import torch.nn.functional as F
from torch import nn

from qtf_calibration.calibration import Options, calibrate
from qtf_calibration.model import QuantizedModel
from qtf_calibration.objective import Batch, Objective
from qtf_calibration.signature import Call
from qtf_engines.onnx_session import OnnxSession


def add_to_slice(x, indices):
    x[..., :2] += indices[..., None] / 8
    return x


def assign_strided_slice(x, indices):
    x[:, 1::2] = x[:, ::2].tanh()
    x[..., 0] = 1
    return x


def assign_integers(x, indices):
    x[..., :2] = indices[..., None] // 4
    return x


def fill_empty_tensor(x, indices):
    result = torch.empty_like(x)
    result[..., :8] = x[..., 8:]
    result[..., 8:] = x[..., :8]
    return result


def modify_views(x, indices):
    first, _ = x.chunk(2, -1)
    x.mT[:, :3].sigmoid_()
    return x + first.mean(-1, keepdim=True)


def fill_diagonals(x, indices):
    x[0].diagonal(2).zero_()
    square = x[0, :, 8:].clone()
    square.fill_diagonal_(1)
    return x + square.repeat(1, 2)


def assign_by_mask(x, indices):
    x[indices > 5] = 0
    return x


def index_with_int32(x, indices):
    return x[0][indices - 8] + x[0, indices, torch.arange(8)][..., None]


def assign_with_int32(x, indices):
    x[0, torch.arange(8, dtype=torch.int32), indices[0]] = 1.0
    return x


def gather_with_int32(x, indices):
    gathered = x.gather(1, indices[..., None].expand_as(x))
    return gathered + x.index_select(1, indices[0]) + F.embedding(indices, x[0])


def divide_integers(x, indices):
    signed = indices - 4
    floored = torch.div(signed, 3, rounding_mode="floor")
    truncated = torch.div(signed, -3, rounding_mode="trunc")
    return x + (floored + 2 * truncated + signed // -2 + signed % 3)[..., None] / 4


def slice_argsort(x, indices):
    scores = x.repeat(1, 1, 256) + torch.linspace(0, 1, 4096)
    return x + scores.gather(2, scores.argsort(-1, descending=True)[..., :16])


def slice_end_of_sort(x, indices):
    scores = x.repeat(1, 1, 256) + torch.linspace(0, 1, 4096)
    return x + scores.sort(dim=-1, stable=True).values[..., -16:]


def slice_after_reordering(x, indices):
    scores = x.flatten().repeat(32) + torch.linspace(0, 1, 4096)
    return x + scores[scores.argsort().flip(0)][:16]


def subtract_median(x, indices):
    return x - x.median(-1, keepdim=True).values + x.kthvalue(3, 1).values


def apply_mish(x, indices):
    return F.mish(3 * x)


def replace_nonfinite(x, indices):
    codes = (indices[..., None] - 1) / (indices[..., None] > 2)
    return x + torch.nan_to_num(codes, 1, 2, -3) / 4 + codes.isinf() + 2 * codes.isneginf() - codes.isfinite().float()


def apply_step_functions(x, indices):
    return x + (x + 100) // 64 + torch.heaviside(x + 50, torch.tensor(0.0))


def discard_nan_branch(x, indices):
    is_valid = indices[..., None] > 3
    return x + torch.where(is_valid, (x + torch.where(is_valid, 20, -20)).sqrt(), 0) / 4


def read_data_attribute(x, indices):
    return x + x.data.flip(1)


def measure_distances(x, indices):
    return torch.hypot(x, x + 1) - torch.cdist(x, x.flip(2)).mean(-1, keepdim=True) / 4


def pad_circularly(x, indices):
    return F.pad(x[None], (2, 1, 1, 0), mode="circular")[0, :, :8, :16]


def attend_with_boolean_mask(x, indices):
    mask = indices[:, :, None] > indices[:, None]
    return x + F.scaled_dot_product_attention(x[None], x[None], x[None], mask)[0]


def attend_with_additive_mask(x, indices):
    mask = torch.where(indices[:, :, None] > indices[:, None], 0.0, -torch.inf)
    return x + F.scaled_dot_product_attention(x[None], x[None], x[None], mask)[0]


def attend_without_heads(x, indices):
    return x + F.scaled_dot_product_attention(x, x, x, indices[:, :, None] > indices[:, None])


def divide_by_range(x, indices):
    return 4 * x / (x.amax() - x.amin())


def subtract_near_values(x, indices):
    origin = 1500 + 10 * indices[..., None]
    return (x + origin) - origin


def pool_with_dilation(x, indices):
    return F.max_pool2d(F.pad(x[None], (2, 2, 2, 2)), 3, 1, dilation=2)[0]


def accumulate_maximum(x, indices):
    return x.cummax(1).values


class RepeatedLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(16, 16)

    def forward(self, x, indices):
        return self.layer(x) + self.layer(x).relu() + F.linear(x, self.layer.weight)


class StateInAttribute(nn.Module):
    def __init__(self):
        super().__init__()
        self.previous = torch.zeros(1, 8, 16)

    def forward(self, x, indices):
        result = x + self.previous
        self.previous = x.detach().clone()
        return result


SUPPORTED = [
    add_to_slice,
    assign_strided_slice,
    assign_integers,
    fill_empty_tensor,
    modify_views,
    fill_diagonals,
    assign_by_mask,
    index_with_int32,
    assign_with_int32,
    gather_with_int32,
    divide_integers,
    slice_argsort,
    slice_end_of_sort,
    slice_after_reordering,
    subtract_median,
    apply_mish,
    replace_nonfinite,
    apply_step_functions,
    discard_nan_branch,
    read_data_attribute,
    measure_distances,
    pad_circularly,
    attend_with_boolean_mask,
    attend_with_additive_mask,
    attend_without_heads,
    divide_by_range,
    subtract_near_values,
    RepeatedLayer,
]
UNSUPPORTED = [pool_with_dilation, accumulate_maximum, StateInAttribute]


class IdiomModel(nn.Module):
    """A linear layer, then `idioms` in order. It returns each one's result, and a last linear layer's."""

    def __init__(self, idioms):
        super().__init__()
        self.first = nn.Linear(16, 16)
        self.last = nn.Linear(16, 16)
        self.idioms = [idiom() if isinstance(idiom, type) else idiom for idiom in idioms]
        self.children_of_idioms = nn.ModuleList(item for item in self.idioms if isinstance(item, nn.Module))

    def forward(self, x, indices):
        results = [self.first(x)]
        for idiom in self.idioms:
            results.append(idiom(results[-1].clone(), indices))
        return (*results[1:], self.last(results[-1]))


class ParallelIdioms(nn.Module):
    """Applies each function to the output of one linear layer."""

    def __init__(self, *functions):
        super().__init__()
        self.layer = nn.Linear(16, 16)
        self.functions = functions

    def forward(self, x, indices):
        x = self.layer(x)
        return tuple(function(x.clone(), indices) for function in self.functions)


def capture_model(model, batch, **options):
    return QuantizedModel(model.eval(), Call((), batch), **options)


def calibrate_model(model, batch, **options):
    quantized = capture_model(model, batch, **options)
    calibrate(quantized, [Batch(Call((), batch))], Objective(), Options(search=False, float_budget=0))
    return quantized


def to_arrays(batch):
    return {name: value.numpy() for name, value in batch.items()}


def run_graph(graph, batch):
    return list(OnnxSession(ir.to_proto(graph).SerializeToString())(to_arrays(batch)).values())


def create_batch():
    return {"x": torch.randn(1, 8, 16), "indices": torch.randperm(8, dtype=torch.int32)[None]}
