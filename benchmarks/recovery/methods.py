"""The trainers. Each trains until its clock runs out, and returns the student as a transformers model."""

import importlib.util
import json
import runpy
import shutil
from pathlib import Path
from unittest import mock

import datasets
import peft
import transformers
import trl
from omegaconf import OmegaConf

from benchmarks.common import HERE, write_lines
from benchmarks.recovery.clock import Stopwatch
from benchmarks.recovery.tasks import load
from tt_ext import api
from tt_ext.compression.pruning import search
from tt_ext.compression.pruning.layerwise import Workspace
from tt_ext.teacher.cache.builder import CacheBuilder

_ENDLESS = 1_000_000  # updates or epochs
_MAX_SEQ_LEN = 1024


def fine_tuning(task, trial, clock, folder):
    rows, seconds = task.rows(trial.rows, trial.seed)
    clock.charge(seconds)
    return _with_trl(trl.SFTTrainer, trl.SFTConfig, task.trl_rows(rows), task, trial, clock, folder, {})


def trl_distillation(task, trial, clock, folder):
    """It is always on-policy, so it needs no answers."""
    rows = task.trl_prompts(task.rows(trial.rows, trial.seed)[0])
    settings = {"max_completion_length": task.max_new_tokens, "temperature": trial.temperature}
    settings["beta"] = {"forward_kl": 0.0, "jsd": 0.5, "reverse_kl": 1.0}[trial.divergence]
    classes = trl.DistillationTrainer, trl.DistillationConfig
    return _with_trl(*classes, rows, task, trial, clock, folder, settings, teacher_model=load(task.teacher))


def _with_trl(trainer_class, settings_class, rows, task, trial, clock, folder, settings, **arguments):
    transformers.set_seed(trial.seed)
    if trial.lora_rank:
        targets = ["q_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"] + [
            "k_proj"
        ] * trial.k_proj
        arguments["peft_config"] = peft.LoraConfig(
            r=trial.lora_rank,
            lora_alpha=trial.lora_scale * trial.lora_rank,
            target_modules=targets,
            task_type="CAUSAL_LM",
        )
    trainer = trainer_class(
        model=load(task.student),
        args=settings_class(
            str(folder),
            seed=trial.seed,
            max_steps=_ENDLESS,
            per_device_train_batch_size=trial.batch_size,
            optim="adamw_torch_fused",
            learning_rate=trial.lr,
            lr_scheduler_type="constant",
            adam_beta1=trial.beta1,
            adam_beta2=trial.beta2,
            weight_decay=0.0,
            max_grad_norm=trial.clip or 0.0,
            gradient_checkpointing=False,
            bf16=False,
            use_cpu=True,
            save_strategy="no",
            disable_tqdm=True,
            report_to=[],
            **settings,
        ),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=transformers.AutoTokenizer.from_pretrained(task.student, padding_side="left"),
        **arguments,
    )
    with clock.running():
        trainer.train()
    if not trial.lora_rank:
        return trainer.model
    # The trainer replaces its model's `forward`, so the adapter goes onto a fresh one.
    trainer.model.save_pretrained(folder / "adapter")
    return peft.PeftModel.from_pretrained(load(task.student), folder / "adapter").merge_and_unload()


def stock_kd(task, trial, clock, folder):
    """torchtune's recipe trains only LoRA."""
    rows, seconds = task.rows(trial.rows, trial.seed)
    clock.charge(seconds)
    config = OmegaConf.load(HERE / "stock_kd.yaml")
    config.student, config.teacher, config.output_dir = (
        str(task.student),
        str(task.teacher),
        str(folder / "run"),
    )
    config.data = str(write_lines(folder / "rows.jsonl", rows))
    config.dataset = {"_component_": "tt_ext.data.auto_dataset", "source": config.data}
    config.model.merge_with(_torchtune_shape(task.student) | _lora(trial))
    config.teacher_model.merge_with(_torchtune_shape(task.teacher))
    # The chunked losses save memory, but would read both heads eight times in each of these small updates.
    config.loss = {"_component_": "torch.nn.CrossEntropyLoss"}
    config.kd_loss = {"_component_": "torchtune.modules.loss.ForwardKLLoss"}
    config.optimizer, config.kd_ratio, config.batch_size = _adamw(trial), trial.kd_ratio, trial.batch_size
    # The recipe needs a scheduler. Over so many epochs, the start of its cosine is a constant.
    config.epochs, config.lr_scheduler.num_warmup_steps = _ENDLESS, 0
    config.seed, config.shuffle = trial.seed, True
    # It divides the gradient of a mean loss by the number of tokens again, and clips after that.
    config.clip_grad_norm = trial.clip and trial.clip / (trial.batch_size * task.supervised_tokens)
    # torchtune's recipes are scripts beside its package, and refuse to be imported.
    recipes = Path(importlib.util.find_spec("torchtune").origin).parents[1] / "recipes"
    script = runpy.run_path(str(recipes / "knowledge_distillation_single_device.py"))
    recipe = script["KDRecipeSingleDevice"](config)
    recipe.setup(config)
    # It saves after each epoch, which must not count against it.
    with mock.patch.object(recipe, "save_checkpoint"), clock.running():
        recipe.train()
    recipe.total_epochs = 1
    recipe.save_checkpoint(epoch=0)
    # Beside the merged weights it writes the adapter, which transformers would load in their place.
    (folder / "run/epoch_0/adapter_config.json").unlink()
    return load(folder / "run/epoch_0")


