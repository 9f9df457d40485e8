"""The camera-only models that SQS is tried on: a detector after SparseBEV, and occupancy after GaussianFormer."""

from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from qtempfusion.models.config import PYRAMID_STRIDES, QueryConfig
from qtempfusion.models.heads import start_rare
from qtempfusion.models.image_encoder import SumEncoder
from qtempfusion.models.layers import HEAD_SIZE, attend, mlp, silenced
from qtempfusion.sqs.interaction import Interaction
from qtempfusion.sqs.model import GaussianQueries, sample_images
from qtf_calibration.signature import NamedInputs
from qtf_engines.centres import LOG_SIZE, OFFSET, Z, cell_centres
from qtf_engines.proposals import CODE_CHANNELS, COS, SIN, query_cells
from qtf_engines.spec import GridSpec, OccupancyHead, SparseHead

_DENSITY = 8.0
"""At the centre of an opaque Gaussian."""
_POINTS = 8
_PILLAR = 0, 0, 0.9, 1.0, 0.7, 0.5, 0, 1, 0, 0
"""The box code that every query starts with."""
_MARGIN, _LARGEST_LOG_SIZE = 1.0, 3.0


class _QueryModel(NamedInputs):
    def __init__(self, config: QueryConfig, pretrained: bool) -> None:
        super().__init__()
        assert config.spec.cameras
        self.config, size = config, (config.spec.cameras.height, config.spec.cameras.width)
        self.encoder = SumEncoder(config.encoder, size, pretrained=pretrained)
        self.interaction = Interaction(config.prior, config.width) if config.prior else None


class OccupancyModel(_QueryModel):
    """Its outputs are the Gaussians that `qtf_engines.occupancy` splats."""

    def __init__(self, config: QueryConfig, *, pretrained: bool = False) -> None:
        super().__init__(config, pretrained)
        head = config.spec.head
        assert isinstance(head, OccupancyHead)
        assert config.gaussians
        sizes = config.gaussians, config.width, config.layers, config.encoder.channels
        self.decoder = GaussianQueries(config.spec, *sizes, classes=len(head.classes))

    def forward(self, **inputs: Tensor) -> dict[str, Tensor]:
        levels = list(self.encoder(inputs["images"]).values())
        inform = self.interaction and partial(self.interaction, inputs, levels)
        gaussians, _ = self.decoder.fit(levels, inputs["projections"], inform)
        return {
            "means": gaussians.means,
            "whitening": gaussians._replace(scales=1 / gaussians.scales).axes().mT,
            "densities": _DENSITY * gaussians.opacities[..., None] * gaussians.colours,
        }


class SparseDetector(_QueryModel):
    """Each query is a box, in the code of `qtf_engines.proposals`, and a feature."""

    origins: Tensor

    def __init__(self, config: QueryConfig, *, pretrained: bool = False) -> None:
        super().__init__(config, pretrained)
        spec = config.spec
        assert isinstance(spec.head, SparseHead)
        rows, columns = query_cells(spec.head, spec.grid)
        origins = torch.from_numpy(cell_centres(rows, columns, spec.grid)).float()
        self.register_buffer("origins", origins, persistent=False)
        self.boxes = nn.Parameter(torch.tensor(_PILLAR).repeat(spec.head.queries, 1))
        self.feature = nn.Parameter(torch.zeros(config.width))
        self.layers = nn.ModuleList(
            SparseLayer(config.width, config.encoder.channels, len(spec.classes), spec.grid)
            for _ in range(config.layers)
        )

    def forward(self, **inputs: Tensor) -> dict[str, Tensor]:
        """In training, the earlier layers' answers follow the last one's along the queries."""
        levels, batch = list(self.encoder(inputs["images"]).values()), len(inputs["projections"])
        code, x = self.boxes.expand(batch, -1, -1), self.feature.expand(batch, len(self.boxes), -1)
        if self.interaction:
            x = x + self.interaction(inputs, levels, x, self._centres(code))
        answers: list[tuple[Tensor, Tensor]] = []
        for layer in self.layers:
            x, logits, change = layer(x, self._centres(code), code, levels, inputs)
            answers.insert(0, (logits, code + change))
            code = answers[0][1].detach()
        logits, code = map(partial(torch.cat, dim=1), zip(*answers, strict=True)) if self.training else answers[0]
        return {"query_logits": logits, "query_boxes": code}

    def _centres(self, code: Tensor) -> Tensor:
        return torch.cat([self.origins + code[..., OFFSET] * self.config.spec.grid.cell_size, code[..., Z]], dim=-1)


