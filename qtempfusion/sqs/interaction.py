"""SQS's query interaction: a task's queries attend to the nearest Gaussians of a frozen pre-trained model."""

from collections.abc import Mapping, Sequence
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qtempfusion.models.config import PriorConfig
from qtempfusion.models.layers import mlp, silenced
from qtempfusion.sqs.model import SqsModel
from qtf_export.targets import MAX_TOP_K

_KEPT_SHARE = 4
"""Faint Gaussians are dropped. A graph has fixed shapes, so it keeps the most opaque one in this many."""


def _rows(values: Tensor, index: Tensor) -> Tensor:
    """(batch, ..., channels) from (batch, n, channels), by an index of (batch, ...)."""
    return torch.stack([F.embedding(own, table) for own, table in zip(index, values, strict=True)])


class Interaction(nn.Module):
    def __init__(self, config: PriorConfig, width: int) -> None:
        super().__init__()
        self._config, self._extent, own = config, config.sqs.spec.grid.extent, config.sqs.width
        self.frozen = SqsModel(config.sqs).requires_grad_(False).eval()
        if config.shares_encoder:
            del self.frozen.encoder
        self.query_position, self.key_position = mlp(3, width, width), mlp(3, own, own)
        self.query, self.key_value = nn.Linear(width, own), nn.Linear(own, 2 * own)
        self.out = silenced(nn.Linear(own, width))

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.frozen.eval()
        return self

    def forward(self, inputs: Mapping[str, Tensor], levels: Sequence[Tensor], x: Tensor, places: Tensor) -> Tensor:
        """What to add to (batch, n, width) queries at (batch, n, 3) places in the grid's frame."""
        means, features = self._gaussians(inputs, levels)
        own, other = places.detach().unbind(dim=2), means.detach().unbind(dim=2)
        dx, dy, dz = (a[:, :, None] - b[:, None] for a, b in zip(own, other, strict=True))
        nearest = (dx * dx + dy * dy + dz * dz).topk(self._config.neighbours, largest=False).indices
        packed = self.key_value(features + self.key_position(means / self._extent))
        keys, values = _rows(packed, nearest).chunk(2, dim=-1)
        query = self.query(x + self.query_position(places / self._extent))
        weights = ((keys * query[:, :, None]).sum(dim=-1) / keys.shape[-1] ** 0.5).softmax(dim=-1)
        change: Tensor = self.out((values * weights[..., None]).sum(dim=2))
        return change

    def _gaussians(self, inputs: Mapping[str, Tensor], levels: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """The frozen model knows the ego's frame alone, whichever way augmentation has turned the grid."""
        if not self._config.shares_encoder:
            levels = list(self.frozen.encoder(inputs["images"]).values())
        elif self.training:
            levels = [level.detach() for level in levels]
        move = inputs["grid_from_ego"]
        gaussians, features = self.frozen.fit(levels, (inputs["projections"][..., None] * move[:, None, None]).sum(-2))
        kept = gaussians.opacities.topk(min(self._config.sqs.gaussians // _KEPT_SHARE, MAX_TOP_K)).indices
        means = (move[:, None, :3, :3] * _rows(gaussians.means, kept)[:, :, None]).sum(dim=-1) + move[:, None, :3, 3]
        return means, _rows(features, kept)
