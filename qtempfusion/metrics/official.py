"""The score from nuscenes-devkit itself."""

import sys
import tempfile
from collections.abc import Iterable
from contextlib import redirect_stdout
from importlib.util import find_spec
from pathlib import Path

from qtempfusion.data.dataroot import Dataroot
from qtempfusion.data.splits import Split, known_splits
from qtempfusion.data.submission import write_submission
from qtempfusion.errors import QtfError
from qtempfusion.metrics.scores import Scores
from qtf_engines.boxes import Boxes


def devkit_split(data: Dataroot, split: Split | None) -> str:
    """The name that the devkit knows the split by. It scores whole splits alone, by default `val`."""
    if not all(map(find_spec, ("nuscenes", "pyquaternion"))):
        raise QtfError(
            "--official needs nuscenes-devkit. Install qtf with the extra `devkit`, "
            "then run `pip install --no-deps nuscenes-devkit`."
        )
    if data.conversions:
        raise QtfError(f"nuscenes-devkit would misread these tables. {data.conversions[0]} Score without --official.")
    splits, name = known_splits(data.tables), split or "val"
    if data.class_map or not isinstance(name, str) or name not in splits:
        raise QtfError("--official takes a split's name, and no --class-map. Leave it out to score anything else.")
    own = f"{data.tables.name.rpartition('-')[2]}_{name}"
    return own if splits.get(own) == splits[name] else name


def official_scores(data: Dataroot, predictions: Iterable[tuple[str, Boxes]], split: str) -> Scores:
    from nuscenes import NuScenes
    from nuscenes.eval.common.config import config_factory
    from nuscenes.eval.detection.evaluate import DetectionEval

    with tempfile.TemporaryDirectory(prefix="qtf-") as scratch, redirect_stdout(sys.stderr):
        write_submission(results := Path(scratch, "results.json"), predictions)
        try:
            devkit, config = NuScenes(data.tables.name, str(data.root), False), config_factory("detection_cvpr_2019")
            summary = DetectionEval(devkit, config, str(results), split, scratch, False).evaluate()[0].serialize()
        except Exception as error:  # it raises every kind, bare ones too
            raise QtfError(
                f"nuscenes-devkit refuses this: {error!r}. Without --official, any subset scores."
            ) from error
    aps = {name: {str(key): float(ap) for key, ap in own.items()} for name, own in summary["label_aps"].items()}
    return Scores(aps, {name: dict(own) for name, own in summary["label_tp_errors"].items()})
