"""Options that mean the same in every command."""

from pathlib import Path
from typing import Annotated

from typer import Option

DEFAULT_RUN = Path("qtf-run")

Run = Annotated[Path, Option(metavar="DIR", help="The folder that carries the work from step to step.")]
Seed = Annotated[int, Option(min=0, help="Seeds every random choice.")]
Device = Annotated[str | None, Option(help="cpu, cuda or cuda:N. Default: cuda where there is one.")]
ModelDevice = Annotated[
    str | None,
    Option(
        "--device",
        help="cpu, cuda (default if present) or cuda:N; for a deploy folder cpu (default), cuda or tensorrt.",
    ),
]
FreezeLift = Annotated[bool, Option("--freeze-lift", help="Keep the first frame's camera-to-grid tables.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object in place of the summary.")]
Dataroot = Annotated[Path, Option(metavar="DIR", help="A nuScenes dataroot.")]
Split = Annotated[
    str | None, Option(help="train, val and so on; a name in splits.json; scene names, joined by commas or in a file.")
]
Sweeps = Annotated[
    int | None, Option(metavar="N", min=1, help="LiDAR sweeps a frame, the keyframe's included. Default: the model's.")
]
ClassMap = Annotated[Path | None, Option(metavar="FILE", help="JSON, from the dataset's categories to classes.")]
Workers = Annotated[int | None, Option(help="Loading processes for each GPU. Default: up to 8, and none on a CPU.")]
ValData = Annotated[str | None, Option(metavar="D", help="Held-out data for your own model, given like --data.")]
Loss = Annotated[str | None, Option(metavar="FILE.py:F", help="F(outputs, target), for your own model.")]
Metric = Annotated[str | None, Option(metavar="FILE.py:F", help="F(outputs, targets); higher is better.")]
SaveAmax = Annotated[Path | None, Option(metavar="FILE", help="Also write the ranges for pytorch-quantization.")]
