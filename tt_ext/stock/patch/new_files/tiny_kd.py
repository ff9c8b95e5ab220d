"""The single-device KD recipe on a tiny random model, on the CPU."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import torch
import torchtune
from omegaconf import OmegaConf
from torchtune.models.llama2 import llama2

SIZES = {
    "vocab_size": 32,
    "num_layers": 1,
    "num_heads": 2,
    "num_kv_heads": 2,
    "embed_dim": 16,
    "max_seq_len": 32,
}
ROW = {"tokens": list(range(1, 17)), "labels": [-100] * 6 + list(range(7, 17))}


def tokenizer():
    return SimpleNamespace(pad_id=0)


def dataset(_tokenizer, rows):
    return OmegaConf.to_container(OmegaConf.create(rows))


def recipe_globals(kind):
    root = Path(torchtune.__file__).parent.parent
    return runpy.run_path(str(root / "recipes" / f"knowledge_distillation_{kind}.py"))


def _checkpointer(folder, name, seed):
    (folder / name).mkdir(exist_ok=True)
    torch.manual_seed(seed)
    torch.save(llama2(**SIZES).state_dict(), folder / name / "model.pt")
    return {
        "_component_": "torchtune.training.FullModelTorchTuneCheckpointer",
        "checkpoint_dir": str(folder / name),
        "checkpoint_files": ["model.pt"],
        "output_dir": str(folder / "out"),
        "model_type": "LLAMA2",
    }


def set_up(folder, rows=(ROW,), **settings):
    cfg = {
        "output_dir": str(folder / "out"),
        "model": {
            "_component_": "torchtune.models.llama2.lora_llama2",
            "lora_attn_modules": ["v_proj"],
            "apply_lora_to_mlp": False,
            "lora_rank": 2,
            "lora_alpha": 4,
            **SIZES,
        },
        "teacher_model": {"_component_": "torchtune.models.llama2.llama2", **SIZES},
        "checkpointer": _checkpointer(folder, "student", 0),
        "teacher_checkpointer": _checkpointer(folder, "teacher", 1),
        "tokenizer": {"_component_": f"{__name__}.tokenizer"},
        "dataset": {"_component_": f"{__name__}.dataset", "rows": list(rows)},
        "loss": {"_component_": "torchtune.modules.loss.CEWithChunkedOutputLoss"},
        "kd_loss": {
            "_component_": "torchtune.modules.loss.ForwardKLWithChunkedOutputLoss"
        },
        "optimizer": {"_component_": "torch.optim.SGD", "lr": 1.0},
        "lr_scheduler": {
            "_component_": "torchtune.training.get_cosine_schedule_with_warmup",
            "num_warmup_steps": 0,
        },
        "metric_logger": {
            "_component_": "torchtune.training.metric_logging.StdoutLogger"
        },
        "device": "cpu",
        "dtype": "fp32",
        "log_level": "INFO",
        "seed": 0,
        "shuffle": False,
        "epochs": 1,
        "batch_size": 1,
        "max_steps_per_epoch": None,
        "gradient_accumulation_steps": 1,
        "resume_from_checkpoint": False,
        "enable_activation_checkpointing": False,
        "compile": False,
    }
    cfg = OmegaConf.merge(cfg, settings)
    recipe = recipe_globals("single_device")["KDRecipeSingleDevice"](cfg)
    recipe.setup(cfg)
    return recipe


def trained_weights(recipe):
    trained = [p for p in recipe._model.parameters() if p.requires_grad]
    return torch.cat([p.detach().flatten() for p in trained])
