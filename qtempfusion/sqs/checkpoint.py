"""An SQS model on disk, and the three ways of using it in another model."""

from dataclasses import dataclass, replace
from pathlib import Path

from torch import Tensor

from qtempfusion.archive import read_archive, under, write_archive
from qtempfusion.errors import QtfError, unknown, validating
from qtempfusion.models.checkpoint import Network, Provenance, load_weights
from qtempfusion.models.config import Config, PriorConfig, SqsConfig, Strict
from qtempfusion.models.image_encoder import ImageEncoder
from qtempfusion.sqs.interaction import Interaction
from qtempfusion.sqs.model import SqsModel

_KIND = "SQS model"
_MODES = "encoder", "shared", "full"


class _Header(Strict):
    config: SqsConfig
    provenance: Provenance


def save_sqs(path: Path, model: SqsModel, provenance: Provenance) -> None:
    header = _Header(config=model.config, provenance=provenance)
    write_archive(path, _KIND, header.model_dump(mode="json"), model.state_dict())


@dataclass(frozen=True)
class Pretraining:
    path: Path
    config: SqsConfig
    provenance: Provenance
    weights: dict[str, Tensor]

    @staticmethod
    def load(path: Path) -> "Pretraining":
        fields, weights = read_archive(path, _KIND)
        with validating(path):
            header = _Header.model_validate(fields)
        return Pretraining(path, header.config, header.provenance, weights)

    def adapted(self, config: Config, mode: str) -> Config:
        """`config`, with the query interaction that `mode` asks for."""
        if mode not in _MODES:
            raise unknown("SQS mode", mode, _MODES)
        own, cameras = self.config.spec.cameras, config.spec.cameras
        if not (own and cameras) or (config.encoder, cameras.height, cameras.width) != (
            self.config.encoder,
            own.height,
            own.width,
        ):
            raise QtfError(f"{self.path} holds another image encoder than this model's. Pre-train with its --preset.")
        if mode == "encoder":
            return config
        spec = replace(config.spec, cameras=replace(cameras, matrices=("projections", "grid_from_ego")))
        return config.changed(spec=spec, prior=PriorConfig(sqs=self.config, shares_encoder=mode == "shared"))

    def load_into(self, model: Network) -> None:
        """Every image encoder gets the backbone and neck, and a frozen model all of its weights."""
        for module in model.modules():
            if isinstance(module, ImageEncoder):
                load_weights(module, under("encoder.", self.weights), self.path)
            elif isinstance(module, Interaction):
                wanted = module.frozen.state_dict()
                load_weights(
                    module.frozen, {key: item for key, item in self.weights.items() if key in wanted}, self.path
                )
