import numpy as np
import pytest
import sentencepiece
import torch
import transformers
from support.gguf_files import ARCHITECTURES, toy_gguf
from support.models import CPU, TOKENS, build, logits_of
from support.runs import demo_chats

from tt_ext.answers.gguf_model import write_dequantized
from tt_ext.data.chat.tokenizer import hf_tokenizer
from tt_ext.errors import UserError
from tt_ext.models.interface import LoadOptions


@pytest.mark.parametrize(
    ("architecture", "kind"),
    [*((name, "Q4_0") for name in ARCHITECTURES), ("llama", "F16"), ("gemma2", "BF16")],
)
@torch.no_grad()
def test_the_folder_computes_what_the_rounded_model_does(tmp_path, monkeypatch, architecture, kind):
    monkeypatch.setattr("tt_ext.models.export._SHARD_BYTES", 100_000)
    file, rounded = toy_gguf(tmp_path, architecture, kind)
    write_dequantized(file, folder := tmp_path / "out")
    assert len(list(folder.glob("*.safetensors"))) > 1
    expected = rounded(torch.tensor([TOKENS[:-1]])).logits
    plain = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    torch.testing.assert_close(plain(torch.tensor([TOKENS[:-1]])).logits, expected, atol=2e-5, rtol=0)
    ours = build(folder, None, role="teacher")
    ours.load(LoadOptions(CPU))
    torch.testing.assert_close(logits_of(ours), expected[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize("adds_bos", [False, True])
def test_the_tokenizer_template_and_end_tokens_are_the_files_own(tmp_path, adds_bos):
    def edit(writer):
        writer.add_eot_token_id(77)
        writer.kv_data[0]["tokenizer.ggml.add_bos_token"].value = adds_bos

    file, model = toy_gguf(tmp_path, "qwen2", edit=edit)
    write_dequantized(file, tmp_path / "out")
    original, written = (hf_tokenizer(str(tmp_path / name)) for name in ("qwen2", "out"))
    text = "The answer  is 12345, naïvely."
    start = [model.config.bos_token_id or 0] * adds_bos
    assert written.encode(text, add_eos=False) == start + original.encode(text, add_bos=False, add_eos=False)
    assert written.hf.chat_template == original.hf.chat_template
    assert {77, *original.stop_tokens} <= set(written.stop_tokens)


def test_a_sentencepiece_vocabulary_splits_text_as_sentencepiece_does(tmp_path):
    texts = [message["content"] for row in demo_chats(40) for message in row["messages"]]
    options = {
        "model_type": "bpe",
        "vocab_size": 400,
        "byte_fallback": True,
        "user_defined_symbols": ["<end_of_turn>"],
    }
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts), model_prefix=tmp_path / "pieces", minloglevel=2, **options
    )
    pieces, ids = sentencepiece.SentencePieceProcessor(str(tmp_path / "pieces.model")), range(400)

    def edit(writer):
        writer.kv_data[0] = {key: x for key, x in writer.kv_data[0].items() if ".ggml." not in key}
        writer.add_tokenizer_model("llama")
        writer.add_token_list([pieces.id_to_piece(n) for n in ids])
        writer.add_token_scores([pieces.get_score(n) for n in ids])
        writer.add_token_types([2, 3, 3, 3, *(6 if pieces.is_byte(n) else 1 for n in ids[4:])])
        writer.add_unk_token_id(0)
        writer.add_bos_token_id(1)
        writer.add_eos_token_id(2)

    write_dequantized(toy_gguf(tmp_path, "llama", edit=edit)[0], tmp_path / "out")
    tokenizer, text = hf_tokenizer(str(tmp_path / "out")), "The answer is 12345, naïvely.<end_of_turn>"
    assert tokenizer.encode(text, add_eos=False) == pieces.encode(text, add_bos=True)
    assert {2, 3} <= set(tokenizer.stop_tokens)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"claimed": "phi3"}, "its architecture, phi3"),
        ({"claimed": "rwkv7"}, "its architecture, rwkv7"),
        ({"edit": lambda writer: writer.add_sliding_window(4)}, "attention.sliding_window"),
        ({"edit": lambda writer: writer.add_rope_dimension_count(8)}, "part of a head"),
        ({"edit": lambda writer: writer.add_tensor("output.bias", np.ones(4, "f"))}, "output.bias"),
        (
            {"edit": lambda writer: writer.add_tensor("rope_freqs.weight", np.full(16, 2, "f"))},
            "RoPE scaling",
        ),
        ({"edit": lambda writer: writer.tensors[0].pop("blk.0.attn_v.weight")}, "no tensor for .*v_proj"),
    ],
)
def test_what_would_be_misread_is_refused(tmp_path, options, reason):
    file, _ = toy_gguf(tmp_path, "qwen3", **options)
    with pytest.raises(UserError, match=f"{reason}.*llama-server -m .*URL"):
        write_dequantized(file, tmp_path / "out")
    assert not (tmp_path / "out").exists()
