"""The heads. Each turns the backbone's map into the outputs that `qtf_engines.decoding` reads."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qtempfusion.models.layers import HEAD_SIZE, conv_unit, linear_unit, mlp
from qtf_engines.centres import BOX_CHANNELS
from qtf_engines.spec import CentreHead, QueryHead, Spec, TaskHeads

_RARE_OBJECT_LOGIT = -5.0
_CODE = {"offset": 2, "z": 1, "size": 3, "yaw": 2, "velocity": 2}
"""The branches that make up `qtf_engines.proposals`' box code."""


def start_rare(layer: nn.Module, classes: int) -> None:
    nn.init.constant_(layer.get_parameter("bias")[:classes], _RARE_OBJECT_LOGIT)


def _dense_branch(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(conv_unit(inputs, hidden), nn.Conv2d(hidden, outputs, 3, padding=1))


class Centres(nn.Module):
    """Per cell: a logit per class, a box as `qtf_engines.centres` lays it out, and a logit per attribute."""

    def __init__(self, spec: Spec, inputs: int, hidden: int) -> None:
        super().__init__()
        self._widths = {"heatmap": len(spec.classes), "boxes": BOX_CHANNELS, "attributes": len(spec.attribute_names)}
        self.hidden = conv_unit(inputs, hidden)
        self.out = nn.Conv2d(hidden, sum(self._widths.values()), 1)
        start_rare(self.out, len(spec.classes))

    def forward(self, features: Tensor) -> dict[str, Tensor]:
        maps = self.out(self.hidden(features)).split(list(self._widths.values()), dim=1)
        return dict(zip(self._widths, maps, strict=True))


class Tasks(nn.Module):
    """CenterPoint's. Per cell: a logit per class, and a box per task."""

    def __init__(self, head: TaskHeads, inputs: int, hidden: int) -> None:
        super().__init__()
        self.classes = nn.ModuleList(_dense_branch(inputs, hidden, size) for size in head.sizes)
        self.boxes = nn.ModuleList(
            nn.ModuleDict({name: _dense_branch(inputs, hidden, width) for name, width in _CODE.items()})
            for _ in head.sizes
        )
        for task, size in enumerate(head.sizes):
            start_rare(self.classes.get_submodule(f"{task}.1"), size)

    def forward(self, features: Tensor) -> dict[str, Tensor]:
        return {
            "heatmap": torch.cat([branch(features) for branch in self.classes], dim=1),
            "boxes": torch.cat([branch(features) for task in self.boxes for branch in task.children()], dim=1),
        }


class Queries(nn.Module):
    """TransFusion's. The heatmap's highest peaks become queries, which one decoder layer refines into boxes."""

    positions: Tensor
    interior: Tensor
    crowded: Tensor

    def __init__(self, spec: Spec, head: QueryHead, width: int, hidden: int) -> None:
        super().__init__()
        self._count, classes, cells = head.queries, len(spec.classes), spec.grid.cells
        self.heatmap = _dense_branch(width, width, classes)
        self.class_embedding = nn.Embedding(classes, width)
        self.query_position, self.key_position = (
            nn.Sequential(linear_unit(2, width, bias=True), nn.Linear(width, width)) for _ in range(2)
        )
        self.self_attention, self.cross_attention = (
            nn.MultiheadAttention(width, width // HEAD_SIZE, batch_first=True) for _ in range(2)
        )
        self.feed_forward = mlp(width, 2 * width, width)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(3))
        self.branches = nn.ModuleDict(
            {
                name: nn.Sequential(linear_unit(width, hidden), nn.Linear(hidden, size))
                for name, size in (_CODE | {"classes": classes}).items()
            }
        )
        for layer in (self.heatmap[1], self.branches.get_submodule("classes.1")):
            start_rare(layer, classes)
        centres = torch.arange(cells) + 0.5
        constants = {
            "positions": torch.cartesian_prod(centres, centres).flip(1),
            "interior": F.pad(torch.ones(cells - 2, cells - 2), (1, 1, 1, 1)),
            "crowded": torch.tensor([float(name in head.crowded) for name in spec.class_names]).view(-1, 1, 1),
        }
        for name, value in constants.items():
            self.register_buffer(name, value, persistent=False)

    def forward(self, features: Tensor) -> dict[str, Tensor]:
        heatmap = self.heatmap(features)
        scores = heatmap.float().sigmoid()
        competing = torch.where(
            scores == F.max_pool2d(scores, 3, 1, 1), self.interior.maximum(self.crowded), self.crowded
        )
        scores, queries = (scores * competing).flatten(1).topk(self._count)
        labels = torch.div(queries, len(self.positions), rounding_mode="trunc")
        cells, keys = queries - labels * len(self.positions), features.flatten(2).mT
        x = keys.gather(1, cells[..., None].expand(-1, -1, keys.shape[2])) + self.class_embedding(labels)
        # Embedding every cell makes both embeddings constants of the graph, with no coordinate to round.
        x = self._decode(x, F.embedding(cells, self.query_position(self.positions)), keys)
        out = {name: branch(x.flatten(0, 1)).unflatten(0, x.shape[:2]) for name, branch in self.branches.items()}
        return {
            "heatmap": heatmap,
            "queries": queries.int(),
            "query_scores": scores,
            "query_logits": out.pop("classes"),
            "query_boxes": torch.cat(list(out.values()), dim=2),
        }

    def _decode(self, x: Tensor, position: Tensor, keys: Tensor) -> Tensor:
        placed, keys = x + position, keys + self.key_position(self.positions)
        x = self.norms[0](x + self.self_attention(placed, placed, placed, need_weights=False)[0])
        x = self.norms[1](x + self.cross_attention(x + position, keys, keys, need_weights=False)[0])
        refined: Tensor = self.norms[2](x + self.feed_forward(x))
        return refined


def build_head(spec: Spec, inputs: int, hidden: int) -> nn.Module:
    match spec.head:
        case CentreHead():
            return Centres(spec, inputs, hidden)
        case TaskHeads() as head:
            return Tasks(head, inputs, hidden)
        case QueryHead() as head:
            return Queries(spec, head, inputs, hidden)
    raise AssertionError(spec.head)
