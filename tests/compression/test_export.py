"""Exports through real runs. transformers reads each, and must find the weights that the last validation ran with."""

import json
import re

import gguf
import pytest
import torch
from support import exports
from support.families import write_tiny
from support.runs import ALL_WEIGHTS, CONFIG, demo_chats, weights_in
from tokenizers import normalizers

from tt_ext.cli import main
from tt_ext.compression.gguf.writer import GgufModel
from tt_ext.errors import UserError
from tt_ext.models.interface import CausalLM
from tt_ext.training import distill

Q4_0, RESUME = "qat.scheme=q4_0", "resume_from_checkpoint=True"
LORA = "model.train_tokens=[6]"


@pytest.fixture(scope="module")
def students(tmp_path_factory):
    root = tmp_path_factory.mktemp("students")
    return lambda family: (
        root / family if (root / family).exists() else exports.write_student(root / family, family)
    )


@pytest.fixture
def train(run, monkeypatch):
    """Returns the result, and the student's parameters during its last forward pass, by their stored names."""
    seen, hidden_states = {}, CausalLM.hidden_states

    def watched(model, *arguments):
        if model.config.role == "student":
            name_of = model.backbone.checkpoint.final_name
            parameters = model.module.named_parameters()
            seen.update(
                {
                    name_of(n): p.detach().clone()
                    for n, p in parameters
                    if not re.search("lora_|_rows|projector", n)
                }
            )
        return hidden_states(model, *arguments)

    def trained(student, *overrides):
        settings = (
            f"student={student}",
            "teacher=null",
            "kd_ratio=0",
            run.data(demo_chats(2)),
            "val_data=0.5",
            "max_steps=1",
        )
        return distill(CONFIG, run.toys.settings(run.root / "run", *settings, *overrides)), seen

    monkeypatch.setattr(CausalLM, "hidden_states", watched)
    return trained


def assert_holds(path, seen):
    def in_text_model(name):
        return name.replace("language_model.model.", "model.").replace("model.language_model.", "model.")

    source = json.loads((path.parent / "run.json").read_text())["config"]["student"]
    model = exports.read_by_transformers(path, source)
    found = {in_text_model(name): tensor for name, tensor in model.state_dict().items()}
    assert seen
    for name, expected in seen.items():
        tensor = found[in_text_model(name)]
        if "gemma" in model.config.model_type and name.endswith("norm.weight"):
            tensor, expected = (
                1 + tensor,
                1 + expected,
            )  # This is what Gemma computes with, and what GGUF stores.
        assert torch.equal(tensor.float().view(torch.int32), expected.view(torch.int32)), name


def export(output_dir, target, *arguments):
    main(["export", str(output_dir), "--to", str(target), *arguments])
    return target


def assert_is_of_step(result, step):
    other = export(result.output_dir, result.output_dir.parent / f"{step}.gguf", "--step", str(step))
    assert result.gguf_file.read_bytes() == other.read_bytes()


def fields_of(file):
    return {key: field.contents() for key, field in gguf.GGUFReader(file).fields.items()}


def cases(schemes):
    """Each family with each scheme, and with both LoRA and all weights. `make soak` has the other pairings."""
    return [
        pytest.param(family, scheme, trained, marks=[pytest.mark.soak] * ((a + b + c) % 2))
        for a, family in enumerate(exports.FAMILIES)
        for b, scheme in enumerate(schemes)
        for c, trained in enumerate((LORA, ALL_WEIGHTS))
    ]


@pytest.mark.parametrize(("family", "scheme", "trained"), cases(["q4_0", "q8_0"]))
def test_the_gguf_file_and_final_are_the_trained_model(train, students, family, scheme, trained):
    result, seen = train(students(family), f"qat.scheme={scheme}", trained)
    assert result.gguf_file == result.output_dir / "final.gguf"
    assert_holds(result.gguf_file, seen)
    assert_holds(result.model_dir, seen)
    for tensor in gguf.GGUFReader(result.gguf_file).tensors:
        kind = "F32" if len(tensor.shape) == 1 else scheme.upper() if "blk." in tensor.name else "Q8_0"
        assert tensor.tensor_type.name == kind, tensor.name


