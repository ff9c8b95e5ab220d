"""The fixes, which are independent of each other. Each yields its edited sources, and has a test in new_files/."""

import ast
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from tt_ext.attention.tiles import load_table
from tt_ext.commands.patch.editing import DoesNotApply, Source

NEW_FILES = Path(__file__).with_name("new_files")
_RECIPES = [f"recipes/knowledge_distillation_{kind}.py" for kind in ("single_device", "distributed")]
_HELPER = "tests/recipes/tiny_kd.py"


@dataclass(frozen=True)
class Fix:
    message: str
    edit: Callable[[Path], Iterator[Source]]
    test: str
    helpers: tuple[str, ...] = ()


def _weigh_by_tokens(root: Path) -> Iterator[Source]:
    for source in (Source(root, name) for name in _RECIPES):
        call = source.find("*.train", ast.Expr, "backward")
        if "current_num_tokens" in ast.unparse(
            source.find("*.train", ast.Assign, "current_loss")
        ) + ast.unparse(call):
            raise DoesNotApply("it weighs the loss by its tokens already")
        source.insert_before(
            call,
            "# Back to a sum, as the gradients are divided by the step's tokens.\n"
            "current_loss = current_loss * current_num_tokens",
        )
        yield source


def _survive_no_labels(root: Path) -> Iterator[Source]:
    losses = {
        "ce_chunked_output_loss": {"CEWithChunkedOutputLoss": "total_loss"},
        "kd_losses": {
            "ReverseKLWithChunkedOutputLoss": "total_rkl_loss",
            "SymmetricKLWithChunkedOutputLoss": "total_sym_kl_loss",
        },
    }
    for module, totals in losses.items():
        source = Source(root, f"torchtune/modules/loss/{module}.py")
        for loss, total in totals.items():
            mean = getattr(source.find(f"{loss}.forward", ast.Return, total), "value", None)
            if not isinstance(mean, ast.BinOp):
                raise DoesNotApply(f"{loss} no longer returns a quotient")
            source.replace(mean.right, lambda count: f"{count}.clamp(min=1)")
        yield source
    source = Source(root, "torchtune/training/_grad_scaler.py")
    source.insert_before(
        source.find("scale_grads", ast.For, "parameters"),
        "# One over no tokens is infinite, and would turn zero gradients into NaN.\n"
        "scaler = torch.nan_to_num(scaler, posinf=0.0)",
    )
    yield source


def _fall_back_in_flex(root: Path) -> Iterator[Source]:
    source = Source(root, "torchtune/modules/attention_utils.py")
    source.remove(source.definition("compile_flex_attention"))
    compiled = source.find(None, ast.Assign, "flex_attention_compiled")
    source.replace(compiled, "flex_attention_compiled = FlexWithFallback(flex_attention)")
    source.add_import("torchtune.modules._flex_fallback", "FlexWithFallback")
    yield source
    module = Source(NEW_FILES, "_flex_fallback.py")
    module.replace(module.find(None, ast.Assign, "_TILES"), "_TILES = {\n" + "".join(_tile_rows()) + "}")
    module.name = "torchtune/modules/_flex_fallback.py"
    yield module


def _tile_rows() -> Iterator[str]:
    for key, entry in load_table()["entries"].items():
        capability, head_dim, dtype = key.split()
        for direction, found in entry.items():
            if dtype == "fp16" and int(head_dim) in (64, 128, 256) and found.get("reduced"):
                tiles = tuple(found["reduced"]["tiles"].values())
                yield f'    ({capability.replace(".", ", ")}, {head_dim}, "{direction}"): {tiles},\n'


def _check_vocabulary(root: Path) -> Iterator[Source]:
    for source in (Source(root, name) for name in _RECIPES):
        source.insert_before(
            source.find("*.setup", ast.Assign, "checkpoint_dict"),
            "check_teacher_vocabulary(\n    cfg.checkpointer.checkpoint_dir, cfg.teacher_checkpointer.checkpoint_dir\n"
            ")",
        )
        source.add_import("torchtune.training._vocabulary", "check_teacher_vocabulary")
        yield source
    module = Source(NEW_FILES, "_vocabulary.py")
    module.name = "torchtune/training/_vocabulary.py"
    yield module


def _resume_schedule(root: Path) -> Iterator[Source]:
    for source in (Source(root, name) for name in _RECIPES):
        if "STEPS_KEY" in source.text.replace("MAX_STEPS_KEY", ""):
            raise DoesNotApply("its checkpoints hold the step already")
        old = source.find("*.setup", ast.Assign, "global_step")
        source.remove(old)
        source.insert_before(source.find("*.setup", ast.Assign, "_lr_scheduler"), ast.unparse(old) + "\n")
        yield source


FIXES = {
    "gradient-scale": Fix(
        "Fix KD gradients being divided by the token count twice\n\n"
        "Both KD recipes backpropagate a mean over tokens, and then divide the\n"
        "gradients by the step's token count. Gradients come out too small, by a\n"
        "factor that changes with each step, so clipping never binds. Backpropagate\n"
        "the sum, as the fine-tuning recipes do.",
        _weigh_by_tokens,
        "tests/recipes/test_kd_gradient_scale.py",
        (_HELPER,),
    ),
    "no-labels": Fix(
        "Fix NaN weights after a step with no labels\n\n"
        "One prompt that fills max_seq_len leaves a batch with no label. The chunked\n"
        "losses then return 0/0, and scale_grads multiplies by 1/0. The run saves\n"
        "NaN weights and exits normally. Make both give zero.",
        _survive_no_labels,
        "tests/recipes/test_kd_no_labels.py",
        (_HELPER,),
    ),
    "flex-fallback": Fix(
        "Make the flex attention fallback run, and pick tiles by device\n\n"
        "torch.compile is lazy, so the try block around it never sees a kernel run\n"
        "out of shared memory. Try each candidate on the first call, backward too,\n"
        "starting from tiles that were compiled to fit the device.",
        _fall_back_in_flex,
        "tests/torchtune/modules/test_flex_fallback.py",
    ),
    "vocabulary": Fix(
        "Check the teacher's vocabulary in the KD recipes\n\n"
        "A teacher of the same size with other token ids is accepted, and teaches\n"
        "nonsense. A larger vocabulary gives a shape error, after both models load.\n"
        "Compare the two folders' files first.",
        _check_vocabulary,
        "tests/recipes/test_kd_vocabulary.py",
        (_HELPER,),
    ),
    "resume-schedule": Fix(
        "Continue the learning rate schedule when a KD run resumes\n\n"
        "The step count is restored only if max_steps_per_epoch binds. In any other\n"
        "run the schedule starts again, warm-up included.",
        _resume_schedule,
        "tests/recipes/test_kd_resume_schedule.py",
        (_HELPER,),
    ),
}
