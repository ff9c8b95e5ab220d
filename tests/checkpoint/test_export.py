import json
import shutil

import peft
import pytest
import tokenizers
import torch
import transformers
from support import oracle
from support.runs import demo_chats, edit_json, weights_in

from tt_ext.guard.toys import CHAT_TEMPLATE, write_toy
from tt_ext.models import export


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3"])
def test_both_exports_are_the_trained_student(run, tmp_path, family):
    student, rows = write_toy(tmp_path / family, family), demo_chats(3)
    data = run.data(rows)
    adapters = (
        "model.lora_attn_modules=[q_proj,k_proj,v_proj,output_proj]",
        "model.apply_lora_to_output=True",
    )
    output = run(f"student={student}", data, f"val_{data}", *adapters, "optimizer.lr=0.02")
    before, after = (line["val_class_loss"] for line in output.validations)
    assert before - after > 0.05
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(output.folder / "adapter")
    for model in (oracle.load(output.folder / "final"), adapted):
        logits, targets = oracle.supervised_logits(model, output.folder / "final", rows)
        assert torch.nn.functional.cross_entropy(logits, targets).item() == pytest.approx(after, rel=1e-5)
    assert output.weights.keys() == weights_in(student).keys()


def test_a_base_student_gets_the_template_and_the_end_token_that_it_learned(run, toys, tmp_path):
    base = shutil.copytree(toys.student, tmp_path / "base")
    (base / "chat_template.jinja").unlink()
    edit_json(base / "tokenizer_config.json", lambda r: r.update(eos_token="<|endoftext|>"))
    for name in ("config.json", "generation_config.json"):
        edit_json(base / name, lambda r: r.update(eos_token_id=0))
    folder = run(f"student={base}").folder
    for name in ("final", "adapter"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder / name)
        assert (tokenizer.chat_template, tokenizer.eos_token) == (CHAT_TEMPLATE, "<|im_end|>")
    assert oracle.load(folder / "final").generation_config.eos_token_id == [2, 0]

    # The model cards' examples stop at that token.
    def say_the_end_token(_head, _inputs, logits):
        passes.append(logits)
        logits[..., 2] = 99

    def pipeline(*args, **kwargs):
        generator = transformers.pipeline(*args, **kwargs)
        generator.model.get_output_embeddings().register_forward_hook(say_the_end_token)
        return generator

    for name in ("final", "adapter"):
        passes, card = [], (folder / name / "README.md").read_text()
        example = card.partition("import pipeline\n")[2].partition("```")[0]
        exec(example.replace("PATH_OR_HUB_ID", str(folder / name)), {"pipeline": pipeline})
        assert len(passes) == 1


def test_the_source_files_change_only_where_they_must(run, toys, tmp_path):
    """The source is as transformers 4 wrote it, which must still be able to read the export."""
    base = shutil.copytree(toys.student, tmp_path / "base")
    (base / "chat_template.jinja").unlink()
    tokens = {"eos_token": "<|endoftext|>", "additional_special_tokens": ["<|im_start|>", "<|im_end|>"]}
    config = tokens | {"tokenizer_class": "PreTrainedTokenizerFast", "extra_special_tokens": {}}
    (base / "tokenizer_config.json").write_text(json.dumps(config))
    (base / "special_tokens_map.json").write_text(json.dumps(tokens))
    edit_json(base / "generation_config.json", lambda r: r.update(eos_token_id=0))
    teacher = shutil.copytree(toys.teacher, tmp_path / "teacher")
    edit_json(teacher / "generation_config.json", lambda r: r.update(eos_token_id=[2, 1]))
    folder = run(f"student={base}", f"teacher={teacher}").folder
    changes = {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
    for name in ("final", "adapter"):
        written = json.loads((folder / name / "tokenizer_config.json").read_text())
        assert written == config | changes | {"chat_template": CHAT_TEMPLATE}
        assert json.loads((folder / name / "special_tokens_map.json").read_text()) == tokens | changes
        assert (folder / name / "tokenizer.json").read_bytes() == (base / "tokenizer.json").read_bytes()
    generation = oracle.load(folder / "final").generation_config
    assert (generation.eos_token_id, generation.pad_token_id) == ([2, 1, 0], 0)


def test_an_export_splits_text_as_the_run_did_whatever_class_the_source_names(run, toys, tmp_path):
    student, text = shutil.copytree(toys.student, tmp_path / "student"), "The answer is  42, isn't it?"
    edit_json(student / "tokenizer_config.json", lambda r: r.update(tokenizer_class="LlamaTokenizerFast"))
    in_file = tokenizers.Tokenizer.from_file(str(student / "tokenizer.json")).encode(text).ids
    folder = run(f"student={student}", "max_steps=1").folder
    for name in ("final", "adapter"):
        assert transformers.AutoTokenizer.from_pretrained(folder / name).encode(text) == in_file


def test_a_students_own_template_is_also_in_tokenizer_config(run):
    config = json.loads((run().folder / "final/tokenizer_config.json").read_text())
    assert config["chat_template"] == CHAT_TEMPLATE


def test_a_large_model_is_written_in_shards_and_can_be_a_student_again(run, monkeypatch):
    whole = run()
    monkeypatch.setattr(export, "_SHARD_BYTES", 30_000)
    sharded = run()
    assert len(list(sharded.folder.glob("final/model-*"))) > 2
    torch.testing.assert_close(*(oracle.load(x.folder / "final").state_dict() for x in (whole, sharded)))
    assert run(f"student={sharded.folder}/final").steps[0]["loss"] < whole.steps[0]["loss"]


def test_adapter_alone(run):
    folder = run("save_adapter_weights_only=True").folder
    assert (folder / "adapter/adapter_model.safetensors").is_file()
    assert not (folder / "final").exists()
