"""Generated tables of nuScenes trainval's size, and scoring, beside nuscenes-devkit."""

import json
import logging
import os
import shutil
import tempfile
from contextlib import ExitStack, redirect_stderr
from io import StringIO
from itertools import islice
from multiprocessing import active_children
from pathlib import Path
from statistics import median

import numpy as np

import qtempfusion as qtf
from benchmarks.common import Rows, apart, kept, peak_megabytes, shared_data, timed
from qtempfusion.data.dataroot import Dataroot, samples_of
from qtempfusion.data.submission import MAX_BOXES, write_submission
from qtempfusion.data.taxonomy import CAMERAS, CLASS_NAMES, LIDAR
from qtf_engines.boxes import Boxes

_VERSION, _SCENES, _SAMPLES, _INSTANCES = "v1.0-trainval", 850, 40, 35
_PER_SAMPLE = {LIDAR: 10, **dict.fromkeys(CAMERAS, 6), **{f"RADAR_{n}": 6 + (n == 0) for n in range(5)}}
_WITH_FILES = 10
"""Scenes whose sensor files exist, all as links to the real keyframe's."""


def _token(*numbers: int) -> str:
    return f"{hash(numbers) % 2**64:016x}{hash((*numbers, 1)) % 2**64:016x}"


def _chain(*numbers: int, length: int) -> dict[str, str]:
    *stem, index = numbers
    links = {"token": index, "prev": index - 1, "next": index + 1}
    return {key: _token(*stem, at) if 0 <= at < length else "" for key, at in links.items()}


