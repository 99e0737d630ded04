"""The line in config.json that stops stock transformers and diffusers from loading a compressed checkpoint.

transformers reads `transformers_weights` as the name of the weight file, and diffusers reads `quant_method` as the
name of a quantizer. Each raises an error that quotes a name which it does not know. So a sentence there reaches a
user who lacks the plugin, before any weight is touched. Without it, `ignore_mismatched_sizes=True` would give that
user random weights.
"""

import json
import re
from typing import Any, TypeGuard

from ptwm_hf.container import bounded_json
from ptwm_hf.container.bounded_json import BYTE_ORDER_MARK

KEY = "transformers_weights"
DIFFUSERS_KEY = "quantization_config"
DISPLACED = "ptwm_hf_displaced"  # what the guard took the place of
OPENING = "This checkpoint is compressed with ptwm."  # the same in every release
COMPRESSED = (
    f"{OPENING} Install ptwm-hf, and run `import ptwm_hf` before loading it, "
    "or start the program with `ptwm-hf run -- COMMAND`."
)
INTERRUPTED = (
    "This checkpoint is half saved, because a ptwm save was interrupted. Run the save again, or install "
    "ptwm-hf and run `import ptwm_hf` before loading it, which completes the save."
)
_ADDED = re.compile(
    rb'\r?\n  "(%s": "This checkpoint [^"]*"|%s": \{"quant_method": "This checkpoint [^"]*"\}),(\r?\n  "%s": .*,)?'
    % (KEY.encode(), DIFFUSERS_KEY.encode(), DISPLACED.encode())
)


def is_guard(value: object) -> TypeGuard[str]:
    return isinstance(value, str) and value.startswith("This checkpoint is ") and "ptwm" in value


def add(config: bytes, sentence: str = COMPRESSED) -> bytes:
    """`config` with the guard, its other text untouched. A config that is for neither library is left alone."""
    config = remove(config)
    fields = _fields(config)
    added: dict[str, object]
    if fields.keys() & {"_class_name", "_diffusers_version"} and "transformers_version" not in fields:
        key, added = DIFFUSERS_KEY, {DIFFUSERS_KEY: {"quant_method": sentence}}
    elif "model_type" in fields:
        key, added = KEY, {KEY: sentence}
    else:
        return config
    displaced: dict[str, Any] = {}
    if config.startswith(BYTE_ORDER_MARK):  # which neither can read
        config, displaced["byte_order_mark"] = config.removeprefix(BYTE_ORDER_MARK), True
    if key in fields:
        displaced[key] = fields.pop(key)
        displaced["text"] = bounded_json.pack(config)
        config = _dump(fields)
    newline = "\r\n" if b"\r\n" in config else "\n"
    added |= {DISPLACED: displaced} if displaced else {}
    lines = "".join(f'{newline}  "{name}": {json.dumps(value)},' for name, value in added.items())
    return config.replace(b"{", b"{" + lines.encode(), 1)


def remove(config: bytes) -> bytes:
    fields = _fields(config)
    displaced = _displaced(fields)
    if not remove_from_fields(fields):
        return config
    text = displaced.get("text")
    plain = bounded_json.unpack(text, "the original config") if isinstance(text, str) else _ADDED.sub(b"", config, 1)
    if json.dumps(_fields(plain), sort_keys=True) != json.dumps(fields, sort_keys=True):  # it was edited since
        plain = _dump(fields)
    return BYTE_ORDER_MARK + plain if displaced.get("byte_order_mark") else plain


def remove_from_fields(fields: dict[str, Any]) -> str | None:
    """Take the guard out of a parsed config, put back what it displaced, and return its sentence."""
    quantization = fields.get(DIFFUSERS_KEY)
    method = quantization.get("quant_method") if isinstance(quantization, dict) else None
    for key, sentence in ((DIFFUSERS_KEY, method), (KEY, fields.get(KEY))):
        if is_guard(sentence):
            displaced = _displaced(fields)
            fields.pop(DISPLACED, None)
            del fields[key]
            if key in displaced:
                fields[key] = displaced[key]
            return sentence
    return None


def _displaced(fields: dict[str, Any]) -> dict[str, Any]:
    return held if isinstance(held := fields.get(DISPLACED), dict) else {}


def _fields(config: bytes) -> dict[str, Any]:
    return bounded_json.parse_object(config, "the config", unique_keys=False)


def _dump(fields: dict[str, Any]) -> bytes:
    return (json.dumps(fields, indent=2) + "\n").encode()
