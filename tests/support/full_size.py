"""The 8B-to-3B step with random weights, as tt_ext, stock torchtune and TRL take it, and its timing.

Under torchrun, `python -m support.full_size FOLDER OVERRIDES...` times ours with each `frozen_weights`.
"""

import gc
import itertools
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import torch
import transformers
from torchtune import training
from torchtune.data import padded_collate_packed
from torchtune.models import llama3, llama3_2
from torchtune.modules import loss, peft

from benchmarks import headline
from support.stock import builder_sizes
from tt_ext.attention.tiles import DTYPES
from tt_ext.config import blocks
from tt_ext.config.loading import load_config
from tt_ext.data.dataset import as_pack
from tt_ext.models import loading
from tt_ext.runtime import sharding
from tt_ext.runtime.device import peak_flops
from tt_ext.runtime.files import write_json
from tt_ext.runtime.world import join_world
from tt_ext.stock.patch.new_files.tiny_kd import recipe_globals
from tt_ext.training import setup
from tt_ext.training.run import Run

# The first step compiles. The second has other lengths, so it would show any second compile.
WARM_UP, TIMED = (2, 3) if torch.cuda.is_available() else (1, 1)
TINY = {
    "vocab_size": 500,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 1,
    "num_attention_heads": 8,
}


def packs_for(config, ranks=1, **options):
    count = (WARM_UP + TIMED) * ranks * config.batch_size * config.gradient_accumulation_steps
    return headline.random_packs(config, count, **options)


def _randomise(module):
    for parameter in module.parameters():
        values = sharding.local(parameter)
        values.normal_(std=0.02) if values.dim() > 1 else values.fill_(1)


def _now(device):
    torch.get_device_module(device).synchronize()
    return time.perf_counter()


def _figures(config, device, seconds):
    tokens = config.tokenizer["max_seq_len"] * config.batch_size * config.gradient_accumulation_steps
    found = {"step_seconds": seconds, "tokens_per_second_per_gpu": tokens / seconds}
    if device.type == "cuda":
        found["peak_gib"] = torch.cuda.max_memory_allocated(device) / 2**30
    return found


def free_memory(device):
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)


def _timed(steps, device):
    """The first step's result, and the mean seconds of the timed steps. Only their start and end wait for the GPU."""
    first, *_ = itertools.islice(steps, WARM_UP)
    started = _now(device)
    for _ in itertools.islice(steps, TIMED):
        pass
    return first, (_now(device) - started) / TIMED


def random_run(config, world):
    models = setup.with_attention(setup.build_models(config, world, for_training=True), config.attention)
    models = setup.with_sharding(models, blocks.sharding_config(config))
    run = Run(
        **vars(models),
        config=blocks.training_config(config),
        objectives=setup.build_objectives(config, models),
    )
    for role, model in run.models.items():
        model.prepare(run.load_options(role))
        with world.device:
            model.allocate()
    torch.manual_seed(0)
    for model in run.models.values():
        _randomise(model.module)
    return run


def time_ours(config, world, prefetch=True, **pack_options):
    run = random_run(config, world)
    with closing(
        headline.training_steps(run, packs_for(config, world.size, **pack_options), prefetch)
    ) as steps:
        (step, metrics), seconds = _timed(steps, world.device)
    flops, peak = step.flops / world.size / seconds, peak_flops(run.gpu)
    return _figures(config, world.device, seconds) | {
        "tflops": flops / 1e12,
        "mfu": peak and flops / peak,
        "class_loss": metrics.terms["class_loss"],
        "kd_loss": metrics.terms["kd_loss"],
        "attention": {role: backend.name for role, backend in run.attention.items()},
    }


