"""The limits under which a quantized model counts as collapsed. `export` and `verify` both apply them."""

from dataclasses import dataclass, replace
from typing import NamedTuple

MIN_AGREEMENT = 0.8
MIN_SNR = 10.0
"""Decibels."""


class QualityLimits(NamedTuple):
    min_agreement: float | None = None
    min_snr: float | None = None
    """None keeps the limit that a `Quality` has."""


@dataclass(frozen=True)
class Quality:
    """The manifest's `quality`: the exported model against the float one."""

    stage: str
    """The form of the model that was scored."""
    held_out: bool
    agreement: float | None
    """None for a model that gives tensors, or without enough held-out predictions to measure it."""
    snr: float | None
    """Decibels: of a detector's outputs where it sees objects, or of a user's module's noisiest output."""
    output: str | None = None
    """The name of that output."""
    min_agreement: float = MIN_AGREEMENT
    min_snr: float = MIN_SNR

    def with_limits(self, limits: QualityLimits) -> "Quality":
        return replace(self, **{name: value for name, value in limits._asdict().items() if value is not None})

    def describe_scores(self) -> str:
        scores = [] if self.agreement is None else [f"agreement {self.agreement:.3f}"]
        if self.snr is not None:
            scores.append(f"SNR {self.snr:.1f} dB" + (f" in the output '{self.output}'" if self.output else ""))
        data = "held-out" if self.held_out else "calibration"
        return f"Against float, on {data} data ({self.stage}): {', '.join(scores) or 'no output varies'}."

    def find_violation(self) -> str | None:
        """Return a message that names the limits that are not met, if any."""
        flags = []
        if self.agreement is not None and not self.agreement >= self.min_agreement:
            flags.append(f"--min-agreement ({self.min_agreement:g})")
        if self.snr is not None and not self.snr >= self.min_snr:
            flags.append(f"--min-snr ({self.min_snr:g} dB)")
        if not flags:
            return None
        return (
            f"The quantized model has collapsed. {self.describe_scores()} That is under {' and '.join(flags)}. "
            "Calibrate with the search and on more varied data, or with --min-snr to keep noisy layers in float. "
            "To accept this model, lower the limit."
        )
