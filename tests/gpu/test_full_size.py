"""Steps of h100_8B_to_3B with random weights: against the planner, and beside torchtune's own step."""

import dataclasses
import gc
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support.stock import builder_sizes
from torchtune import training
from torchtune.data import padded_collate_packed
from torchtune.models import llama3, llama3_2
from torchtune.modules import loss, peft

from tt_ext.attention.tiles import DTYPES
from tt_ext.commands.patch.new_files.tiny_kd import recipe_globals
from tt_ext.commands.plan.hardware import GIB, Hardware
from tt_ext.commands.plan.known_models import KNOWN
from tt_ext.commands.plan.simulation import simulate
from tt_ext.config.loading import load_config
from tt_ext.data.samples import document
from tt_ext.data.stock import as_pack
from tt_ext.distributed.world import World
from tt_ext.models.torchtune import loading
from tt_ext.training.optimizer import ScheduledOptimizer
from tt_ext.training.preflight.purposes import PLANNING
from tt_ext.training.setup import build_run
from tt_ext.training.step import TrainingStep, count_tokens
from tt_ext.utils.device import gpu_info, tensor_peak
from tt_ext.utils.files import write_json

TINY = {
    "vocab_size": 500,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
}


@pytest.fixture
def config(device, tmp_path):
    """With checkpointing, without which torchtune's step does not fit."""
    gpu, overrides = (
        gpu_info(device),
        ["enable_activation_checkpointing=True", "gradient_accumulation_steps=1"],
    )
    if gpu and gpu.memory < 70 * GIB:
        pytest.skip("needs an 80 GB GPU")
    for role in ("student", "teacher"):
        (tmp_path / role).mkdir()
        fields = KNOWN[getattr(load_config("h100_8B_to_3B"), role)] | ({} if gpu else TINY)
        extra = {"rms_norm_eps": 1e-5, "rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}
        write_json(tmp_path / role / "config.json", fields | extra)
        overrides.append(f"{role}={tmp_path / role}")
    small = [] if gpu else ["tokenizer.max_seq_len=256", "model.lora_rank=8"]
    return load_config("h100_8B_to_3B", [*overrides, *small, f"device={device.type}"])


def randomise(module, device):
    for owner in module.modules():
        for name, p in owner.named_parameters(recurse=False):
            value = torch.empty_like(p, device=device)
            value.normal_(std=0.02) if p.dim() > 1 else value.fill_(1)
            setattr(owner, name, torch.nn.Parameter(value, p.requires_grad))
    loading.place_buffers(module, device)


def documents(config, supervised_from):
    length = config.tokenizer["max_seq_len"] // 8
    return [
        document(np.random.randint(500, size=length), np.arange(length) >= supervised_from * length)
        for _ in range(8)
    ]


def our_step(config, device, docs):
    # As a real run, but with no checkpoint to read.
    checks = ("models", "loss", "attention")
    run = build_run(
        config,
        World(device),
        dataclasses.replace(PLANNING, checks=checks, load="nothing", checks_files=False),
    )
    for role, model in run.models.items():
        randomise(model.module, device)
        model.prepare(run.load_options(role))
    optimizer = ScheduledOptimizer(config, run.student.trainable().values(), 1000)

    def step():
        metrics = TrainingStep(run, 1, {0: [docs]}, count_tokens([docs]), True).forward_backward(run.mode)
        optimizer.update(metrics.grad_norm)
        optimizer.advance()
        return metrics.class_loss

    return step


def stock_step(config, device, docs):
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
        randomise(model, device)
        model.set_num_output_chunks(8)
        training.compile_model(model)
    training.set_activation_checkpointing(student, auto_wrap_policy={type(student.layers[0])})
    optimizer = torch.optim.AdamW([p for p in student.parameters() if p.requires_grad], lr=1e-6, fused=True)
    recipe = SimpleNamespace(
        _model=student,
        _teacher_model=teacher,
        _loss_fn=training.compile_loss(loss.CEWithChunkedOutputLoss()),
        _kd_loss_fn=training.compile_loss(loss.ForwardKLWithChunkedOutputLoss()),
        ignore_labels_cache=torch.full((1, 1), -100, device=device),
    )
    loss_step = recipe_globals("single_device")["KDRecipeSingleDevice"]._loss_step

    def step():
        batch = {name: x.to(device) for name, x in padded_collate_packed([as_pack(docs, length, 0)]).items()}
        class_loss, kd_loss = loss_step(recipe, batch)
        (class_loss + kd_loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        return class_loss.item()

    return step


def metrics(build, config, device, docs):
    """The last step's class loss and seconds, and the peak of it all."""
    found = {}

    def work():
        step = build(config, device, docs)
        for _ in range(3):
            started = time.perf_counter()
            found["class_loss"] = step()
            torch.get_device_module(device).synchronize()
            found["seconds"] = time.perf_counter() - started

    torch._dynamo.reset()
    gc.collect()
    return {"peak_gib": tensor_peak(work, device) / GIB} | found


def test_the_planner_against_the_allocator(config, device, record_property):
    eager = replace(config, compile=False)
    measured = metrics(our_step, eager, device, documents(config, 0))["peak_gib"]
    estimate = simulate(eager, Hardware(gpu_info(device), 1)).peak / GIB
    record_property("figures", {"estimate_gib": estimate, "measured_gib": measured})
    assert estimate == pytest.approx(measured, rel=0.1 if device.type == "cuda" else 0.5)


def test_a_step_beside_stock_torchtune(config, device, record_property):
    docs = documents(config, 0.5)
    ours, stock = (metrics(build, config, device, docs) for build in (our_step, stock_step))
    record_property(
        "figures", {"tt_ext": ours, "torchtune": stock, "times_as_fast": stock["seconds"] / ours["seconds"]}
    )
    assert ours["class_loss"] == pytest.approx(stock["class_loss"], rel=0.05)
