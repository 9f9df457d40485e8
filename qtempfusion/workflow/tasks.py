"""From what the user named to a `Task`."""

import tempfile
import weakref
from pathlib import Path
from shutil import rmtree
from typing import Any

from torch import nn

from qtempfusion.data.dataroot import Dataroot
from qtempfusion.data.usable import usable
from qtempfusion.errors import QtfError
from qtempfusion.models.checkpoint import TINY, Checkpoint, Network, Provenance
from qtempfusion.simulator.dataset import simulate
from qtempfusion.workflow.detector_task import DetectorTask
from qtempfusion.workflow.module_task import ModuleTask
from qtempfusion.workflow.roles import Roles, StoredRoles, assign_roles
from qtempfusion.workflow.settings import Settings, Sources
from qtempfusion.workflow.sources import load_function, load_model
from qtempfusion.workflow.task import Task
from qtf_calibration import ranks

_DEMO_DRIVE = {"scenes": 15, "frames": 10, "seed": 2025}


def open_task(sources: Sources, settings: Settings, run: Path | None, roles: StoredRoles | None = None) -> Task:
    """`roles` are the scene tokens that a stored run of the detector used."""
    if sources.model is not None and sources.data is None and roles is None:
        raise QtfError("--model needs --data: ranges from any other data would be wrong for it.")
    model = sources.model
    if not isinstance(model, nn.Module | Checkpoint):
        model = load_model(TINY if model is None else str(model))
    if isinstance(model, Network):
        model = Checkpoint.of(model, Provenance())
    if isinstance(model, nn.Module):
        if settings.class_map or settings.split or settings.sweeps:
            raise QtfError("--class-map, --split and --sweeps are for qtf's own models, on a dataroot.")
        loss, metric = (_function(item) for item in (sources.loss, sources.metric))
        return ModuleTask(
            model,
            sources.data,
            val_data=sources.val_data,
            loss=loss,
            metric=metric,
            part=settings.submodule,
            frames=settings.frames,
            seed=settings.seed,
        )
    if any(item is not None for item in (sources.loss, sources.metric, sources.val_data, settings.submodule)):
        raise QtfError(
            "--loss, --metric, --val-data and --submodule are for a model of your own. "
            "qtf's detector has its loss and NDS, and holds scenes of the dataroot out."
        )
    if not isinstance(sources.data, str | Path | None):
        raise QtfError("qtf's detector takes the path of a nuScenes dataroot as its data.")
    scratch = Path(tempfile.mkdtemp(prefix="qtf-")) if sources.data is None and run is None else None
    root = sources.data if sources.data is not None else _demo_drive(scratch or run)
    data = Dataroot(root, settings.class_map, settings.split)
    candidates = data.scenes if roles else data.split(settings.split)
    present, notes = usable(data, candidates, model.model.config.spec.with_sweeps(settings.sweeps))
    trained_on = data.among(model.provenance.scenes, model.provenance.splits)
    scenes = (
        Roles.deserialize(roles, data, present) if roles else assign_roles(data, present, trained_on, settings.seed)
    )
    task = DetectorTask(model, data, scenes, settings.frames, notes, settings.sweeps)
    if scratch:
        weakref.finalize(task, rmtree, scratch, ignore_errors=True)
    return task


def _function(source: Any) -> Any:
    return load_function(str(source)) if isinstance(source, str | Path) else source


def _demo_drive(folder: Path | None) -> Path:
    assert folder is not None
    root = folder.absolute() / "simulated"
    return ranks.on_first(lambda: root if root.exists() else simulate(root, **_DEMO_DRIVE))
