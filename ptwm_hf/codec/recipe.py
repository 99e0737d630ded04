"""How tensors are to be encoded."""

import warnings
from dataclasses import dataclass, field, replace
from numbers import Real

from ptwm_hf.codec.nodes.lossy import MODES
from ptwm_hf.codec.step_book import StepBook

METHODS = ("huffman", "rans")  # a blob records its method as an index into this
CALIBRATED, DEFAULT_BITS = "calibrated", 4.0
CALIBRATION_SOURCES = {
    "generated": "tokens that the model wrote",
    "text": "tokens of the user's text",
    "batches": "batches of the user's data",
}


@dataclass(frozen=True)
class Recipe:
    """A method, and any lossy mode. Pickled models hold its fields by name."""

    method: str = "huffman"
    lossy: str | None = None
    lossy_bits: float = None  # type: ignore[assignment]  # None becomes the mode's default
    # The values were rounded before: use the lossy form only for tensors that it holds exactly.
    already_rounded: bool = False
    # The codec never rounds to "calibrated" levels itself. It stores those that `quantize` made, or that `steps` knows.
    calibration: tuple[str, int] | None = None  # a key of CALIBRATION_SOURCES, and how many
    steps: StepBook | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "method", _choice("method", self.method, METHODS))
        if self.lossy is not None:
            object.__setattr__(self, "lossy", _choice("lossy", self.lossy, (*MODES, CALIBRATED)))
        if self.lossy_bits is None:
            object.__setattr__(self, "lossy_bits", DEFAULT_BITS if self.lossy == CALIBRATED else 8)
        if self.lossy == CALIBRATED:
            object.__setattr__(self, "lossy_bits", checked_bits(self.lossy_bits, "lossy_bits"))
        elif self.lossy and (type(self.lossy_bits) is not int or self.lossy_bits not in MODES[self.lossy].BITS):
            bits = MODES[self.lossy].BITS
            raise ValueError(
                f"lossy_bits must be from {bits[0]} to {bits[-1]} for {self.lossy!r}, not {self.lossy_bits!r}"
            )

    def after(self, earlier: "Recipe | None") -> "Recipe":
        """Adapt this recipe to values that `earlier` stored. Rounded values stay rounded, so they stay marked so."""
        if not (earlier and earlier.lossy):
            return self
        is_met = self.lossy == earlier.lossy == CALIBRATED and self.lossy_bits >= earlier.lossy_bits
        if is_met or not self.lossy:
            return replace(earlier, method=self.method, already_rounded=True)
        if earlier.lossy == CALIBRATED and self.lossy != CALIBRATED:
            message = f"These weights were rounded before ({earlier.rounding}), so lossy={self.lossy!r} adds its errors"
            warnings.warn(
                f"{message} to theirs, and may make them larger; the plain ones would do better", stacklevel=1
            )
        return self

    @property
    def needs_calibration(self) -> bool:
        return self.lossy == CALIBRATED and not self.already_rounded

    @property
    def rounding(self) -> str:
        """How values were rounded, in words that hold none of the user's text."""
        how = f" on {self.calibration[1]:,} {CALIBRATION_SOURCES[self.calibration[0]]}" if self.calibration else ""
        return f"{self.lossy}{how}, {self.lossy_bits:g} bits"


def checked_bits(bits: object, option: str = "bits") -> float:
    if isinstance(bits, bool) or not isinstance(bits, Real) or not 2 <= float(bits) <= 8:
        raise ValueError(f"{option} must be a number from 2 to 8 for {CALIBRATED!r}, not {bits!r}")
    return float(bits)


def _choice(option: str, value: object, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value.lower() not in choices:
        raise ValueError(f"{option} must be {' or '.join(map(repr, choices))}, not {value!r}")
    return value.lower()