@pytest.mark.slow
@pytest.mark.parametrize(("family", "scheme", "trained"), cases(["w4a16", "nvfp4"]))
def test_the_compressed_tensors_folder_is_the_trained_model(train, students, family, scheme, trained):
    result, seen = train(students(family), f"qat.scheme={scheme}", trained)
    assert result.gguf_file is None
    assert_holds(result.model_dir, seen)
    # What vLLM's loaders of these two schemes make room for.
    wanted = {
        "w4a16": {"packed": torch.int32, "scale": torch.bfloat16, "shape": torch.int64},
        "nvfp4": {"packed": torch.uint8, "scale": torch.float8_e4m3fn, "global_scale": torch.float32},
    }[scheme]
    stored = weights_in(result.model_dir)
    assert {
        name.partition(".weight_")[2]: x.dtype for name, x in stored.items() if "0.mlp.up_proj.w" in name
    } == wanted
    assert json.loads((result.model_dir / "config.json").read_text())["dtype"] == "bfloat16"


@pytest.mark.parametrize("scheme", ["q4_0", pytest.param("nvfp4", marks=pytest.mark.slow)])
def test_the_command_writes_what_the_run_did(train, toys, tmp_path, scheme):
    result, _ = train(toys.student, f"qat.scheme={scheme}", ALL_WEIGHTS, "dtype=bf16")
    folder = export(result.output_dir, tmp_path / "model")
    for name in ("model.safetensors", "config.json"):
        assert (folder / name).read_bytes() == (result.model_dir / name).read_bytes()
    if scheme == "q4_0":
        assert (
            export(result.output_dir, tmp_path / "model.gguf").read_bytes() == result.gguf_file.read_bytes()
        )
    else:
        with pytest.raises(SystemExit):
            export(result.output_dir, tmp_path / "model.gguf")
        assert not (tmp_path / "model.gguf").exists()


@pytest.mark.parametrize(("overrides", "kind"), [((), "Q8_0"), ((Q4_0,), "Q4_0")])
def test_a_run_without_qat_is_rounded_as_by_gguf(train, toys, tmp_path, overrides, kind):
    result, _ = train(toys.student, "model.use_dora=True")  # which qat itself refuses
    assert result.gguf_file is None
    file = export(result.output_dir, tmp_path / "new/model.gguf", *overrides)
    found = exports.read_by_transformers(file, toys.student).state_dict()
    for name, tensor in weights_in(result.model_dir).items():
        stored_as = gguf.GGMLQuantizationType[
            "F32" if tensor.dim() == 1 else kind if "layers" in name else "Q8_0"
        ]
        assert (
            found[name].numpy() == gguf.dequantize(gguf.quantize(tensor.numpy(), stored_as), stored_as)
        ).all()
    written = file.read_bytes()
    with pytest.raises(SystemExit):
        export(result.output_dir, file, "qat.scheme=q8_0")
    assert [path.read_bytes() for path in file.parent.iterdir()] == [written]


@pytest.mark.slow
def test_another_scheme_leaves_the_runs_own_keys_behind(train, toys, tmp_path):
    result, _ = train(toys.student, "qat.scheme=w4a16", "qat.group_size=32")
    file = export(result.output_dir, tmp_path / "model.gguf", "qat.scheme=q8_0")
    assert fields_of(file)["general.file_type"] == gguf.LlamaFileType.MOSTLY_Q8_0


