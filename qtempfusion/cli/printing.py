"""Results as text on stdout."""

import json
import math
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from qtempfusion.deploying.export import Exported
    from qtempfusion.workflow.evaluation import Evaluation
    from qtempfusion.workflow.quantized import Report

_MOST_NAMED = 5
_TABLE_WIDTH = 120


def as_json(content: Any) -> None:
    """NaN, which JSON lacks, becomes null."""
    print(json.dumps(json.loads(json.dumps(content), parse_constant=lambda _: None)))


def heading(text: str) -> None:
    print(f"\n$ {text}", file=sys.stderr)


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Columns that are empty throughout are left out."""
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    rows = list(rows)
    used = [index for index in range(len(header)) if any(row[index] for row in rows)]
    table = Table(*(Column(header[i], justify="right" if i else "left") for i in used), box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*(row[index] for index in used))
    Console(markup=False, highlight=False, width=_TABLE_WIDTH).print(table)


def _number(value: float | None, form: str = ".4f") -> str:
    return "" if value is None or math.isnan(value) else format(value, form)


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:_MOST_NAMED]) + (f" and {len(names) - _MOST_NAMED} more" * (len(names) > _MOST_NAMED))


def report(result: "Report") -> None:
    if result.scores:
        reference = result.scores["float"]
        metric = reference.metric_name
        rows = [
            (
                result.stage_label(stage),
                _number(item.agreement),
                _number(item.companion[1]),
                _number(item.metric),
                ""
                if item is reference or item.metric is None
                else _number((reference.metric or 0) - item.metric, "+.4f"),
                "{:+.4f} to {:+.4f}".format(*item.loss_interval) if item.loss_interval else "",
                _number(item.snr, ".1f"),
                _number(item.worst_output[1] if item.worst_output else None, ".1f"),
            )
            for stage, item in result.scores.items()
        ]
        metric_columns = reference.companion[0], metric, f"{metric} loss", "95% interval"
        _table(("Stage", "Agreement", *metric_columns, "SNR dB", "Worst output dB"), rows)
    print(f"{result.int8_share:.1%} of the weighted multiply-adds are quantized to {result.settings.bits} bits.")
    if result.float_layers:
        print(f"In float: {_some(result.float_layers)}.")
    if noisiest := [f"{name} ({share:.0%})" for name, share in result.findings.harm.items()][:3]:
        print(f"Noisiest when quantized: {', '.join(noisiest)}.")
    if result.training:
        print(result.describe_training())
    if result.demo:
        print("This is the built-in demo model.")
    for note in result.notes:
        print(note)


def exported(result: "Exported") -> None:
    from qtf_engines.build import describe_build

    manifest = result.manifest
    print(f"ONNX:    {result.onnx}")
    print(f"It passed the lint for {manifest['target']['name']}; what is not int8 runs in {manifest['precision']}.")
    print(manifest["examples"]["content"])
    for line in describe_build(manifest):
        print(line)
    if result.engine:
        print(f"Engine:  {result.engine}")


def evaluation(result: "Evaluation") -> None:
    scores, rings = result.summary(), result.by_distance
    if "miou" in scores:
        _table(("Class", "IoU"), ((name, _number(value, ".3f")) for name, value in scores["class_ious"].items()))
        print(f"IoU {scores['iou']:.4f}   mIoU {scores['miou']:.4f}   on {result.samples} samples")
    else:
        rows = {
            name: (
                ap,
                *scores["label_tp_errors"][name].values(),
                *(r["mean_dist_aps"].get(name) for r in rings.values()),
            )
            for name, ap in scores["mean_dist_aps"].items()
        }
        rows["mean"] = scores["mean_ap"], *scores["tp_errors"].values(), *(ring["mean_ap"] for ring in rings.values())
        cells = [(name, *(_number(value, ".3f") for value in values)) for name, values in rows.items()]
        _table(("Class", "AP", "ATE", "ASE", "AOE", "AVE", "AAE"), (row[:7] for row in cells))
        _table(("AP by distance", *rings), ((row[0], *row[7:]) for row in cells))
        print(f"mAP {scores['mean_ap']:.4f}   NDS {scores['nd_score']:.4f}   on {result.samples} samples")
    if other := result.against:
        interval = " (95% interval {:+.4f} to {:+.4f})".format(*other.interval) if other.interval else ""
        print(f"{'mIoU' if 'miou' in scores else 'NDS'} against {other.other:.4f}: {other.difference:+.4f}{interval}")
    for note in result.notes:
        print(note)
