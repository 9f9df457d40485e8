"""A model on disk: its weights, its configuration and what it was trained on."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from qtempfusion.archive import read_archive, write_archive
from qtempfusion.data.dataroot import Dataroot, Scene
from qtempfusion.errors import QtfError, validating
from qtempfusion.models.config import Config, DetectorConfig, Strict
from qtempfusion.models.detector import FusionDetector
from qtempfusion.models.queries import OccupancyModel, SparseDetector

BUILT_IN = Path(__file__).with_name("tiny.safetensors")
TINY = "tiny"
"""The name by which users give `BUILT_IN`."""
_KIND = "checkpoint"
_CURVE_POINTS = 100

Network = FusionDetector | SparseDetector | OccupancyModel


def build_network(config: Config, *, pretrained: bool = False) -> Network:
    """With `pretrained`, the image backbone has timm's weights."""
    if isinstance(config, DetectorConfig):
        return FusionDetector(config, pretrained=pretrained)
    return (OccupancyModel if config.gaussians else SparseDetector)(config, pretrained=pretrained)


class Provenance(Strict):
    steps: int = 0
    simulated: bool = False
    scenes: tuple[str, ...] = ()
    """Tokens of the scenes that it was trained on, which can give it no held-out score."""
    splits: tuple[str, ...] = ()
    """Official nuScenes splits that it was trained on, where the tokens are not known."""
    origin: str | None = None
    """The architecture that it was imported from."""
    losses: tuple[float, ...] = ()
    """Of its last training: the means over up to a hundred equal spans."""

    def with_curve(self, losses: Sequence[float]) -> "Provenance":
        spans = np.array_split(np.array(losses), min(len(losses), _CURVE_POINTS)) if losses else []
        return self.changed(losses=[span.mean() for span in spans])

    def joined(self, other: "Provenance") -> "Provenance":
        """For a model with weights from both."""
        scenes, splits = (
            tuple(dict.fromkeys(getattr(self, key) + getattr(other, key))) for key in ("scenes", "splits")
        )
        simulated = self.simulated and other.simulated
        return self.changed(steps=self.steps + other.steps, simulated=simulated, scenes=scenes, splits=splits)

    def after(self, steps: int, data: Dataroot, scenes: Iterable[Scene]) -> "Provenance":
        """With one more training. It stays `simulated` only as long as all of its data is."""
        tokens = tuple(scene.token for scene in scenes)
        return self.joined(Provenance(steps=steps, simulated=data.simulated, scenes=tokens))


class _Header(Strict):
    config: Config
    provenance: Provenance


@dataclass(frozen=True)
class Checkpoint:
    model: Network
    provenance: Provenance

    @property
    def header(self) -> dict[str, Any]:
        return _Header(config=self.model.config, provenance=self.provenance).model_dump(mode="json")

    def save(self, path: Path) -> None:
        write_archive(path, _KIND, self.header, self.model.state_dict())

    @staticmethod
    def load(source: Path | str) -> "Checkpoint":
        path = BUILT_IN if source == TINY else Path(source)
        return Checkpoint.rebuild(*read_archive(path, _KIND), path)

    @staticmethod
    def of(model: Network, provenance: Provenance) -> "Checkpoint":
        """Holds a copy of `model`, in evaluation mode."""
        return Checkpoint(copy.deepcopy(model).eval(), provenance)

    @staticmethod
    def rebuild(fields: Mapping[str, Any], weights: Mapping[str, Tensor], source: Path) -> "Checkpoint":
        with validating(source):
            header = _Header.model_validate(fields)
        load_weights(model := build_network(header.config), weights, source)
        return Checkpoint(model.eval(), header.provenance)


def load_weights(model: nn.Module, weights: Mapping[str, Tensor], source: Path) -> None:
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        raise QtfError(f"The weights in {source} do not fit its own configuration: {error}") from error
    if broken := next((name for name, value in weights.items() if not value.isfinite().all()), None):
        raise QtfError(f"In {source}, {broken} holds NaN or infinity. Use another checkpoint.")
