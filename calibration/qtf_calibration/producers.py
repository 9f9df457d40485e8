"""Which constants earlier in the graph can take over a per-channel ratio and shift, so that they cost nothing."""

import math
from typing import NamedTuple

from torch import fx

from qtf_calibration.nodes import arguments, constant, kind, layer_at, shape, source

_RESHAPES = {"reshape", "squeeze", "unsqueeze", "flatten", "unflatten"}
_POOLS = {"max_pool1d": 1, "max_pool2d": 2, "max_pool3d": 3, "upsample_nearest2d": 2}
_KEEP_ZERO_ONLY = {"relu", "leaky_relu"}


class Producer(NamedTuple):
    node: fx.Node
    """A `Layer` or a LayerNorm."""
    channels: slice
    """Of the tensor that was asked about."""


def find_producers(node: fx.Node, axis: int, *, shifted: bool, start: int = 0) -> list[Producer] | None:
    """Who makes each channel of `node`, if scaling (and shifting) them there changes nothing else on the way.

    The readers of `node` itself are the caller's concern.
    """
    own = [Producer(node, slice(start, start + shape(node)[axis]))]
    if layer := layer_at(node):
        return own if layer.operation.axis == axis and not layer.operation.transposed else None
    if kind(node) == "layer_norm":
        given = arguments(node)
        affine = constant(given["weight"]) is not None and constant(given["bias"]) is not None
        return own if affine and axis == -1 and len(given["normalized_shape"]) == 1 else None
    if kind(node) == "cat" and arguments(node)["dim"] % len(shape(node)) == axis % len(shape(node)):
        parts, earlier = list(arguments(node)["tensors"]), axis
    elif (found := earlier_axis(node, axis, shifted=shifted)) is not None:
        parts, earlier = [source(node)], found
    else:
        return None
    producers = []
    for part in parts:
        private = len(part.users) == 1 and parts.count(part) == 1 and len(shape(part)) >= -earlier
        more = find_producers(part, earlier, shifted=shifted, start=start) if private else None
        if more is None:
            return None
        producers += more
        start += shape(part)[earlier]
    return producers


def earlier_axis(node: fx.Node, axis: int, *, shifted: bool) -> int | None:
    """Where the channels were before `node`, if it treats each alone and commutes with the ratio (and shift)."""
    name = kind(node)
    if name in _KEEP_ZERO_ONLY:
        return None if shifted else axis
    if name in _POOLS:
        return axis if axis < -_POOLS[name] else None
    if name in _RESHAPES:
        before, after = shape(source(node)), shape(node)
        same = (i for i in range(-len(before), 0) if math.prod(before[i:]) == math.prod(after[axis:]))
        return next((i for i in same if before[i] == after[axis]), None)
    if name not in ("permute", "transpose", "roll", "pad"):
        return None
    given, rank = arguments(node), len(shape(node))
    if name == "permute":
        return int(given["dims"][axis] % rank - rank)
    if name == "transpose":
        first, second = given["dim0"] % rank - rank, given["dim1"] % rank - rank
        return int({first: second, second: first}.get(axis, axis))
    if name == "roll":
        return axis if given["dims"] and all(dim % rank - rank != axis for dim in given["dims"]) else None
    adds_zeros = any(given["pad"]) and given["mode"] == "constant"
    pads_channels = any(given["pad"][-2 - 2 * axis : -2 * axis])
    return None if pads_channels or (adds_zeros and (shifted or given["value"])) else axis
