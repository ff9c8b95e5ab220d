"""Configs for torchtune's own recipes, with its own builders and checkpointers, at the toys' sizes."""

import base64
import json
from pathlib import Path

import torchtune
from omegaconf import OmegaConf
from transformers.convert_slow_tokenizer import bytes_to_unicode

from support.runs import demo_chats, write_lines

RECIPES = Path(torchtune.__file__).parents[1] / "recipes"
KD = "knowledge_distillation_single_device"


def builder_sizes(folder):
    fields = json.loads((folder / "config.json").read_text())
    names = {
        "vocab_size": "vocab_size",
        "num_layers": "num_hidden_layers",
        "num_heads": "num_attention_heads",
        "num_kv_heads": "num_key_value_heads",
        "embed_dim": "hidden_size",
        "intermediate_dim": "intermediate_size",
        "norm_eps": "rms_norm_eps",
    }
    rope = {"rope_base": fields["rope_parameters"]["rope_theta"], "max_seq_len": 2048}
    return {argument: fields[field] for argument, field in names.items()} | rope


def model_block(folder, lora):
    """For a Llama toy."""
    if json.loads((folder / "config.json").read_text())["tie_word_embeddings"]:
        family, extra = "llama3_2", {"scale_factor": 1}
    else:
        family, extra = "llama3", {}
    block = {"_component_": f"torchtune.models.{family}.{'lora_' * lora}{family}"} | extra
    adapters = {"lora_attn_modules": ["q_proj", "k_proj", "v_proj"], "apply_lora_to_mlp": True}
    return block | builder_sizes(folder) | (adapters | {"lora_rank": 4, "lora_alpha": 8} if lora else {})


def checkpointer_block(folder):
    is_tied = json.loads((folder / "config.json").read_text())["tie_word_embeddings"]
    return {
        "_component_": "torchtune.training.FullModelHFCheckpointer",
        "checkpoint_dir": str(folder),
        "checkpoint_files": ["model.safetensors"],
        "output_dir": "${output_dir}",
        "model_type": "LLAMA3_2" if is_tied else "LLAMA3",
    }


def stock_config(folder, toys, recipe=KD, rows=None, **changes):
    """Writes a config. Only the tokenizer is tt_ext's: torchtune has none for the toys."""
    folder.mkdir(exist_ok=True)
    config = {
        "output_dir": str(folder / "out"),
        "model": model_block(toys.student, lora=not recipe.startswith("full")),
        "checkpointer": checkpointer_block(toys.student),
        "tokenizer": {
            "_component_": "tt_ext.data.hf_tokenizer",
            "source": str(toys.student),
            "max_seq_len": 512,
        },
        "dataset": {
            "_component_": "torchtune.datasets.chat_dataset",
            "source": "json",
            "data_files": str(write_lines(folder / "rows.jsonl", rows or demo_chats(4))),
            "split": "train",
            "conversation_column": "messages",
            "conversation_style": "openai",
            "cache_dir": str(folder / "arrow"),
        },
        "loss": {"_component_": "torchtune.modules.loss.CEWithChunkedOutputLoss"},
        "optimizer": {"_component_": "torch.optim.AdamW", "lr": 1e-3},
        "lr_scheduler": {
            "_component_": "torchtune.training.get_cosine_schedule_with_warmup",
            "num_warmup_steps": 0,
        },
        "metric_logger": {
            "_component_": "torchtune.training.metric_logging.DiskLogger",
            "log_dir": "${output_dir}",
            "filename": "log.txt",
        },
        "seed": 0,
        "shuffle": False,
        "batch_size": 1,
        "gradient_accumulation_steps": 1,
        "epochs": 1,
        "max_steps_per_epoch": None,
        "resume_from_checkpoint": False,
        "enable_activation_checkpointing": False,
        "compile": False,
        "device": "cpu",
        "dtype": "fp32",
    }
    if recipe.startswith("knowledge"):
        config["teacher_model"] = model_block(toys.teacher, lora=False)
        config["teacher_checkpointer"] = checkpointer_block(toys.teacher)
        config["kd_loss"] = {"_component_": "torchtune.modules.loss.ForwardKLWithChunkedOutputLoss"}
    if recipe.startswith("full"):
        config["optimizer_in_bwd"] = False
    if changes.get("dataset", {}).get("_component_"):
        del config["dataset"]
    OmegaConf.save(OmegaConf.merge(config, changes), folder / "config.yaml")
    return str(folder / "config.yaml")


def swaps(toys, folder, recipe):
    """Every tt_ext component that this recipe can take."""
    builder = model_block(toys.student, lora=not recipe.startswith("full"))["_component_"]
    found = {
        "model": {"_component_": "tt_ext.attention.device_aware", "builder": builder},
        "optimizer": {"_component_": "tt_ext.guard.AdamW"},
        "loss": {"_component_": "tt_ext.losses.CEWithChunkedOutputLoss"},
        "dataset": {"_component_": "tt_ext.data.auto_dataset", "source": str(folder / "rows.jsonl")},
    }
    return found | (
        {
            "kd_loss": {"_component_": "tt_ext.losses.DistillLoss"},
            "teacher_checkpointer": {
                "_component_": "tt_ext.teacher.VocabCheckedCheckpointer",
                "student_dir": "${checkpointer.checkpoint_dir}",
            },
        }
        if recipe == KD
        else {}
    )


def logged(folder, name):
    lines = (folder / "out/log.txt").read_text().splitlines()
    return [float(dict(pair.split(":") for pair in line.split("|")[1].split())[name]) for line in lines]


def as_tiktoken(source, folder):
    byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}
    vocabulary = json.loads((source / "tokenizer.json").read_text())["model"]["vocab"]
    lines = [
        base64.b64encode(bytes(map(byte_of.get, token))) + b" %d\n" % n for token, n in vocabulary.items()
    ]
    (folder / "tokenizer.model").write_bytes(b"".join(lines))