def time_torchtune(config, device, checkpointing):
    """The loss step of its single-device recipe, packed and compiled."""
    length, rank = config.tokenizer["max_seq_len"], config.model["lora_rank"]
    sizes = [
        builder_sizes(Path(source)) | {"max_seq_len": length} for source in (config.student, config.teacher)
    ]
    with training.set_default_dtype(DTYPES[config.dtype]), torch.device("meta"):
        student = llama3_2.lora_llama3_2(
            config.model["lora_attn_modules"], True, lora_rank=rank, lora_alpha=2 * rank, **sizes[0]
        )
        teacher = llama3.llama3(**sizes[1]).requires_grad_(False)
    peft.set_trainable_params(student, peft.get_adapter_params(student))
    for model in (student, teacher):
        _randomise(model.to_empty(device=device))
        loading.place_buffers(model, device)
        model.set_num_output_chunks(8)
        if config.compile:
            training.compile_model(model)
    if checkpointing:
        training.set_activation_checkpointing(student, auto_wrap_policy={type(student.layers[0])})
    trained = [p for p in student.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-6, fused=True)
    compile_loss = training.compile_loss if config.compile else lambda module: module
    recipe = SimpleNamespace(
        _model=student,
        _teacher_model=teacher,
        _loss_fn=compile_loss(loss.CEWithChunkedOutputLoss()),
        _kd_loss_fn=compile_loss(loss.ForwardKLWithChunkedOutputLoss()),
        ignore_labels_cache=torch.full((1, 1), -100, device=device),
    )
    loss_step = recipe_globals("single_device")["KDRecipeSingleDevice"]._loss_step
    batches = iter([padded_collate_packed([as_pack(pack, length, 0)]) for pack in packs_for(config)])

    def step():
        for batch in itertools.islice(batches, config.gradient_accumulation_steps):
            class_loss, kd_loss = loss_step(recipe, {name: x.to(device) for name, x in batch.items()})
            (class_loss + kd_loss).backward()
        torch.nn.utils.clip_grad_norm_(trained, config.clip_grad_norm)
        optimizer.step()
        optimizer.zero_grad()
        return class_loss.item()

    class_loss, seconds = _timed(iter(step, None), device)
    return _figures(config, device, seconds) | {"class_loss": class_loss}


def time_trl(config, device, checkpointing, tokenizer_folder):
    """GKDTrainer, off-policy with forward KL, and otherwise its defaults. It pads, so it gets half a pack at a time."""
    import datasets
    from peft import LoraConfig
    from trl.experimental.gkd import GKDConfig, GKDTrainer

    from benchmarks.trl_steps import Clock, collate

    with device:
        student, teacher = (
            transformers.AutoModelForCausalLM.from_config(
                transformers.AutoConfig.from_pretrained(folder, use_cache=False), dtype=DTYPES[config.dtype]
            )
            for folder in (config.student, config.teacher)
        )
    rows = [
        {
            "tokens": doc.tokens.tolist(),
            "labels": [
                int(x) if is_label else -100 for x, is_label in zip(doc.tokens, doc.supervised, strict=True)
            ],
        }
        for pack in packs_for(config)
        for doc in pack
    ]
    rank, clock = config.model["lora_rank"], Clock()
    targets = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
    with tempfile.TemporaryDirectory() as scratch:
        settings = GKDConfig(
            scratch,
            lmbda=0.0,
            beta=0.0,
            temperature=1.0,
            max_steps=WARM_UP + TIMED,
            per_device_train_batch_size=headline.DOCUMENTS_PER_PACK // 2,
            gradient_accumulation_steps=2 * config.gradient_accumulation_steps,
            train_sampling_strategy="sequential",
            gradient_checkpointing=checkpointing,
            bf16=device.type == "cuda",
            use_cpu=device.type == "cpu",
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        settings._n_gpu = min(1, settings.n_gpu)  # It would otherwise use DataParallel on all GPUs.
        GKDTrainer(
            student,
            teacher,
            settings,
            collate,
            datasets.Dataset.from_list(rows),
            processing_class=transformers.AutoTokenizer.from_pretrained(tokenizer_folder),
            peft_config=LoraConfig(
                r=rank, lora_alpha=2 * rank, target_modules=targets, task_type="CAUSAL_LM"
            ),
            callbacks=[clock],
        ).train()
    return _figures(config, device, sum(clock.seconds[WARM_UP:]) / TIMED)


def time_peer(timer, config, device, *arguments):
    """Without activation checkpointing if that fits, since it is faster."""
    try:
        return timer(config, device, False, *arguments) | {"checkpointing": False}
    except torch.OutOfMemoryError:
        pass  # The retry comes after this block, whose traceback holds the models.
    free_memory(device)
    return timer(config, device, True, *arguments) | {"checkpointing": True}


if __name__ == "__main__":
    folder, *overrides = sys.argv[1:]
    with join_world(load_config(headline.CONFIG, overrides).device) as world:
        for placement in ("replicate", "shard"):
            free_memory(world.device)
            figures = time_ours(
                load_config(headline.CONFIG, [*overrides, f"frozen_weights={placement}"]), world
            )
            if world.is_main:
                write_json(Path(folder) / f"{placement}.json", figures)
