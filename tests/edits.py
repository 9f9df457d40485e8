"""Changes to a simulated dataroot."""

import json

import numpy as np


def edit_table(root, table, change):
    path = root / "v1.0-sim" / f"{table}.json"
    path.write_text(json.dumps(change(json.loads(path.read_text()))))


def last_file(root, channel):
    return max((root / "samples" / channel).iterdir())


def edit_cloud(root, change):
    path = last_file(root, "LIDAR_TOP")
    change(np.fromfile(path, np.float32).reshape(-1, 5)).tofile(path)
