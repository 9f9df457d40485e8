"""The frames that a deploy folder carries, with what the network must make of them.

Tensors are raw little-endian files, which `trtexec --loadInputs` and C++ read as they are.
"""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from qtf_engines.arrays import Tensors
from qtf_engines.boxes import Boxes
from qtf_engines.decoding import Found
from qtf_engines.deployment import Deployment
from qtf_engines.errors import QtfError
from qtf_engines.files import read_json, write_json
from qtf_engines.frame import Camera, Frame, Sweep

EXAMPLES = "examples"
_SENSORS, _BOXES, _VOXELS = "sensors.npz", "boxes.json", "occupancy.npy"


class Example:
    def __init__(self, folder: Path, index: int) -> None:
        self.path = folder / EXAMPLES / str(index)

    def write_tensors(self, tensors: Tensors) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        for name, array in tensors.items():
            (self.path / f"{name}.bin").write_bytes(array.tobytes())

    def tensors(self, listed: list[dict[str, Any]]) -> Tensors:
        """`listed` is the manifest's `inputs` or `outputs`."""
        tensors = {}
        for item in listed:
            path = self.path / f"{item['name']}.bin"
            if not path.is_file() or path.stat().st_size != np.prod(item["shape"]) * np.dtype(item["type"]).itemsize:
                raise QtfError(f"{path} is missing, or is not {item['type']} {item['shape']}. Copy the folder again.")
            tensors[item["name"]] = np.fromfile(path, item["type"]).reshape(item["shape"])
        return tensors

    def write_frame(self, frame: Frame, found: Found) -> None:
        arrays: dict[str, Any] = {"scene": frame.scene, "time": frame.time, "global_from_ego": frame.global_from_ego}
        arrays |= {"cameras": np.array(list(frame.cameras), str), "sweeps": len(frame.sweeps)}
        for kind, items in {"camera": frame.cameras.values(), "sweep": frame.sweeps}.items():
            arrays |= {f"{kind}_{i}_{key}": value for i, item in enumerate(items) for key, value in vars(item).items()}
        np.savez_compressed(self.path / _SENSORS, **arrays)
        if isinstance(found, Boxes):
            write_json(self.path / _BOXES, {name: item.tolist() for name, item in asdict(found).items()}, indent=None)
        else:
            np.save(self.path / _VOXELS, found)

    def frame(self) -> Frame:
        with np.load(self.path / _SENSORS) as stored:

            def fields(stem: str) -> dict[str, Any]:
                return {key.removeprefix(stem): stored[key][()] for key in stored if key.startswith(stem)}

            cameras = {str(name): Camera(**fields(f"camera_{i}_")) for i, name in enumerate(stored["cameras"])}
            sweeps = [Sweep(**fields(f"sweep_{i}_")) for i in range(stored["sweeps"])]
            return Frame(str(stored["scene"]), float(stored["time"]), stored["global_from_ego"], cameras, sweeps)

    def found(self) -> Found:
        if (self.path / _VOXELS).exists():
            return np.asarray(np.load(self.path / _VOXELS))
        columns = {name: np.array(values) for name, values in read_json(self.path / _BOXES).items()}
        widths = {"centre": 3, "size": 3, "velocity": 2}
        return Boxes(**columns | {name: columns[name].reshape(-1, width) for name, width in widths.items()})


def examples_of(deployment: Deployment) -> list[Example]:
    if deployment.manifest["examples"] is None:
        raise QtfError(f"{deployment.folder} is from qtf 0.1, which stored no frames to run. Export it again.")
    return [Example(deployment.folder, index) for index in range(len(deployment.manifest["examples"]["frames"]))]
