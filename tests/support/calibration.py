"""Data to calibrate on, and what a calibrated checkpoint says of itself."""

import json

import tokenizers
import torch
import transformers

from tests.support.files import split

TEXT = "A model that is rounded on text should do well on such text. " * 40
BATCHES = list(torch.randint(3, 256, (4, 4, 32), generator=torch.Generator().manual_seed(0)))


def byte_tokenizer():
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, pad_token=alphabet[0])


def bits_of(folder, model):
    return 8 * sum(path.stat().st_size for path in folder.glob("*.safetensors")) / model.num_parameters()


def manifest_of(folder):
    return json.loads(split((folder / "model.safetensors").read_bytes())[0]["__metadata__"]["ptwm_hf_manifest"])


def relative_error(new, old):
    return float((new.detach().float() - old.detach().float()).norm() / old.detach().float().norm())
