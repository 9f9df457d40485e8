"""What a calibration was asked to do. A run stores it, so that later steps need no arguments."""

import os
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, NonNegativeFloat

from qtempfusion.errors import QtfError
from qtempfusion.models.config import Strict
from qtempfusion.workflow.sources import anchored, get_source_path
from qtf_calibration.calibration import Options


class Settings(Strict):
    """`qtempfusion.calibrate` documents each."""

    bits: int = Field(8, ge=4, le=8)
    frames: int | None = Field(None, ge=1, le=1_000_000)
    seed: int = Field(0, ge=0, le=2**62)
    class_map: dict[str, str | None] | None = None
    split: str | tuple[str, ...] | None = None
    sweeps: int | None = Field(None, ge=1)
    submodule: str | None = None
    attention: bool = False
    ranges: Literal["max-min", "percentile", "mse"] = "max-min"
    outliers: bool = True
    search: bool = True
    rounding: bool = True
    keep_float: tuple[str, ...] = ()
    float_budget: float = Field(0.03, ge=0, le=1)
    max_drop: NonNegativeFloat | None = None
    min_snr: float | None = Field(None, allow_inf_nan=False)

    @property
    def options(self) -> Options:
        return Options(**{field.name: getattr(self, field.name) for field in fields(Options)})


@dataclass(frozen=True)
class Sources:
    """Each is an object, or the string that names it on the command line."""

    model: Any = None
    data: Any = None
    val_data: Any = None
    loss: Any = None
    metric: Any = None
    amax: Any = None

    def named(self) -> dict[str, str | None]:
        """As a run stores them."""
        names = {}
        for key, value in vars(self).items():
            if not isinstance(value, str | Path | None):
                raise QtfError(f"A run folder needs {key} as a path or a name, so that later steps can open it again.")
            names[key] = None if value is None else anchored(str(value))
        return names

    def relocate(self, old_run: Path, new_run: Path) -> "Sources":
        """Return stored names for a run that was moved or copied. A file that moved along with it is preferred."""
        names = {}
        for key, name in vars(self).items():
            names[key] = name
            if name and old_run != new_run and (path := get_source_path(name)).is_absolute():
                moved_path = Path(os.path.normpath(new_run / os.path.relpath(path, old_run)))
                if moved_path.exists():
                    names[key] = f"{moved_path}{name.removeprefix(str(path))}"
        return Sources(**names)
