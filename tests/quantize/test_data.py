"""`data=` takes data in the forms that people have it in."""

import copy
import itertools

import numpy as np
import pytest
import torch
import transformers
from diffusers import UNet2DConditionModel

import ptwm_hf
from ptwm_hf import PtwmError
from ptwm_hf.quantize import data as reading
from ptwm_hf.quantize.running import Batch
from tests.support.calibration import TEXT, bits_of, byte_tokenizer, relative_error
from tests.support.models import build, run, same_weights

TOKENIZER = byte_tokenizer()
TOKENIZER.chat_template = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
LINES = ["The first line of some text, and", "the second one, which is longer than that."]
IDS = [TOKENIZER(line).input_ids for line in LINES]
CHAT = [{"role": "user", "content": "Hello there"}, {"role": "assistant", "content": "Hello. How can I help?"}]


def tokens_in(data, model=None):
    """All that the model would be given, without padding."""
    found = []
    for batch in reading.batches_of(model or build(), data, TOKENIZER, 2).batches:
        tokens, mask = batch.named("input_ids"), batch.named("attention_mask")
        found += tokens.flatten().tolist() if mask is None else tokens[mask.bool()].tolist()
    return found


@pytest.mark.parametrize(
    "data",
    [
        LINES,
        "".join(LINES),
        [{"text": line, "id": 7} for line in LINES],
        [{"text": None, "id": 7}, {"text": LINES[0], "messages": None}, None, {"text": LINES[1]}],
        {"text": LINES},
        {"text": [None, *LINES]},
        IDS,
        IDS[0] + IDS[1],
        [np.array(row) for row in IDS],
        [{"input_ids": torch.tensor(row)} for row in IDS],
        torch.tensor(IDS[0] + IDS[1]).view(2, -1),
        TOKENIZER(LINES, padding=True),
        TOKENIZER(LINES, padding=True, return_tensors="pt"),
        TOKENIZER(LINES, padding=True, return_tensors="np"),
    ],
)
def test_every_form_of_a_text_gives_its_tokens(data):
    assert tokens_in(data) == IDS[0] + IDS[1]


@pytest.mark.parametrize(("data", "count"), [(CHAT, 1), ([CHAT, CHAT], 2), ([{"messages": CHAT}], 1)])
def test_conversations_go_through_the_chat_template(data, count):
    assert tokens_in(data) == count * TOKENIZER("<user>Hello there<assistant>Hello. How can I help?").input_ids


def test_a_path_is_read_and_a_file_name_is_warned_of(plain, tmp_path):
    load = transformers.AutoModelForCausalLM.from_pretrained
    (tmp_path / "text").write_text(TEXT[:600])
    from_file = ptwm_hf.quantize_model(load(plain), 4, tmp_path / "text")
    assert same_weights(from_file, ptwm_hf.quantize_model(load(plain), 4, [TEXT[:600]], tokenizer=byte_tokenizer()))
    with pytest.warns(UserWarning, match=r"only \d\d tokens.*pass a file as a Path"):
        ptwm_hf.quantize_model(load(plain), 4, str(tmp_path / "text"))
    with pytest.warns(UserWarning, match="only 268 tokens.*Pass more data"):
        ptwm_hf.quantize_model(load(plain), 4, "x" * 300)  # too long for a file's name


def test_of_a_large_or_endless_data_set_a_part_is_read(monkeypatch):
    monkeypatch.setattr(reading, "_MOST_ITEMS", 4)
    assert tokens_in([[number] for number in range(100, 200)]) == [100, 125, 150, 175]
    assert tokens_in([number] for number in itertools.count(5)) == [5, 6, 7, 8]


def test_held_out_batches_are_not_calibrated_on():
    for total in (2, 17, 34, 200):
        batches = [Batch((number,), {}) for number in range(total)]
        used, held_out = reading.Batches(batches, [1] * total, "batches").split()
        assert sorted(used.batches + held_out.batches) == batches and 1 <= len(held_out.batches) <= 4


def test_most_of_a_little_data_is_calibrated_on():
    used, held_out = reading.batches_of(build(), list(range(3, 39)), None, 2).split()
    assert (used.counts, held_out.counts) == ([32], [4])
    used, _ = reading.batches_of(torch.nn.Linear(8, 8), [torch.ones(99, 8), torch.ones(2, 8)], None, 2).split()
    assert [len(batch.args[0]) for batch in used.batches] == [99]


def test_a_text_file_may_have_a_byte_order_mark(tmp_path):
    file, text = tmp_path / "text", "Grüße aus Köln"
    for encoding in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le"):
        file.write_text(f"\ufeff{text}", encoding)
        assert tokens_in(file) == TOKENIZER(text).input_ids
    file.write_text("No mark", "utf-16-le")
    with pytest.raises(PtwmError, match="not UTF-8"):
        tokens_in(file)


