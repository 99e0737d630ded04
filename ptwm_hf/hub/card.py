"""The part of a model card that says how a checkpoint is compressed, and how to load it."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence

from huggingface_hub import ModelCard

from ptwm_hf.checkpoint import names
from ptwm_hf.container.shard import Shard, real_bits

TAG = "ptwm"
_START, _END = "<!-- ptwm:start -->", "<!-- ptwm:end -->"
_SECTION = re.compile(f"{_START}.*?{_END}", re.DOTALL)


def has_section(text: str) -> bool:
    return bool(_SECTION.search(text))


def updated(text: str, repo: str, shards: Mapping[str, Shard], tags: Sequence[str], auto_class: str | None) -> str:
    """The card `text` with our section and tag, or without them if there are no `shards`.

    Those are all the compressed files that the card speaks for, by their names.
    """
    card = ModelCard(
        text if text.lstrip().startswith("---") else f"---\n{{}}\n---\n{text}", ignore_metadata_errors=True
    )
    section = _section(repo, shards, auto_class) if shards else ""
    own = card.data.get("tags") or []
    tags = list(dict.fromkeys([*([own] if isinstance(own, str) else own), *tags, TAG]))
    card.data["tags"] = tags if section else [tag for tag in tags if tag != TAG] or None
    if auto_class and not text:
        card.data["library_name"] = "transformers"
    if has_section(card.text):
        card.text = _SECTION.sub(lambda _: section, card.text, count=1)
    elif section:
        card.text = f"{card.text}\n{section}\n" if card.text.endswith("\n") else f"{card.text}\n\n{section}\n"
    return card.content


def _section(repo: str, shards: Mapping[str, Shard], auto_class: str | None) -> str:
    files, records = shards.values(), [shard.manifest for shard in shards.values() if shard.manifest]
    plain, stored = sum(shard.plain_size for shard in files), sum(shard.source.size for shard in files)
    parameters = sum(math.prod(spec.file_shape) for shard in files for spec in shard.specs.values())
    methods = _listed(record.recipe.method for record in records)
    bases = _listed(str(record.base) for record in records if record.base)
    base = f" It stores only the difference from {bases}, which is fetched on load." if bases else ""
    load = f'from transformers import {auto_class}\n\nmodel = {auto_class}.from_pretrained("{repo}")'
    return f"""{_START}
## Compressed with ptwm

The weights are compressed with ptwm-hf, method {methods}. {_quality(shards)}{base}

| Parameters | Plain size | Compressed size | Ratio |
|---|---|---|---|
| {parameters:,} | {plain / 1e6:,.2f} MB | {stored / 1e6:,.2f} MB | {stored / max(plain, 1):.3f} |

Install ptwm-hf, and import it before loading:

```python
import ptwm_hf
{load if auto_class else "# then load the model as usual"}
```

`ptwm-hf decompress {repo} FOLDER` writes plain safetensors for other tools.
{_END}"""


def _quality(shards: Mapping[str, Shard]) -> str:
    """Whether the weights are exact. If only some were rounded, or not all in one way, it says which."""
    rounded: dict[str, set[str]] = {}  # the families of weights, by how they were rounded
    for name, shard in shards.items():
        if shard.manifest and (recipe := shard.manifest.recipe).lossy:
            how = f"`{recipe.lossy}`{recipe.rounding.removeprefix(recipe.lossy)}"
            rounded.setdefault(how, set()).add(names.family(name))
    if not rounded:
        return "It is lossless: the weights load bit for bit."
    size = f"The rounded files take {real_bits(shards.values()):.2f} bits a parameter."
    if list(rounded.values()) == [set(map(names.family, shards))]:
        return f"**Lossy:** matrices were rounded ({next(iter(rounded))}). {size}"
    parts = [f"in {_listed(families)} ({how})" for how, families in sorted(rounded.items())]
    return f"**Lossy:** matrices were rounded {' and '.join(parts)}. {size}"


def _listed(texts: Iterable[str]) -> str:
    """Each text once, as code. A file's name may hold anything, so what could be markup becomes a question mark."""
    return ", ".join(f"`{text}`" for text in sorted({re.sub(r"[^\w ./@-]", "?", text) for text in texts}))
