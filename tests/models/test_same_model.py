import json
import os
import shutil

import pytest
import torch
import transformers
from safetensors.torch import save_file
from support.peft_oracle import write_adapter
from support.runs import CONFIG, edit_json, edit_weights, weights_in
from support.stock import stock_config

from tt_ext.config.blocks import model_config
from tt_ext.config.loading import load_config
from tt_ext.errors import UserError
from tt_ext.guard.toys import write_toy
from tt_ext.models import digests, identity, weights
from tt_ext.models.build import build_model
from tt_ext.models.identity import ModelIdentity, identify
from tt_ext.runtime.world import World

WORLD = World(torch.device("cpu"))


def of(source, *overrides, known=None):
    config = load_config(CONFIG, [f"teacher={source}", *overrides])
    found = identify(model_config(config, "teacher"), WORLD, known=known)
    return ModelIdentity.from_json(json.loads(json.dumps(found.to_json())))


def differences(stored, now):
    return "\n".join(stored.differences(now, "teacher"))


@pytest.fixture
def teacher(toys, tmp_path):
    return shutil.copytree(toys.teacher, tmp_path / "teacher")


@pytest.fixture
def reads(monkeypatch):
    """The names of the tensors that are read from files."""
    names, read = [], weights.read_tensor
    for module in (weights, digests):
        monkeypatch.setattr(module, "read_tensor", lambda *given: names.append(given[1]) or read(*given))
    return names


def test_the_last_value_counts_though_the_edit_keeps_size_and_mtime(tmp_path, monkeypatch):
    monkeypatch.setattr(digests, "_CHUNK_VALUES", 2**18)
    file = tmp_path / "model.safetensors"
    save_file({"big": torch.ones(1100, 1024, dtype=torch.bfloat16)}, file)
    before, stat = of(tmp_path), file.stat()
    with file.open("r+b") as stream:
        stream.seek(-2, os.SEEK_END)
        stream.write(b"\x81")
    os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    after = of(tmp_path, known=before)
    assert after.fingerprint == before.fingerprint
    assert differences(before, after) == f"the teacher: {tmp_path} has other weights"


def test_an_unchanged_model_is_not_read_again(teacher, tmp_path, monkeypatch, reads):
    first = of(teacher)
    assert set(reads) == set(weights_in(teacher))
    reads.clear()
    assert of(teacher) == first
    monkeypatch.setenv("TT_EXT_CACHE", str(tmp_path / "new_machine"))
    assert of(teacher, known=first) == first
    assert not reads


def test_a_digest_cache_that_is_damaged_or_cannot_be_written_costs_only_time(teacher, tmp_path, monkeypatch):
    monkeypatch.setenv("TT_EXT_CACHE", str(tmp_path / "cache"))
    names, first = sorted(teacher.iterdir()), of(teacher)
    for entry in (tmp_path / "cache/digests").iterdir():
        edit_json(entry, lambda stored: stored["value"].update(digest="0"))
    assert of(teacher) == first
    monkeypatch.setenv("TT_EXT_CACHE", str(teacher / "config.json"))
    assert of(teacher) == first
    assert sorted(teacher.iterdir()) == names


def test_a_model_that_is_being_written_is_refused(teacher, monkeypatch):
    read = digests.read_tensor
    monkeypatch.setattr(digests, "read_tensor", lambda *given: given[0].touch() or read(*given))
    with pytest.raises(UserError, match="changed while it was read"):
        of(teacher)