def test_no_card_passes_other_weights_for_the_trained_model(train, toys, tmp_path, capsys):
    result, _ = train(toys.student, Q4_0)
    other = export(result.output_dir, tmp_path / "other", "qat.scheme=w4a16", "qat.group_size=32")
    assert "not the trained model" in "".join(capsys.readouterr())
    final, adapter, card = (
        (folder / "README.md").read_text() for folder in (result.model_dir, result.adapter_dir, other)
    )
    assert ["loss: not measured" in text for text in (final, adapter, card)] == [False, True, True]
    assert "Stored: as w4a16, in groups of 32" in card and "not the trained model" in adapter
    for override in ("export_dtype=bf16", "qat.calibration_tokens=64"):
        with pytest.raises(SystemExit):
            export(result.output_dir, tmp_path / "model.gguf", override)
        assert override.partition("=")[0] in "".join(capsys.readouterr())


def test_an_adapter_alone_is_refused_and_the_advice_for_another_scheme_works(train, toys, tmp_path):
    with pytest.raises(UserError, match="save_adapter_weights_only=False"):
        train(toys.student, "qat.scheme=nvfp4", "save_adapter_weights_only=True")
    result, _ = train(toys.student, "qat.scheme=nvfp4")
    with pytest.raises(UserError, match=r"--to OLD qat\.scheme=null"):
        train(toys.student, RESUME, Q4_0)
    old = export(result.output_dir, tmp_path / "old", "qat.scheme=null")
    assert train(old, Q4_0, f"output_dir={tmp_path / 'new'}")[0].gguf_file.is_file()


def test_a_new_run_writes_through_a_link(train, toys, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/final.gguf").symlink_to(tmp_path / "elsewhere.gguf")
    assert train(toys.student, Q4_0)[0].gguf_file.is_symlink()
    assert fields_of(tmp_path / "elsewhere.gguf")["general.file_type"] == gguf.LlamaFileType.MOSTLY_Q4_0


@pytest.mark.slow
def test_a_longer_run_replaces_its_own_file_and_keeps_the_users(train, toys):
    file = train(toys.student, Q4_0)[0].gguf_file
    assert_is_of_step(train(toys.student, RESUME, "max_steps=2")[0], 2)
    assert list(file.parent.glob("*.gguf")) == [file]
    file.write_bytes(b"edited")
    assert_is_of_step(train(toys.student, RESUME, "max_steps=3")[0], 3)
    assert file.with_name("kept_final.gguf").read_bytes() == b"edited"


def test_a_file_of_an_earlier_step_does_not_pass_for_the_new_one(train, toys):
    folder = train(toys.student)[0].output_dir
    export(folder, folder / "final.gguf")
    train(toys.student, RESUME, "max_steps=2")
    assert [path.name for path in folder.glob("*.gguf")] == ["final_earlier.gguf"]


def test_a_new_run_does_not_start_over_a_users_file(train, toys, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/final.gguf").write_text("mine")
    with pytest.raises(UserError, match=r"would replace its final\.gguf"):
        train(toys.student, Q4_0)


@pytest.mark.slow
def test_a_full_disk_leaves_the_earlier_file_and_a_resume_finishes(train, toys, monkeypatch):
    file = train(toys.student, Q4_0, "save_adapter_weights_only=True")[0].gguf_file
    earlier = file.read_bytes()

    def fail(*_):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch, pytest.raises(UserError, match="No space left"):
        patch.setattr(gguf.GGUFWriter, "write_tensors_to_file", fail)
        train(toys.student, RESUME, "max_steps=2")
    assert file.read_bytes() == earlier
    assert not list(file.parent.glob(".*partial"))
    assert_is_of_step(train(toys.student, RESUME, "max_steps=2")[0], 2)


def test_another_family_gets_the_commands_and_values_that_round_to_themselves(train, tmp_path, capsys):
    result, seen = train(write_tiny(tmp_path / "student", "granite", **exports.SIZES), Q4_0)
    assert result.gguf_file is None
    assert f"convert_hf_to_gguf.py {result.model_dir} --outtype f32" in "".join(capsys.readouterr())
    assert_holds(result.model_dir, seen)
    for name, tensor in weights_in(result.model_dir).items():
        kind = gguf.GGMLQuantizationType[
            "F32" if tensor.dim() == 1 else "Q4_0" if "layers" in name else "Q8_0"
        ]
        assert (tensor.numpy() == gguf.dequantize(gguf.quantize(tensor.numpy(), kind), kind)).all()


def test_a_base_student_gets_the_template_and_end_token_that_it_learned(train, toys, tmp_path):
    tokenizer = exports.split_by(exports.LLAMA3_SPLIT, True, bos="<|endoftext|>", template=None)
    tokenizer.eos_token = "<|endoftext|>"
    student = exports.write_student(tmp_path / "student", "llama", tokenizer, eos_token_id=0)
    (template := tmp_path / "template.jinja").write_text(exports.CHAT_TEMPLATE)
    fields = fields_of(train(student, Q4_0, f"tokenizer.chat_template={template}")[0].gguf_file)
    assert fields["tokenizer.chat_template"] == exports.CHAT_TEMPLATE
    assert (fields["tokenizer.ggml.eos_token_id"], fields["tokenizer.ggml.eos_token_ids"]) == (2, [2, 0])
    assert fields["tokenizer.ggml.pre"] == "llama-bpe"
    assert fields["tokenizer.ggml.add_bos_token"] is False  # The template prints none.
    assert str(tmp_path) not in str(fields)


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("mistral", {"llama.context_length": 512, "tokenizer.ggml.add_space_prefix": False}),
        ("qwen2", {"qwen2.rope.scaling.type": "yarn", "qwen2.rope.scaling.original_context_length": 256}),
        ("gemma3", {"gemma3.attention.sliding_window_pattern": 2, "gemma3.rope.freq_base_swa": 100}),
    ],
)
def test_windows_and_rope_are_recorded(students, tmp_path, family, expected):
    assert (
        expected.items() <= fields_of(exports.write_gguf(students(family), tmp_path / "model.gguf")).items()
    )


