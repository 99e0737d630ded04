"""The line in config.json that stops stock transformers from loading a compressed checkpoint.

transformers reads `transformers_weights` as the name of the weight file, and raises an error that
quotes it if it is not one. So a sentence there reaches a user who lacks the plugin, before any weight
is touched. Without it, `ignore_mismatched_sizes=True` would give that user random weights.
"""

import json
import re
from typing import Any

from ptwm_hf.container import bounded_json
from ptwm_hf.container.bounded_json import BYTE_ORDER_MARK

KEY = "transformers_weights"
DISPLACED = "ptwm_hf_displaced"  # what the guard took the place of
COMPRESSED = "This checkpoint is compressed with ptwm. Install ptwm-hf, and run `import ptwm_hf` before loading it."
INTERRUPTED = (
    "This checkpoint is half saved, because a ptwm save was interrupted. Run the save again, or install "
    "ptwm-hf and run `import ptwm_hf` before loading it, which completes the save."
)
_ADDED = re.compile(rb'\r?\n  "%s": "This checkpoint [^"]*",(\r?\n  "%s": .*,)?' % (KEY.encode(), DISPLACED.encode()))


def is_guard(value: object) -> bool:
    return isinstance(value, str) and value.startswith("This checkpoint is ") and "ptwm" in value


def add(config: bytes, sentence: str = COMPRESSED) -> bytes:
    """`config` with the guard, its other text untouched. A config that is not for transformers is left alone."""
    config = remove(config)
    fields = _fields(config)
    if "model_type" not in fields:
        return config
    displaced: dict[str, Any] = {}
    if config.startswith(BYTE_ORDER_MARK):  # which transformers cannot read
        config, displaced["byte_order_mark"] = config.removeprefix(BYTE_ORDER_MARK), True
    if KEY in fields:
        displaced[KEY] = fields.pop(KEY)
        config = _dump(fields)
    newline = "\r\n" if b"\r\n" in config else "\n"
    added = {KEY: sentence} | ({DISPLACED: displaced} if displaced else {})
    lines = "".join(f'{newline}  "{key}": {json.dumps(value)},' for key, value in added.items())
    return config.replace(b"{", b"{" + lines.encode(), 1)


def remove(config: bytes) -> bytes:
    fields = _fields(config)
    if not is_guard(fields.get(KEY)):
        return config
    del fields[KEY]
    displaced = fields.pop(DISPLACED, None)
    displaced = displaced if isinstance(displaced, dict) else {}
    if KEY in displaced:
        fields[KEY] = displaced[KEY]
    plain = _ADDED.sub(b"", config, 1)
    if json.dumps(_fields(plain)) != json.dumps(fields):  # reformatted since, or a field has to go back
        plain = _dump(fields)
    return BYTE_ORDER_MARK + plain if displaced.get("byte_order_mark") else plain


def _fields(config: bytes) -> dict[str, Any]:
    return bounded_json.parse_object(config, "the config", unique_keys=False)


def _dump(fields: dict[str, Any]) -> bytes:
    return (json.dumps(fields, indent=2) + "\n").encode()
