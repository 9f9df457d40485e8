"""The report's charts."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from qtempfusion.reporting.frames import FLOAT_COLOUR, INT8_COLOUR
from qtf_calibration.search import GridPoint
from qtf_engines.arrays import Array

STYLE: Any = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False, "font.size": 10}
_LAYERS = 15


def _figure(height: float, columns: int = 1) -> tuple[Figure, Any]:
    figure = Figure(figsize=(11, height), dpi=110, layout="constrained")
    return figure, figure.subplots(1, columns, squeeze=False)[0]


def _short(name: str, longest: int = 48) -> str:
    return name if len(name) <= longest else f"...{name[3 - longest :]}"


def sensitivity(harm: Mapping[str, float], in_float: Sequence[str]) -> Figure:
    names = list(harm)[:_LAYERS]
    figure, (axes,) = _figure(1 + 0.24 * len(names))
    colours = [FLOAT_COLOUR if name in in_float else INT8_COLOUR for name in names]
    axes.bar_label(axes.barh(range(len(names)), [100 * harm[name] for name in names], color=colours), fmt=" %.1f")
    axes.set_yticks(range(len(names)), [_short(name) + " (left in float)" * (name in in_float) for name in names])
    axes.set(xlabel="share of the output noise, %", ylim=(len(names) - 0.5, -0.5))
    return figure


def outliers(peaks: Mapping[str, tuple[Array, Array]]) -> Figure:
    figure, panels = _figure(3, len(peaks))
    for axes, (name, (before, after)) in zip(panels, peaks.items(), strict=True):
        axes.plot(before, ".", color=FLOAT_COLOUR, label="before")
        axes.plot(after, "x", color=INT8_COLOUR, markersize=4, label="after")
        axes.set_title(f"{_short(name, 32)}\nlargest: {before.max():.1f} to {after.max():.1f}", fontsize=8)
        axes.set(xlabel="channel", ylim=(0, None))
    panels[0].set_ylabel("peak over the median channel's")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    return figure


def grid_surface(points: Sequence[GridPoint], chosen: tuple[float, float]) -> Figure:
    columns, rows = (sorted({point[:2][axis] for point in points}, reverse=True) for axis in (0, 1))
    measures = {"Signal to noise, dB (higher is better)": (2, ".1f", "Blues")}
    if points[0].loss is not None:
        measures["Task loss (lower is better)"] = 3, ".4g", "Blues_r"
    figure, panels = _figure(1.2 + 0.55 * len(rows), len(measures))
    for axes, (title, (field, form, colours)) in zip(panels, measures.items(), strict=True):
        values = np.full((len(rows), len(columns)), np.nan)
        for point in points:
            row, column = rows.index(point.weight_clip), columns.index(point.activation_clip)
            values[row, column] = point[field]
            frame = {"boxstyle": "round", "fill": False, "color": INT8_COLOUR, "lw": 2} if point[:2] == chosen else None
            axes.text(column, row, format(point[field], form), ha="center", va="center", bbox=frame)
        axes.imshow(values, cmap=colours, alpha=0.45, aspect="auto")
        axes.set_xticks(range(len(columns)), map(str, columns))
        axes.set_yticks(range(len(rows)), map(str, rows))
        axes.set(title=title, xlabel="activation clipping ratio", ylabel="weight ratio")
    return figure


def curves(losses: Mapping[str, tuple[str, Sequence[float]]]) -> Figure:
    """By title: what the horizontal axis counts, and the losses."""
    figure, panels = _figure(2.8, len(losses))
    for axes, (title, (unit, values)) in zip(panels, losses.items(), strict=True):
        axes.plot(range(1, len(values) + 1), values, color=INT8_COLOUR, linewidth=1, marker="." * (len(values) < 20))
        axes.set(title=title, xlabel=unit, ylabel="loss")
    return figure
