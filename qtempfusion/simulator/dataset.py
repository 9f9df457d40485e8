"""Many recordings as one dataroot."""

import os
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from PIL import Image

from qtempfusion.data.tables import Row
from qtempfusion.data.taxonomy import ATTRIBUTES, CAMERAS, LIDAR
from qtempfusion.errors import QtfError
from qtempfusion.progress import track
from qtempfusion.simulator.catalogue import KINDS
from qtempfusion.simulator.recording import Recording, token
from qtf_engines.files import staged, write_json

VERSION = "v1.0-sim"
_LIMITS = {"scenes": (1, 10_000), "frames": (1, 400), "image_width": (64, 4096), "seed": (0, 2**63 - 1)}
_TABLES = "calibrated_sensor ego_pose instance log sample sample_annotation sample_data scene visibility"


def simulate(output: Path | str, *, scenes: int = 10, frames: int = 20, seed: int = 0, image_width: int = 400) -> Path:
    """Write `scenes` drives of `frames` keyframes as a nuScenes dataroot. The same arguments give the same files.

    The last fifth of the scenes is the split `sim_val`, and the rest `sim_train`.
    """
    for name, value in {"scenes": scenes, "frames": frames, "image_width": image_width, "seed": seed}.items():
        if not _LIMITS[name][0] <= value <= _LIMITS[name][1]:
            raise QtfError(f"{name} must be from {_LIMITS[name][0]} to {_LIMITS[name][1]}, not {value}.")
    output = Path(output)
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise QtfError(f"{output} exists and is not an empty folder. Choose another, or remove it.")
    tables: dict[str, list[Row]] = defaultdict(list, {name: [] for name in _TABLES.split()})
    with staged(output) as root, ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        recorded = pool.map(lambda index: Recording(root, seed, index, frames, image_width).write(), range(scenes))
        try:
            for rows in track(recorded, "Simulating scenes", scenes):
                for name in rows:
                    tables[name] += rows[name]
        finally:
            pool.shutdown(cancel_futures=True)
        for name, content in (tables | _shared_tables(root, tables["log"])).items():
            write_json(root / VERSION / f"{name}.json", content, indent=None)
        names, cut = [row["name"] for row in tables["scene"]], scenes - scenes // 5
        write_json(root / VERSION / "splits.json", {"sim_train": names[:cut], "sim_val": names[cut:]})
    return output


def _shared_tables(root: Path, logs: list[Row]) -> dict[str, list[Row]]:
    # The devkit will not open a dataroot without a map picture.
    (root / "maps").mkdir()
    Image.new("L", (8, 8)).save(root / "maps" / "blank.png")
    categories = [kind.category for kind in KINDS if kind.category]
    return {
        "attribute": [{"token": token(name), "name": name, "description": ""} for name in ATTRIBUTES],
        "category": [{"token": token(name), "name": name, "description": ""} for name in categories],
        "sensor": [
            {"token": token(name), "channel": name, "modality": "lidar" if name == LIDAR else "camera"}
            for name in (LIDAR, *CAMERAS)
        ],
        "map": [
            {
                "token": token("map"),
                "category": "semantic_prior",
                "filename": "maps/blank.png",
                "log_tokens": [row["token"] for row in logs],
            }
        ],
    }