def test_it_is_the_same_after_transformers_saves_it_in_shards_of_a_wider_dtype(tmp_path):
    old = write_toy(tmp_path / "old", family="qwen2", tie_word_embeddings=True)
    tensors = {name: x.bfloat16() for name, x in weights_in(old).items()}
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
    torch.save(tensors, old / "pytorch_model.bin")
    (old / "model.safetensors").unlink()

    def as_transformers_4_wrote_it(fields):
        fields.update(rope_theta=fields.pop("rope_parameters")["rope_theta"], rope_scaling=None)
        fields.update(sliding_window=4096, transformers_version="4.40.0", _name_or_path="/elsewhere")
        del fields["layer_types"]

    edit_json(old / "config.json", as_transformers_4_wrote_it)
    model = transformers.AutoModelForCausalLM.from_pretrained(old, dtype=torch.float32)
    model.save_pretrained(tmp_path / "new", max_shard_size="30KB")
    assert len(list((tmp_path / "new").glob("*.safetensors"))) > 1
    assert of(old).digest is not None
    assert differences(of(old), of(tmp_path / "new")) == ""


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"rms_norm_eps": 0.1}, "rms_norm_eps was 1e-06, and is 0.1"),
        ({"rope_parameters": {"rope_theta": 5.0}}, "rope_parameters.rope_theta was 10000.0, and is 5.0"),
        ({"max_position_embeddings": 99, "eos_token_id": 7, "use_cache": False, "dtype": "float16"}, None),
    ],
)
def test_the_config_counts_where_it_changes_the_logits(teacher, fields, expected):
    before = of(teacher)
    edit_json(teacher / "config.json", lambda record: record.update(fields))
    assert differences(before, of(teacher)) == (f"the teacher's config.json: {expected}" if expected else "")


def test_the_context_length_counts_where_rope_scales_with_it(teacher):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    edit_json(teacher / "config.json", lambda record: record.update(rope_parameters=rope))
    before = of(teacher)
    edit_json(teacher / "config.json", lambda record: record.update(max_position_embeddings=99))
    assert "max_position_embeddings was 8192, and is 99" in differences(before, of(teacher))


def test_the_quantization_counts(teacher):
    found = differences(of(teacher), of(teacher, "teacher_model.quantize=int8"))
    assert found == "teacher_model.quantize: it was none, and is int8"


def test_an_adapter_counts_with_its_base(teacher, tmp_path):
    adapter, other = (write_adapter(tmp_path / name, teacher) for name in "ab")
    stored = of(adapter)
    assert differences(stored, of(shutil.copytree(adapter, tmp_path / "copy"))) == ""
    assert f"the adapter {other} has other weights" in differences(stored, of(other))
    assert "lacks the adapter" in differences(stored, of(teacher))
    edit_weights(teacher, lambda tensors: tensors["model.norm.weight"].add_(1))
    assert f"the base model of {adapter} has other weights" in differences(stored, of(adapter))
    edit_json(adapter / "adapter_config.json", lambda fields: fields.update(lora_alpha=1))
    assert f"the adapter {adapter} has other weights" in differences(stored, of(adapter))


def test_every_byte_of_every_part_of_a_gguf_model_counts(tmp_path):
    first, second = (tmp_path / f"m-0000{n}-of-00002.gguf" for n in (1, 2))
    first.write_bytes(b"one"), second.write_bytes(b"two")
    before = of(first, "teacher_url=http://127.0.0.1:1")
    second.write_bytes(b"twO")
    assert "has other weights" in differences(before, of(first, "teacher_url=http://127.0.0.1:1"))


def test_a_hub_model_that_is_not_on_this_disk_is_known_by_its_name_and_commit(toys, monkeypatch):
    on_disk = {"a" * 40: toys.teacher, "b" * 40: toys.student}
    monkeypatch.setattr(identity, "downloaded_folder", lambda _source, commit: on_disk.get(commit))
    stored, other, absent = (of("o/n", f"teacher_model.revision={letter * 40}") for letter in "abc")
    assert "other weights" in differences(stored, other)
    assert "teacher_model.revision" in differences(stored, absent)
    assert differences(stored, of("o/n")) == ""
    assert differences(stored, of("o/m")) == "the teacher: it was o/n, and is o/m"


def test_a_stock_builder_has_the_same_weights_and_its_arguments_count(toys, tmp_path):
    def student(config, *overrides):
        config = load_config(config, list(overrides))
        return identify(
            model_config(config, "student"), WORLD, build_model(model_config(config), torch.float32).weights
        )

    config = stock_config(tmp_path, toys)
    stock, plain = student(config), student(CONFIG, f"student={toys.student}")
    assert stock.digest == plain.digest
    assert "model.rope_base" in stock.differences(student(config, "model.rope_base=5"), "student")[0]
    assert "model._component_" in stock.differences(plain, "student")[0]