def test_what_cannot_be_exported_is_refused_before_training(train, toys, tmp_path):
    student = exports.write_student(tmp_path / "student", "llama", exports.split_by(r"\w+|\W"))
    with pytest.raises(UserError, match="cannot split text"):
        train(student, Q4_0)
    with pytest.raises(UserError, match="Set export_dtype=null"):
        train(toys.student, Q4_0, "export_dtype=bf16")
    assert not list(tmp_path.glob("run/checkpoints/*"))


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("gemma3_text", {"query_pre_attn_scalar": 5}, "query_pre_attn_scalar=5"),
        ("gemma3_text", {"layer_types": ["full_attention", *["sliding_attention"] * 2]}, "layer_types"),
        ("qwen2", {"rope_parameters": exports.YARN | {"beta_fast": 8.0}}, "YaRN"),
        ("qwen3", {"rope_parameters": exports.LLAMA3_ROPE}, "rope_type of default, linear, yarn,"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act"),
    ],
)
def test_a_config_that_llama_cpp_would_run_differently_is_refused(tmp_path, family, changes, cause):
    with pytest.raises(UserError, match=cause):
        GgufModel(exports.write_student(tmp_path, family, **changes), "the student")


@pytest.mark.parametrize(
    ("tokenizer", "cause"),
    [
        (lambda: exports.split_by(exports.QWEN2_SPLIT, ignore_merges=True), "ignore_merges=True"),
        (lambda: exports.split_by(exports.QWEN2_SPLIT, normalizer=normalizers.Lowercase()), "Lowercase"),
        (lambda: exports.sentencepiece("always", "<s>a</s> b"), "reads the chat"),
    ],
)
def test_a_tokenizer_that_llama_cpp_cannot_reproduce_is_refused(tmp_path, tokenizer, cause):
    with pytest.raises(UserError, match=cause):
        GgufModel(exports.write_student(tmp_path, "llama", tokenizer()), "the student")
