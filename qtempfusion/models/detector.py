"""Q-TempFusion's detector, of which BEVFusion and CenterPoint are configurations."""

import torch
import torch.nn.functional as F
from torch import Tensor

from qtempfusion.models.bev import BevBackbone, Recall
from qtempfusion.models.camera import camera_branch
from qtempfusion.models.config import COARSE_STRIDE, DetectorConfig
from qtempfusion.models.fusion import Fusion
from qtempfusion.models.heads import build_head
from qtempfusion.models.layers import cell_centres, from_tokens, to_tokens
from qtempfusion.models.lidar import lidar_branch
from qtempfusion.sqs.interaction import Interaction
from qtf_calibration.signature import NamedInputs
from qtf_engines.layout import layout

_TOKEN_HEIGHT = 1.0


class FusionDetector(NamedInputs):
    """Takes the inputs of `qtf_engines.layout`, padded or not."""

    token_places: Tensor

    def __init__(self, config: DetectorConfig, *, pretrained: bool = False) -> None:
        super().__init__()
        self.config, spec = config, config.spec
        self.ragged = frozenset(name for name, item in layout(spec).items() if set(item.shape) & set(spec.capacities))
        self.camera = None
        if config.camera and spec.cameras:
            self.camera = camera_branch(config.camera, spec.cameras, pretrained=pretrained)
        self.lidar = lidar_branch(config)
        channels = [part.channels for part in (self.camera, self.lidar, spec.state) if part]
        self.fusion = Fusion(config.fusion, channels, spec.grid.cells) if config.fusion else None
        fused = config.fusion.channels if config.fusion else channels[0]
        self.backbone = BevBackbone(fused, config.bev, config.oversampling)
        self.recall = Recall(config.bev.channels) if spec.state and not config.fusion else None
        self.head = build_head(spec, config.bev.channels, config.bev.head_channels)
        self.interaction = Interaction(config.prior, fused) if config.prior else None
        places = cell_centres(spec.grid.cells // COARSE_STRIDE) * spec.grid.extent
        self.register_buffer("token_places", F.pad(places, (0, 1), value=_TOKEN_HEIGHT), persistent=False)

    def forward(self, **inputs: Tensor) -> dict[str, Tensor]:
        levels = self.camera.encoder(inputs["images"]) if self.camera else {}
        maps = [self.camera(inputs, levels)] if self.camera else []
        maps += [self.lidar(inputs)] if self.lidar else []
        if self.config.spec.state:
            aligned = F.grid_sample(inputs["state"], inputs["warp"], align_corners=False).to(maps[0].dtype)
            # The sensors' maps are channels-last. One that is not would put all that follows in the slower layout.
            maps.append(aligned.contiguous(memory_format=torch.channels_last))
        fused = self.fusion(maps) if self.fusion else maps[0]
        if self.interaction:  # it has no queries of its own, so squares of the grid stand in
            places = self.token_places.expand(len(fused), -1, -1)
            fused = fused + from_tokens(self.interaction(inputs, list(levels.values()), to_tokens(fused), places))
        features = self.backbone(fused)
        features = self.recall(features, maps[-1]) if self.recall else features
        return {**self.head(features), **({"next_state": features} if self.config.spec.state else {})}