def _torchtune_shape(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    return {
        "vocab_size": config.vocab_size,
        "num_layers": config.num_hidden_layers,
        "num_heads": config.num_attention_heads,
        "num_kv_heads": config.num_key_value_heads,
        "embed_dim": config.hidden_size,
        "intermediate_dim": config.intermediate_size,
        "norm_eps": config.rms_norm_eps,
        "rope_base": config.rope_parameters["rope_theta"],
    }


def _lora(trial):
    if not trial.lora_rank:
        return {"lora_rank": None}
    return {
        "lora_rank": trial.lora_rank,
        "lora_alpha": trial.lora_scale * trial.lora_rank,
        "lora_attn_modules": ["q_proj", "v_proj", "output_proj"] + ["k_proj"] * trial.k_proj,
    }


def _adamw(trial):
    settings = {"lr": trial.lr, "betas": [trial.beta1, trial.beta2], "weight_decay": 0.0, "fused": True}
    return {"_component_": "torch.optim.AdamW", **settings}


def tt_ext_refit(task, trial, clock, folder):
    """As `tt_ext/compress` does it: `tt_ext/prune` makes the cut and refits it, and training starts from that."""
    rows, student = task.rows(trial.refit_rows, trial.seed)[0], folder / "refitted"
    clock.charge(_prune_and_refit(task, rows, trial.seed, student))
    return tt_ext(task, trial, clock, folder, student)


def tt_ext(task, trial, clock, folder, student=None):
    """Through `tt_ext.api`, with the guard on. The student is the one that the run exports."""
    rows, seconds = task.rows(trial.rows, trial.seed)
    clock.charge(0 if trial.off_policy_updates == 0 else seconds)
    run = {
        "student": str(student or task.student),
        "teacher": str(task.teacher) if trial.kd_ratio else None,
        "data": str(write_lines(folder / "rows.jsonl", rows)),
        "output_dir": str(folder / "run"),
    }
    settings = {f"model.{key}": value for key, value in _lora(trial).items()} | {
        "val_data": None,
        "tokenizer.max_seq_len": _MAX_SEQ_LEN,
        "dataset.packed": False,
        "kd_ratio": trial.kd_ratio,
        "kd_loss.divergence": trial.divergence,
        "kd_loss.temperature": trial.temperature,
        "optimizer": _adamw(trial),
        "lr_scheduler": None,
        "clip_grad_norm": trial.clip,
        "batch_size": trial.batch_size,
        "max_steps": _ENDLESS,
        "seed": trial.seed,
        "device": "cpu",
        "export_dtype": "fp32",
        "save_every_n_steps": None,
        "save_every_n_minutes": None,
    }
    if trial.off_policy_updates is not None:
        settings["on_policy"] = {
            "fraction": 1,
            "start": trial.off_policy_updates / _ENDLESS,
            "divergence": "reverse_kl",
            "lr_factor": trial.on_policy_lr_factor,
            "max_new_tokens": task.max_new_tokens,
        }
    if trial.cache:
        cache = task.folder / f"cache_{trial.rows}_{trial.seed}"
        settings["teacher_cache"] = str(cache)
        clock.charge(_fill_cache(cache, run, settings))

    class StopInTime:
        def on_step(self, _metrics):
            if clock.is_up:
                raise api.StopTraining

    with clock.running(interrupt=False):
        result = api.distill(run, settings, callbacks=[StopInTime()])
    return load(result.model_dir)


def _prune_and_refit(task, rows, seed, output):
    """Drops the layers that the damaged model lacks. Returns the seconds of the refit, without loading or saving."""
    teacher, damaged = (load(folder).model for folder in (task.teacher, task.student))
    kept = {tuple(layer.input_layernorm.weight.tolist()) for layer in damaged.layers}
    dropped = [
        n for n, x in enumerate(teacher.layers) if tuple(x.input_layernorm.weight.tolist()) not in kept
    ]
    block = {"output": str(output), "samples": len(rows), "drop_layers": dropped}
    block["intermediate_size"] = damaged.config.intermediate_size
    seconds, refit = [], search.narrow_and_refit

    def timed(*arguments):
        stopwatch = Stopwatch()
        with mock.patch.object(Workspace, "on_layer", lambda _: stopwatch.read()):
            refit(*arguments)
        seconds.append(stopwatch.read())

    with mock.patch.object(search, "narrow_and_refit", timed):
        api.prune(
            {"teacher": str(task.teacher), "data": rows, "prune": block}, {"seed": seed, "device": "cpu"}
        )
    return sum(seconds)


def _fill_cache(cache, run, settings):
    """The seconds that it takes, without loading the teacher. Trials on the same rows share it, and each is charged."""
    record, build = cache.with_suffix(".json"), CacheBuilder.build

    def timed(*arguments):
        stopwatch = Stopwatch()
        build(*arguments)
        seconds.append(stopwatch.read())

    if not record.exists():
        seconds = []
        shutil.rmtree(cache, ignore_errors=True)  # The time of a resumed one would be too short.
        with mock.patch.object(CacheBuilder, "build", timed):
            api.cache_teacher(run, settings)
        record.write_text(json.dumps(sum(seconds)))
    return json.loads(record.read_text())
