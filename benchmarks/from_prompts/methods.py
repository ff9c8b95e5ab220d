"""The five methods. Each trains until its `Clock` runs out, and returns the student as a transformers model."""

import contextlib
import importlib.util
import runpy
import time
from pathlib import Path
from unittest import mock

import datasets
import peft
import torch
import transformers
import trl
from omegaconf import OmegaConf
from torch.optim.optimizer import register_optimizer_step_post_hook

from benchmarks.common import HERE, STUDENT, TEACHER, read_lines
from benchmarks.from_prompts.task import MAX_NEW_TOKENS
from tt_ext.runtime.hub import model_folder
from tt_ext.training import distill
from tt_ext.training.trainer import Trainer

BATCH_SIZE, LEARNING_RATE = 8, 1e-3
_ENDLESS = 10_000  # steps or epochs
_LORA_TARGETS = ["q_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


class TimeIsUp(Exception):
    pass


def _interrupt():
    raise TimeIsUp


class Clock:
    """Counts CPU time from the start of the training loop, and ends it at the step nearest to the budget."""

    def __init__(self, budget):
        self.budget, self.seconds, self.steps = budget, 0.0, 0

    @contextlib.contextmanager
    def running(self, stop=_interrupt):
        started = time.process_time()

        def after_step(*_):
            self.seconds, self.steps = time.process_time() - started, self.steps + 1
            if self.seconds + self.seconds / self.steps / 2 >= self.budget:
                stop()

        with register_optimizer_step_post_hook(after_step), contextlib.suppress(TimeIsUp):
            yield


def load(source):
    return transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)


def _with_trl(trainer_class, settings_class, rows, seed, clock, folder, settings, **arguments):
    transformers.set_seed(seed)
    trainer = trainer_class(
        model=load(STUDENT),
        args=settings_class(
            str(folder),
            seed=seed,
            max_steps=_ENDLESS,
            per_device_train_batch_size=BATCH_SIZE,
            learning_rate=LEARNING_RATE,
            lr_scheduler_type="constant",
            weight_decay=0.01,
            gradient_checkpointing=False,
            bf16=False,
            use_cpu=True,
            save_strategy="no",
            report_to=[],
            **settings,
        ),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=transformers.AutoTokenizer.from_pretrained(STUDENT),
        peft_config=peft.LoraConfig(r=16, lora_alpha=32, target_modules=_LORA_TARGETS, task_type="CAUSAL_LM"),
        **arguments,
    )
    with clock.running():
        trainer.train()
    trainer.model.save_pretrained(folder / "adapter")
    return peft.PeftModel.from_pretrained(load(STUDENT), folder / "adapter").merge_and_unload()


def fine_tuning(data, seed, clock, folder):
    rows = [{"prompt": row["messages"][:-1], "completion": row["messages"][-1:]} for row in read_lines(data)]
    return _with_trl(trl.SFTTrainer, trl.SFTConfig, rows, seed, clock, folder, {})


def trl_on_policy(data, seed, clock, folder):
    """Its defaults are the reverse KL, and sampling at temperature 1."""
    rows = [{"prompt": row["messages"]} for row in read_lines(data)]
    classes = trl.DistillationTrainer, trl.DistillationConfig
    settings = {"max_completion_length": MAX_NEW_TOKENS}
    return _with_trl(*classes, rows, seed, clock, folder, settings, teacher_model=load(TEACHER))


def stock_kd(data, seed, clock, folder):
    config = OmegaConf.load(HERE / "stock_kd.yaml")
    config.student, config.teacher = (str(model_folder(name, weights=True)) for name in (STUDENT, TEACHER))
    config.dataset = {
        "_component_": "torchtune.datasets.chat_dataset",
        "source": "json",
        "data_files": str(data),
        "split": "train",
        "conversation_column": "messages",
        "conversation_style": "openai",
    }
    config.merge_with({"data": str(data), "output_dir": str(folder), "seed": seed, "shuffle": True})
    # The recipe needs a scheduler. Over so many epochs, the start of its cosine is a constant.
    config.merge_with({"epochs": _ENDLESS, "lr_scheduler": {"num_warmup_steps": 0}})
    config.merge_with({"batch_size": BATCH_SIZE, "optimizer": {"lr": LEARNING_RATE}, "clip_grad_norm": 1.0})
    # torchtune's recipes are scripts beside its package, and refuse to be imported.
    recipes = Path(importlib.util.find_spec("torchtune").origin).parents[1] / "recipes"
    script = runpy.run_path(str(recipes / "knowledge_distillation_single_device.py"))
    recipe = script["KDRecipeSingleDevice"](config)
    recipe.setup(config)
    # It saves after each epoch, which here is a few steps. That must not count against it.
    with mock.patch.object(recipe, "save_checkpoint"), clock.running():
        recipe.train()
    recipe.total_epochs = 1
    recipe.save_checkpoint(epoch=0)
    # Beside the merged weights it writes the adapter, which transformers would load in their place.
    (folder / "epoch_0/adapter_config.json").unlink()
    return load(folder / "epoch_0")


def _with_tt_ext(data, seed, clock, folder, *overrides):
    train = Trainer.train

    def timed(trainer, *arguments):
        def make_this_step_the_last():
            trainer.total_steps = clock.steps

        with clock.running(make_this_step_the_last):
            train(trainer, *arguments)

    settings = [f"data={data}", f"output_dir={folder}", f"seed={seed}", "val_data=null"]
    settings += ["dataset.packed=False", f"batch_size={BATCH_SIZE}", f"optimizer.lr={LEARNING_RATE}"]
    with mock.patch.object(Trainer, "train", timed):
        distill("cpu_360M_to_135M", [*settings, f"max_steps={_ENDLESS}", *overrides])
    return load(folder / "final")


def off_policy(data, seed, clock, folder):
    return _with_tt_ext(data, seed, clock, folder)


def on_policy(data, seed, clock, folder):
    sampling = "on_policy.fraction=1", f"on_policy.max_new_tokens={MAX_NEW_TOKENS}"
    return _with_tt_ext(data, seed, clock, folder, *sampling, "kd_loss.divergence=reverse_kl")