def test_a_transcript_fits_the_positions_of_the_decoder():
    config = build("whisper").config
    config.max_target_positions = 16
    model = transformers.WhisperForConditionalGeneration(config)
    (batch,) = reading.batches_of(model, {"input_features": torch.ones(1, 8, 16)}, None, 2).batches
    assert 1 < batch.named("decoder_input_ids").shape[1] <= 16


@pytest.mark.parametrize(
    ("data", "tokenizer", "error", "cause"),
    [
        (LINES, None, PtwmError, "pass tokenizer="),
        ([CHAT], byte_tokenizer(), ValueError, "no chat template"),
        ([[1, 2, 300]], None, ValueError, "token 300"),
        ([" "], TOKENIZER, ValueError, "empty"),
        ([{"text": None}], TOKENIZER, ValueError, "empty"),
        ([{"text": 1.5}], TOKENIZER, TypeError, "'text' must be a text or a conversation, not float"),
    ],
)
def test_text_that_cannot_be_used_is_refused(data, tokenizer, error, cause):
    with pytest.raises(error, match=cause):
        ptwm_hf.quantize_model(build(), 4, data, tokenizer=tokenizer)


@pytest.mark.parametrize("name", ["t5", "whisper", "vit"])
def test_a_processors_output_is_enough(name, caplog):
    """It has no inputs for a decoder, and float32 for a bfloat16 model."""
    model, random = build(name), np.random.default_rng(0)
    if name == "t5":
        data = TOKENIZER([TEXT[at : at + 30] for at in range(16)], return_tensors="pt")
    else:
        shape = (16, 8, 16) if name == "whisper" else (16, 3, 16, 16)
        data = transformers.BatchFeature({model.main_input_name: list(random.normal(size=shape).astype("float32"))})
    before = run(model)
    with caplog.at_level("INFO", "ptwm_hf"):
        ptwm_hf.quantize_model(model, 7, data)
    assert 0 < relative_error(run(model), before) < 0.1 and "1 held-out batch" in caplog.text


def test_recorded_calls_keep_their_arguments_and_dtypes():
    class Mixed(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = torch.nn.Linear(64, 64), torch.nn.Linear(64, 128).bfloat16()

        def forward(self, x, time, *, context):
            assert (x.dtype, time.dtype, context.dtype) == (torch.bfloat16, torch.float64, torch.float32)
            return self.second(x + self.first(context).bfloat16()) * time

    torch.manual_seed(0)
    plain, time = Mixed(), torch.tensor(2.0, dtype=torch.float64)
    calls = [((torch.randn(200, 64).bfloat16(), time), {"context": torch.randn(200, 64)}) for _ in range(3)]
    model = ptwm_hf.quantize_model(copy.deepcopy(plain), 7, calls)
    assert 0 < ptwm_hf.compare_models(model, plain, calls[0]).relative_error < 0.05


def test_the_calls_of_a_diffusion_pipeline_work_as_they_were_recorded():
    torch.manual_seed(0)
    blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["UpBlock2D"], "mid_block_type": None}
    plain, calls = (
        UNet2DConditionModel(block_out_channels=[32], layers_per_block=1, cross_attention_dim=32, **blocks),
        [],
    )
    with torch.no_grad(), plain.register_forward_pre_hook(lambda _, *call: calls.append(call), with_kwargs=True):
        for step in (900, 500, 100):
            plain(torch.randn(2, 4, 16, 16), step, encoder_hidden_states=torch.randn(2, 7, 32), return_dict=False)
    model = ptwm_hf.quantize_model(copy.deepcopy(plain), 7, calls[1:])
    assert 0 < ptwm_hf.compare_models(model, plain, calls[:1]).relative_error < 0.1


def test_sentence_transformers_take_texts_and_save_small(tmp_path):
    from sentence_transformers import SentenceTransformer

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.BertModel(transformers.BertConfig(vocab_size=256, **sizes)).save_pretrained(tmp_path / "plain")
    byte_tokenizer().save_pretrained(tmp_path / "plain")
    plain, model = (SentenceTransformer(str(tmp_path / "plain"), device="cpu") for _ in range(2))
    ptwm_hf.quantize_model(model, 6, TEXT.split(".")).save(str(tmp_path / "small"))
    assert bits_of(tmp_path / "small", model[0].auto_model) <= 6
    ours, theirs = SentenceTransformer(str(tmp_path / "small"), device="cpu").encode(LINES), plain.encode(LINES)
    error = np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
    assert 0 < error < 0.1 and ptwm_hf.compare_models(model, plain, LINES).relative_error == pytest.approx(error, 1e-3)
