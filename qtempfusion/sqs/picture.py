"""A picture of what pre-training renders, beside what it should."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from torch import Tensor

from qtempfusion.outputs import save_picture
from qtempfusion.sqs.views import draw

_COLUMNS = "image", "rendered image", "LiDAR depth", "rendered depth"
_DEPTHS = 3.0, 60.0
_SOLID = 0.5


def draw_renderings(
    path: Path, outputs: Mapping[str, Tensor], targets: Mapping[str, Tensor], cameras: Sequence[str]
) -> None:
    """Of the batch's first frame. Depth is blank where there is no return, or the Gaussians are mostly clear."""
    colours, depths, opacities = (item[0].cpu().numpy() for item in draw(outputs, targets))
    wanted, measured = (targets[name][0].cpu().numpy() for name in ("colours", "depths"))
    columns = (
        wanted.clip(0, 1),
        colours.clip(0, 1),
        np.ma.masked_equal(measured, 0),
        np.ma.masked_where(opacities < _SOLID, depths),
    )
    figure = Figure(
        figsize=(16, 0.8 + 3.8 * len(cameras) * depths.shape[1] / depths.shape[2]), dpi=90, layout="constrained"
    )
    grid = figure.subplots(len(cameras), len(_COLUMNS), squeeze=False)
    for (row, column), axes in np.ndenumerate(grid):
        image = columns[column][row]
        shown = axes.imshow(image, cmap="turbo_r", norm=LogNorm(*_DEPTHS) if image.ndim == 2 else None)
        axes.set(xticks=[], yticks=[], title="" if row else _COLUMNS[column])
        axes.set_ylabel("" if column else cameras[row], fontsize=8, rotation=0, ha="right", parse_math=False)
    scale = figure.colorbar(shown, ax=grid, label="metres", ticks=[3, 10, 30, 60], format="%g", fraction=0.02, pad=0.01)
    scale.minorticks_off()
    save_picture(figure, path)
