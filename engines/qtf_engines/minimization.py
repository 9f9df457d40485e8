"""Reducing a frame to what the network reads, for storing it."""

import math
from dataclasses import replace

import numpy as np

from qtf_engines.frame import Camera, Frame, Sweep
from qtf_engines.images import crop_window, write_image
from qtf_engines.spec import CameraSpec, Spec


def minimize_frame(frame: Frame, spec: Spec, origin: Frame | None = None) -> Frame:
    """Return `frame` with only the network's crop of each image, at its resolution, and four columns of each sweep.

    With `origin`, poses and times become relative to that frame's ego pose and time, and the scene has no name.
    """
    cameras = {name: _crop_camera(item, spec.cameras) for name, item in frame.cameras.items() if spec.cameras}
    sweeps = [replace(sweep, points=np.ascontiguousarray(sweep.points[:, :4])) for sweep in frame.sweeps]
    if origin is None:
        return replace(frame, cameras=cameras, sweeps=sweeps)
    origin_from_global = np.linalg.inv(origin.global_from_ego)
    return Frame(
        scene="",
        time=frame.time - origin.time,
        global_from_ego=origin_from_global @ frame.global_from_ego,
        cameras={
            name: replace(camera, global_from_camera=origin_from_global @ camera.global_from_camera)
            for name, camera in cameras.items()
        },
        sweeps=[
            Sweep(sweep.points, origin_from_global @ sweep.global_from_lidar, sweep.time - origin.time)
            for sweep in sweeps
        ],
    )


def _crop_camera(camera: Camera, spec: CameraSpec) -> Camera:
    """The result has the source's field of view, at the network's scale, and is black outside the crop."""
    source_height, source_width = camera.image.shape[:2]
    scale = crop_window(source_height, source_width, spec)[0]
    height, width = round(source_height * scale), round(source_width * scale)
    uncropped = replace(spec, height=height, width=width, scaled_width=width, mean=(0, 0, 0), std=(1, 1, 1))
    planes = np.empty((3, height, width), np.float32)
    write_image(camera.image, uncropped, planes)
    _, top, left = crop_window(height, width, spec)
    crop = np.s_[int(top) : math.ceil(top + spec.height), int(left) : math.ceil(left + spec.width)]
    image = np.zeros((height, width, 3), np.uint8)
    image[crop] = planes.transpose(1, 2, 0)[crop].round()
    scale, top, left = crop_window(source_height, source_width, uncropped)
    shift = (scale - 1) / 2  # pixel centers lie at integer coordinates
    new_from_source = np.array([[scale, 0, shift - left], [0, scale, shift - top], [0, 0, 1]])
    return replace(camera, image=image, intrinsics=new_from_source @ camera.intrinsics)
