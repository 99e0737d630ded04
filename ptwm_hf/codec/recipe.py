"""How tensors are to be encoded."""

from dataclasses import dataclass

from ptwm_hf.codec.nodes.lossy import MODES

METHODS = ("huffman", "rans")  # a blob records its method as an index into this


@dataclass(frozen=True)
class Recipe:
    method: str = "huffman"
    lossy: str | None = None
    lossy_bits: int = 8
    # The values were rounded before: use the lossy form only for tensors that it holds exactly.
    already_rounded: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "method", _choice("method", self.method, METHODS))
        if self.lossy is not None:
            object.__setattr__(self, "lossy", mode := _choice("lossy", self.lossy, tuple(MODES)))
            bits = MODES[mode].BITS
            if type(self.lossy_bits) is not int or self.lossy_bits not in bits:
                raise ValueError(
                    f"lossy_bits must be from {bits[0]} to {bits[-1]} for {mode!r}, not {self.lossy_bits!r}"
                )

    def after(self, earlier: "Recipe | None") -> "Recipe":
        """This recipe, for values that `earlier` stored. Rounded values stay rounded, so they stay marked so."""
        if earlier and earlier.lossy and not self.lossy:
            return Recipe(self.method, earlier.lossy, earlier.lossy_bits, already_rounded=True)
        return self


def _choice(option: str, value: object, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value.lower() not in choices:
        raise ValueError(f"{option} must be {' or '.join(map(repr, choices))}, not {value!r}")
    return value.lower()
