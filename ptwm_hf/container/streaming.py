"""Writes plain safetensors from tensors that are decoded one at a time, where safetensors would want all at once."""

from collections.abc import Mapping
from pathlib import Path

from ptwm_hf.container import header
from ptwm_hf.container.writer import Item
from ptwm_hf.errors import UnsupportedFormatError

# safetensors writes these in this order, and narrower types after them.
_ORDER = ("U64", "I64", "F64", "C64", "F32", "U32", "I32", "BF16", "F16", "U16", "I16")


def write_plain_items(path: Path, items: Mapping[str, Item], metadata: dict[str, str] | None) -> None:
    for name, item in items.items():
        if item.spec.tag is None:
            raise UnsupportedFormatError(f"tensor {name!r}: plain safetensors cannot hold {item.spec.element.name}")
    ranks = {tag: rank for rank, tag in enumerate(_ORDER)}
    order = sorted(items, key=lambda name: (ranks.get(str(items[name].spec.tag), len(ranks)), name))
    raw = header.serialise(((name, items[name].spec, items[name].spec.size) for name in order), metadata)
    with open(path, "wb") as file:
        file.write(len(raw).to_bytes(8, "little") + raw)
        for name in order:
            file.write(items[name].read().data)