def _scene_rows(scene: int, rng: np.random.Generator, source: dict):
    """Pairs of a table's name and a row, with the real tables' fields and lengths."""
    start, mounts = 1_530_000_000_000_000 + scene * 10**8, source["mounts"]
    ends = {"first_sample_token": _token(1, scene, 0), "last_sample_token": _token(1, scene, _SAMPLES - 1)}
    yield "scene", source["scene"][0] | ends | {"token": _token(0, scene), "name": f"scene-{scene + 1:04}"}
    for n in range(_SAMPLES):
        row = {"timestamp": start + n * 500_000, "scene_token": _token(0, scene)}
        yield "sample", _chain(1, scene, n, length=_SAMPLES) | row
    for sensor, (channel, count) in enumerate(_PER_SAMPLE.items()):
        mount = {"token": _token(2, scene, sensor), "sensor_token": _token(3, sensor)}
        yield "calibrated_sensor", mounts.get(channel, mounts[LIDAR]) | mount
        for n, pose in enumerate(rng.normal([400, 1100, 0, 1, 0, 0, 0], 0.01, (_SAMPLES * count, 7)).tolist()):
            links, time = (
                _chain(4, scene, sensor, n, length=_SAMPLES * count),
                start + (n + 1 - count) * 500_000 // count,
            )
            yield (
                "ego_pose",
                {"token": links["token"], "timestamp": time, "rotation": pose[3:], "translation": pose[:3]},
            )
            is_key, suffix = n % count == count - 1, "jpg" if channel in CAMERAS else "pcd.bin"
            name = f"{'samples' if is_key else 'sweeps'}/{channel}/n015-2018-07-24-11-22-45+0800__{channel}__{time}"
            yield (
                "sample_data",
                links
                | {
                    "sample_token": _token(1, scene, n // count),
                    "ego_pose_token": links["token"],
                    "calibrated_sensor_token": mount["token"],
                    "timestamp": time,
                    "fileformat": suffix[:3],
                    "is_key_frame": is_key,
                    "height": 900,
                    "width": 1600,
                    "filename": f"{name}.{suffix}",
                },
            )
    for item in range(_INSTANCES):
        yield "instance", source["instance"][item] | {"token": _token(5, scene, item)}
        for n in range(_SAMPLES):
            owners = {"sample_token": _token(1, scene, n), "instance_token": _token(5, scene, item)}
            yield (
                "sample_annotation",
                source["sample_annotation"][item] | owners | _chain(6, scene, item, n, length=_SAMPLES),
            )


def _generate(root: Path, scenes: int) -> None:
    real = shared_data() / "nuscenes-keyframe"
    source = {path.stem: json.loads(path.read_bytes()) for path in (real / "v1.0-mini").glob("*.json")}
    channels = {row["token"]: row["channel"] for row in source["sensor"]}
    source["mounts"] = {channels[row["sensor_token"]]: row for row in source["calibrated_sensor"]}
    tables = shutil.copytree(real / "v1.0-mini", root / _VERSION, copy_function=shutil.copyfile)
    (root / "maps").symlink_to(real / "maps")
    modalities = {"LID": "lidar", "CAM": "camera", "RAD": "radar"}
    sensors = [
        {"token": _token(3, n), "channel": name, "modality": modalities[name[:3]]} for n, name in enumerate(_PER_SAMPLE)
    ]
    (tables / "sensor.json").write_text(json.dumps(sensors))
    examples, rng = {path.parent.name: path for path in real.glob("samples/*/*")}, np.random.default_rng(0)
    with ExitStack() as stack:
        files = {}
        for scene in range(scenes):
            for table, row in _scene_rows(scene, rng, source):
                opening = ",\n" if table in files else "[\n"
                if table not in files:
                    files[table] = stack.enter_context((tables / f"{table}.json").open("w"))
                files[table].write(opening + json.dumps(row, separators=(",\n", ": ")))
                if "filename" in row and scene % (scenes // _WITH_FILES) == 0:
                    link = root / row["filename"]
                    if example := examples.get(link.parent.name):
                        link.parent.mkdir(parents=True, exist_ok=True)
                        link.symlink_to(example)
        for file in files.values():
            file.write("\n]")


def _tables(scratch: Path, scenes: int = _SCENES) -> Path:
    return kept(scratch / f"tables-{scenes}", lambda root: _generate(root, scenes))


def _open(root: Path, devkit: bool) -> tuple[float, float]:
    """The peak is the rise above that of the imports."""
    from nuscenes import NuScenes

    before = peak_megabytes()
    seconds = timed(lambda: NuScenes(_VERSION, str(root), verbose=False) if devkit else Dataroot(root))[1]
    return seconds, peak_megabytes() - before


def opening(scratch: Path) -> Rows:
    root = _tables(scratch)
    shutil.rmtree(os.environ["XDG_CACHE_HOME"], ignore_errors=True)
    size = sum(path.stat().st_size for path in (root / _VERSION).iterdir())
    for label, devkit in {"nuscenes-devkit": True, "qtf, first": False, "qtf, later": False}.items():
        seconds, megabytes = apart(_open, root, devkit)
        yield {f"Opening {size / 1e9:.1f} GB": label, "Seconds": f"{seconds:.2f}", "Peak MB": f"{megabytes:.0f}"}


def _loading_memory(root: Path, count: int) -> float:
    """Of the process and its workers, with each shared page counted once."""
    from qtempfusion.data.usable import usable
    from qtempfusion.models.presets import TINY
    from qtempfusion.training.clips import ClipStream

    logging.disable(logging.WARNING)
    data = Dataroot(root)
    scenes = usable(data, data.scenes, TINY.spec).scenes
    batches = ClipStream(data, scenes, TINY.spec, batch_size=1, seed=0, workers=count).batches()
    for _ in islice(batches, 48):
        pass
    processes = os.getpid(), *(child.pid for child in active_children())
    summaries = (Path(f"/proc/{number}/smaps_rollup").read_text() for number in processes)
    return sum(int(text.partition("Pss:")[2].split()[0]) for text in summaries) / 1024


def workers(scratch: Path) -> Rows:
    for scenes in (_WITH_FILES, _SCENES):
        Dataroot(root := _tables(scratch, scenes))
        found = {f"{count} workers, MB": f"{apart(_loading_memory, root, count):.0f}" for count in (0, 2, 8)}
        yield {"Scenes in the tables": str(scenes)} | found


def scoring(scratch: Path) -> Rows:
    """From the file and the tables on disk to the scores."""
    from nuscenes import NuScenes
    from nuscenes.eval.common.config import config_factory
    from nuscenes.eval.detection.evaluate import DetectionEval

    data, rng, path = Dataroot(shared_data() / "nuscenes-minival"), np.random.default_rng(0), scratch / "full.json"

    def guesses(sample: str) -> Boxes:
        labels = data.annotations(sample).detectable
        near = labels[rng.integers(len(labels), size=MAX_BOXES)]
        names = np.where(rng.random(MAX_BOXES) < 0.3, rng.choice(CLASS_NAMES, MAX_BOXES), near.name)
        centres, velocities = near.centre + rng.normal(0, 2, (MAX_BOXES, 3)), rng.normal(0, 1, (MAX_BOXES, 2))
        return Boxes(centres, near.size, near.yaw, velocities, names, near.attribute, rng.random(MAX_BOXES))

    def devkit() -> float:
        with tempfile.TemporaryDirectory() as folder, redirect_stderr(StringIO()):
            tables, config = NuScenes("v1.0-mini", str(data.root), False), config_factory("detection_cvpr_2019")
            return DetectionEval(tables, config, str(path), "mini_val", folder, False).evaluate()[0].nd_score

    write_submission(path, ((sample, guesses(sample)) for sample in samples_of(data.scenes)))
    turns = [(timed(devkit), timed(lambda: qtf.evaluate(data.root, results=path).scores.nd_score)) for _ in range(3)]
    theirs, ours = (median(turn[side][1] for turn in turns) for side in (0, 1))
    yield {
        "nuscenes-devkit": f"{theirs:.2f} s",
        "qtf": f"{ours:.2f} s",
        "Ratio": f"{ours / theirs:.3f}",
        "NDS differs by": f"{abs(turns[0][0][0] - turns[0][1][0]):.0e}",
    }
