"""The part of a model card that says how a checkpoint is compressed, and how to load it."""

import re
from collections.abc import Sequence

from huggingface_hub import ModelCard

from ptwm_hf.checkpoint.weight_sets import WeightSet

TAG = "ptwm"
_START, _END = "<!-- ptwm:start -->", "<!-- ptwm:end -->"
_SECTION = re.compile(f"{_START}.*?{_END}", re.DOTALL)


def updated(text: str, repo: str, models: Sequence[WeightSet], tags: Sequence[str], auto_class: str | None) -> str:
    """The card `text` with our section and tag, or without them if `models` are plain."""
    card = ModelCard(
        text if text.lstrip().startswith("---") else f"---\n{{}}\n---\n{text}", ignore_metadata_errors=True
    )
    section = _section(repo, models, auto_class)
    own = card.data.get("tags") or []
    tags = list(dict.fromkeys([*([own] if isinstance(own, str) else own), *tags, TAG]))
    card.data["tags"] = tags if section else [tag for tag in tags if tag != TAG] or None
    if auto_class and not text:
        card.data["library_name"] = "transformers"
    if _SECTION.search(card.text):
        card.text = _SECTION.sub(lambda _: section, card.text, count=1)
    elif section:
        card.text = f"{card.text}\n{section}\n" if card.text.endswith("\n") else f"{card.text}\n\n{section}\n"
    return card.content


def _section(repo: str, models: Sequence[WeightSet], auto_class: str | None) -> str:
    shards = [shard for weights in models for shard in weights.shards.values()]
    record = next((shard.manifest for shard in shards if shard.manifest), None)
    if record is None:
        return ""
    plain, stored = sum(shard.plain_size for shard in shards), sum(shard.source.size for shard in shards)
    recipe, parameters = record.recipe, sum(weights.parameters for weights in models)
    if recipe.lossy:
        quality = f"**Lossy:** matrices were rounded (`{recipe.lossy}`{recipe.rounding.removeprefix(recipe.lossy)})."
    else:
        quality = "It is lossless: the weights load bit for bit."
    # Repo ids are the only text here that is not ours, and they cannot hold markup.
    base = f" It stores only the difference from `{record.base}`, which is fetched on load." if record.base else ""
    load = f'from transformers import {auto_class}\n\nmodel = {auto_class}.from_pretrained("{repo}")'
    return f"""{_START}
## Compressed with ptwm

The weights are compressed with ptwm-hf, method `{recipe.method}`. {quality}{base}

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
