"""The SQS model: an image encoder, learnable Gaussian queries, and the decoder that fits them to a frame."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qtempfusion.models.config import PYRAMID_STRIDES, SqsConfig
from qtempfusion.models.image_encoder import SumEncoder
from qtempfusion.models.layers import mlp, silenced
from qtempfusion.models.lidar import SparseConv
from qtempfusion.sqs.anchors import SHAPE, cell_size, scatter_queries, to_gaussians
from qtempfusion.sqs.gaussians import NEAR, Gaussians
from qtf_engines.layout import SUBMANIFOLD_TAPS
from qtf_engines.spec import Spec

_POINTS = 4
_REACH = 2.0
"""Of the sampling points, in standard deviations."""
_LARGEST_STEP = 1.5
"""Of one layer's offset, in cells."""
_ATTRIBUTE_GAIN = 4.0


def sample_images(levels: Sequence[Tensor], points: Tensor, projections: Tensor) -> Tensor:
    """(batch, n, levels, channels): each level's feature where a point is seen, or zeros.

    `points` is (batch, n, 3). `projections` is (batch, cameras, 3, 4), into images whose edges are -1 and 1. Of two
    cameras that see a point, the one that has it nearer its middle column is taken.
    """
    batch, cameras = projections.shape[:2]
    projected = (projections[:, :, None, :, :3] * points[:, None, :, None]).sum(dim=-1) + projections[:, :, None, :, 3]
    places = projected[..., :2] / projected[..., 2:].clamp(min=NEAR)
    seen = (projected[..., 2] > NEAR) & (places.abs().amax(dim=-1) < 1)
    off_centre, camera = places[..., 0].abs().masked_fill(~seen, 2).min(dim=1)
    x, y = places.gather(1, camera[:, None, :, None].expand(-1, 1, -1, 2))[:, 0].unbind(dim=-1)
    samples = []
    for level in levels:  # with the cameras one above another, a point is sampled once and not in each
        stacked, edge = level.unflatten(0, (batch, cameras)).transpose(1, 2).flatten(2, 3), 1 - 1 / level.shape[2]
        grid = torch.stack([x, (y.clamp(-edge, edge) + 2 * camera + 1) / cameras - 1], dim=-1)
        samples.append(
            F.grid_sample(stacked.float(), grid[:, None], padding_mode="border", align_corners=False)[:, :, 0].mT
        )
    return torch.stack(samples, dim=2) * (off_centre < 2)[..., None, None]


class DeformableAttention(nn.Module):
    """Each query reads the images at a few points inside its own Gaussian."""

    def __init__(self, width: int, channels: int) -> None:
        super().__init__()
        self.offsets, self.weights = nn.Linear(width, 3 * _POINTS), nn.Linear(width, _POINTS * len(PYRAMID_STRIDES))
        self.out = nn.Linear(channels, width)

    def forward(self, queries: Tensor, gaussians: Gaussians, levels: Sequence[Tensor], projections: Tensor) -> Tensor:
        offsets = _REACH * self.offsets(queries).float().tanh().unflatten(-1, (_POINTS, 1, 3))
        # Written as sums, which stay in fp32 under autocast.
        points = gaussians.means[:, :, None] + (gaussians.axes()[:, :, None] * offsets).sum(dim=-1)
        samples = sample_images(levels, points.flatten(1, 2), projections).unflatten(1, (-1, _POINTS)).flatten(2, 3)
        read: Tensor = self.out((samples * self.weights(queries).softmax(dim=-1)[..., None]).sum(dim=2))
        return read


class DecoderLayer(nn.Module):
    def __init__(self, width: int, channels: int, anchor_size: int) -> None:
        super().__init__()
        self.embed = mlp(anchor_size, width, width)
        self.convolve = SparseConv(width, width, SUBMANIFOLD_TAPS)
        self.attend = DeformableAttention(width, channels)
        self.feed_forward = mlp(width, 2 * width, width)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(3))
        self.refine = mlp(width, width, anchor_size)
        silenced(self.refine[-1])

    def forward(
        self,
        x: Tensor,
        anchors: Tensor,
        gaussians: Gaussians,
        table: Tensor,
        levels: Sequence[Tensor],
        projections: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """Returns the features, and the refinement of the anchors."""
        position = self.embed(anchors)
        x = self.norms[0](x + torch.stack([self.convolve(rows, table) for rows in x + position]))
        x = self.norms[1](x + self.attend(x + position, gaussians, levels, projections))
        x = self.norms[2](x + self.feed_forward(x))
        return x, self.refine(x + position).float()


class GaussianQueries(nn.Module):
    """Learnable Gaussians, and the layers that fit them to a frame's image features."""

    places: Tensor
    neighbours: Tensor
    """Of the cells that the queries start in. They are fixed, so that the graph needs no table from its own data."""
    step: Tensor

    def __init__(self, spec: Spec, count: int, width: int, layers: int, channels: int, classes: int = 0) -> None:
        """With `classes`, each has their probabilities in place of a colour."""
        super().__init__()
        self._to_gaussians, size = partial(to_gaussians, spec=spec, semantic=bool(classes)), sum(SHAPE) + (classes or 3)
        places, neighbours = scatter_queries(count)
        self.register_buffer("places", places)
        self.register_buffer("neighbours", neighbours)
        self.register_buffer("step", _LARGEST_STEP * cell_size(count), persistent=False)
        self.anchors = nn.Parameter(torch.zeros(count, size))
        """As changes to `places` and to neutral attributes."""
        self.features = nn.Parameter(torch.zeros(count, width))
        self.layers = nn.ModuleList(DecoderLayer(width, channels, size) for _ in range(layers))

    def fit(
        self, levels: Sequence[Tensor], projections: Tensor, inform: Callable[[Tensor, Tensor], Tensor] | None = None
    ) -> tuple[Gaussians, Tensor]:
        """The Gaussians and their features. `inform` gives an addition to the features, from them and their places."""
        x = self.features.expand(len(projections), -1, -1)
        anchors = (self.anchors + F.pad(self.places, (0, self.anchors.shape[1] - 3))).expand(len(x), -1, -1)
        if inform:
            x = x + inform(x, self._to_gaussians(anchors).means)
        for layer in self.layers:
            x, change = layer(x, anchors, self._to_gaussians(anchors), self.neighbours, levels, projections)
            # The place moves by an offset, and the other attributes are replaced.
            moved = anchors[..., :3] + self.step * change[..., :3].tanh()
            anchors = torch.cat([moved, _ATTRIBUTE_GAIN * change[..., 3:]], dim=-1)
        return self._to_gaussians(anchors), x


class SqsModel(GaussianQueries):
    def __init__(self, config: SqsConfig, *, pretrained: bool = False) -> None:
        assert config.spec.cameras
        size = config.spec.cameras.height, config.spec.cameras.width
        encoder = SumEncoder(config.encoder, size, pretrained=pretrained)
        super().__init__(config.spec, config.gaussians, config.width, config.layers, config.encoder.channels)
        self.config, self.encoder = config, encoder
        self._modules["layers"] = self._modules.pop("layers")  # a stored optimizer numbers the parameters in this order
        self.background = nn.Parameter(torch.zeros(3))

    def forward(self, images: Tensor, projections: Tensor) -> dict[str, Tensor]:
        """The fields of `Gaussians` and the `background` colour, for a batch of frames."""
        gaussians, _ = self.fit(list(self.encoder(images).values()), projections)
        return gaussians._asdict() | {"background": self.background.sigmoid()}
