"""Checks one model type, as student and teacher, against transformers' forward pass on each document alone."""

import json
import re
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers

from tools.tiny_checkpoints import tiny_config, write_tiny
from tt_ext.config.loading import load_config
from tt_ext.data.samples import Document, document
from tt_ext.errors import UserError, first_line
from tt_ext.models.hf.architecture import auto_class
from tt_ext.runtime.world import World
from tt_ext.training.run import Run
from tt_ext.training.setup import build_run
from tt_ext.training.step import TrainingStep, count_tokens

TOLERANCE = 1e-4
_LENGTHS, _PREFIX = (37, 21, 30), 14  # The first two documents share the prefix.
_WORLD = World(torch.device("cpu"))


@dataclass(frozen=True)
class Result:
    outcome: str  # packed, unpacked, refused, not built, WRONG or CRASHED
    detail: str = ""
    error: float = 0.0  # the largest relative error of a loss or a gradient


class MismatchError(Exception):
    pass


def check_model_type(model_type: str, checkpoints: Path, scratch: Path) -> Result:
    """`checkpoints` keeps the student and the teacher for the next call."""
    student, teacher = checkpoints / "student", checkpoints / "teacher"
    try:
        for seed, folder in enumerate((student, teacher)):
            if not (folder / "tokenizer.json").exists():  # It is written last.
                write_tiny(folder, model_type, seed, **_negligible_router_loss(model_type))
        reference = _Reference(student, teacher)
    except Exception as error:
        return Result("not built", first_line(error))
    try:
        run = _build(student, teacher, scratch / "full", "model.lora_rank=null")
    except UserError as error:
        reason = first_line(error).replace(str(student), "It").replace(str(teacher), "It")
        return Result("refused", re.sub(r"^It \(\w+\)", "It", reason))
    except Exception:
        return Result("CRASHED", traceback.format_exc())
    try:
        if not reference.is_causal():
            raise MismatchError("It was accepted, though its logits depend on later tokens.")
        largest = _check_all_weights(run, reference)
        lora = _build(student, teacher, scratch / "lora", "model.lora_rank=4")
        largest = max(largest, _check_lora(lora, reference))
    except MismatchError as error:
        return Result("WRONG", str(error))
    except Exception:
        return Result("CRASHED", traceback.format_exc())
    return Result("packed" if run.student.spec.can_pack else "unpacked", error=largest)


def _negligible_router_loss(model_type: str) -> dict[str, float]:
    """The router loss is of a whole micro-batch, so no document alone has it. It still runs with this weight."""
    config = tiny_config(model_type).get_text_config()
    return {name: 1e-9 for name in ("router_aux_loss_coef", "aux_loss_coef") if hasattr(config, name)}


def _documents() -> list[Document]:
    generator = np.random.default_rng(0)
    tokens = [generator.integers(3, 390, length) for length in _LENGTHS]
    tokens[1][:_PREFIX] = tokens[0][:_PREFIX]
    return [document(ids, np.arange(len(ids)) > 0) for ids in tokens]