class SparseLayer(nn.Module):
    def __init__(self, width: int, channels: int, classes: int, grid: GridSpec) -> None:
        super().__init__()
        self._extent = grid.extent
        self.embed_place, self.embed_shape = mlp(3, width, width), nn.Linear(CODE_CHANNELS - 2, width)
        self.packed, self.merge = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.locality = silenced(nn.Linear(width, width // HEAD_SIZE))
        self.offsets = silenced(nn.Linear(width, 3 * _POINTS))
        nn.init.uniform_(self.locality.bias, 0, 1)
        nn.init.uniform_(self.offsets.bias, -0.5, 0.5)
        self.weights, self.gate = nn.Linear(width, _POINTS * len(PYRAMID_STRIDES)), nn.Linear(width, channels)
        self.mix, self.feed_forward = mlp(_POINTS * channels, 2 * width, width), mlp(width, 2 * width, width)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(3))
        self.classify, self.refine = mlp(width, width, classes), mlp(width, width, CODE_CHANNELS)
        start_rare(self.classify[-1], classes)
        silenced(self.refine[-1])

    def forward(
        self, x: Tensor, centres: Tensor, code: Tensor, levels: Sequence[Tensor], inputs: Mapping[str, Tensor]
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the features, the classes' logits, and the change of the boxes."""
        x = x + self.embed_place(centres / self._extent) + self.embed_shape(code[..., 2:])
        # Each head of each query chooses how much distance counts against another query.
        dx, dy = (item[:, :, None] - item[:, None] for item in centres.detach()[..., :2].unbind(dim=2))
        bias = -self.locality(x).mT[..., None] * (dx * dx + dy * dy + 1e-6).sqrt()[:, None]
        x = self.norms[0](x + self.merge(attend(self.packed(x), bias)))
        x = self.norms[1](x + self._read(x, centres, code, levels, inputs["projections"]))
        x = self.norms[2](x + self.feed_forward(x))
        return x, self.classify(x).float(), self.refine(x).float()

    def _read(self, x: Tensor, centres: Tensor, code: Tensor, levels: Sequence[Tensor], projections: Tensor) -> Tensor:
        """Samples the images at points that follow the box, and mixes them under a gate that the query sets."""
        size = code[..., None, LOG_SIZE].clamp(max=_LARGEST_LOG_SIZE).exp() + _MARGIN
        along, across, up = (self.offsets(x).float().unflatten(-1, (_POINTS, 3)) * size).unbind(dim=-1)
        length = (code[..., SIN].square() + code[..., COS].square() + 1e-4).sqrt()
        sin, cos = (code[..., SIN] / length)[..., None], (code[..., COS] / length)[..., None]
        points = centres[:, :, None] + torch.stack([along * cos - across * sin, along * sin + across * cos, up], dim=-1)
        samples = sample_images(levels, points.flatten(1, 2), projections).unflatten(1, (-1, _POINTS))
        weights = self.weights(x).unflatten(-1, (_POINTS, -1)).softmax(dim=-1)
        read: Tensor = self.mix(
            ((samples * weights[..., None]).sum(dim=3) * self.gate(x).sigmoid()[:, :, None]).flatten(2)
        )
        return read