def load_for_text(folder: Path) -> Any:
    # Only the eager back end implements every family's soft cap and attention sinks.
    config = transformers.AutoConfig.from_pretrained(folder)
    config = getattr(config, "thinker_config", config)  # Qwen's Omni models have no forward pass as a whole.
    model, info = auto_class(config.model_type).from_pretrained(
        folder, config=config, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    if info["missing_keys"]:
        raise MismatchError(f"transformers finds no {min(info['missing_keys'])} in {folder.name}/.")
    return model.language_model if "blip" in config.model_type else model  # BLIP-2 as a whole needs an image.


def _logits(model: Any, tokens: np.ndarray) -> torch.Tensor:
    return model(input_ids=torch.from_numpy(tokens).long()[None], use_cache=False).logits[0].double()


class _Reference:
    """The losses and the student's gradients, with none of our code."""

    def __init__(self, student: Path, teacher: Path) -> None:
        self.student = load_for_text(student)
        with torch.no_grad():
            self._teacher_log_probs = self._log_probs(load_for_text(teacher))
        class_loss, kd_loss = self.losses = self.losses_of(self.student)
        (0.5 * class_loss + 0.5 * kd_loss).backward()

    def losses_of(self, student: Any) -> tuple[torch.Tensor, torch.Tensor]:
        log_probs = self._log_probs(student)
        targets = torch.from_numpy(np.concatenate([doc.tokens[1:] for doc in _documents()])).long()
        kd_loss = F.kl_div(log_probs, self._teacher_log_probs, log_target=True, reduction="batchmean")
        return F.nll_loss(log_probs, targets), kd_loss

    @torch.no_grad()
    def is_causal(self) -> bool:
        one, other = (_logits(self.student, doc.tokens)[:_PREFIX] for doc in _documents()[:2])
        return torch.allclose(one, other, atol=TOLERANCE)

    @staticmethod
    def _log_probs(model: Any) -> torch.Tensor:
        return torch.cat([_logits(model, doc.tokens)[:-1] for doc in _documents()]).log_softmax(-1)


def _build(student: Path, teacher: Path, output_dir: Path, lora_rank: str) -> Run:
    output_dir.mkdir()
    data = output_dir.with_suffix(".jsonl")
    data.write_text("".join(json.dumps({"input_ids": doc.tokens.tolist()}) + "\n" for doc in _documents()))
    sources = [f"student={student}", f"teacher={teacher}", f"data={data}", "val_data=null"]
    return build_run(
        load_config("cpu_360M_to_135M", [*sources, f"output_dir={output_dir}", "kd_ratio=0.5", lora_rank]),
        _WORLD,
    )


def _step(run: Run, expected_losses: tuple[torch.Tensor, torch.Tensor], when: str) -> float:
    """Computes the gradients of one micro-batch that holds all the documents, and compares its losses."""
    microbatches = [_documents()]
    step = TrainingStep(run, 1, {0: microbatches}, count_tokens(microbatches), has_labels=True)
    metrics = step.forward_backward(run.mode)
    return max(
        _compare(f"{name} {when}", abs(metrics.terms[name] / expected.item() - 1))
        for name, expected in zip(("class_loss", "kd_loss"), expected_losses, strict=True)
    )


def _export_after_update(run: Run) -> Any:
    """Subtracts the gradient from the weights, and loads the export. This needs none of our tensor names."""
    torch.optim.SGD(run.student.trainable().values(), lr=1.0).step()
    folder = Path(run.config.stored["output_dir"])
    run.student.export(folder, run.tokenizer, False, _WORLD)
    return load_for_text(folder / "final")


def _check_all_weights(run: Run, reference: _Reference) -> float:
    errors = [_step(run, reference.losses, "with all weights trained")]
    updated, original = (
        dict(_export_after_update(run).named_parameters()),
        reference.student.named_parameters(),
    )
    scale = max(p.grad.abs().max().item() for p in reference.student.parameters() if p.grad is not None)
    for name, parameter in original:
        expected = parameter if parameter.grad is None else parameter - parameter.grad
        if parameter.numel():
            errors.append(
                _compare(f"The gradient of {name}", (updated[name] - expected).abs().max().item() / scale)
            )
    return max(errors)


def _check_lora(run: Run, reference: _Reference) -> float:
    """The merged export, after one update, must give the losses that the adapters give."""
    error = _step(run, reference.losses, "with new adapters")
    with torch.no_grad():
        merged_losses = reference.losses_of(_export_after_update(run))
    if merged_losses[0] == reference.losses[0]:
        raise MismatchError("An update of the adapters left the exported model as it was.")
    return max(error, _step(run, merged_losses, "with trained adapters"))


def _compare(what: str, error: float) -> float:
    if not error <= TOLERANCE:  # A NaN fails too.
        raise MismatchError(f"{what} has a relative error of {error:.1e}.")
    return error
