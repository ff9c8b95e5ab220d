"""`tt-ext patch`: commits our fixes to a checkout of torchtune. Each is independent, and has a test in new_files/.

An edit finds its place by name, and leaves every other character as it was.
"""

import ast
import subprocess
import textwrap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tt_ext.attention.tiles import load_table
from tt_ext.errors import UserError, suggest
from tt_ext.runtime.logging import logger

NEW_FILES = Path(__file__).with_name("new_files")
_RECIPES = [f"recipes/knowledge_distillation_{kind}.py" for kind in ("single_device", "distributed")]
_HELPER = "tests/recipes/tiny_kd.py"


class DoesNotApply(Exception):
    """A fix cannot be applied. The message says what the checkout lacks, or already has."""


class Source:
    """The text of one Python file. Each edit invalidates the AST nodes that were returned before it."""

    def __init__(self, root: Path, name: str) -> None:
        if not (root / name).is_file():
            raise DoesNotApply(f"it has no {name}")
        self.name, self.text = name, (root / name).read_text(encoding="utf-8")

    def definition(self, dotted_name: str) -> ast.stmt:
        """A class or function, such as `Class.method`; `*` is any class."""
        scopes: list[ast.AST] = [ast.parse(self.text)]
        for name in dotted_name.split("."):
            scopes = [
                node
                for scope in scopes
                for node in ast.walk(scope)
                if isinstance(node, ast.ClassDef | ast.FunctionDef)
                and (node.name == name or (name == "*" and isinstance(node, ast.ClassDef)))
            ]
        if len(scopes) != 1 or not isinstance(scopes[0], ast.stmt):
            raise DoesNotApply(f"{self.name} has no single {dotted_name}")
        return scopes[0]

    def find(self, scope: str | None, kind: type[ast.AST], name: str) -> ast.stmt:
        """The first statement of that kind that assigns to, calls, loops over or returns something of that name."""
        root = self.definition(scope) if scope else ast.parse(self.text)
        found = [node for node in ast.walk(root) if isinstance(node, kind) and name in _subjects(node)]
        statements = [node for node in found if isinstance(node, ast.stmt)]
        if not statements:
            raise DoesNotApply(f"{self.name} has no {name} in {scope or 'its body'}")
        return min(statements, key=lambda node: node.lineno)

    def replace(self, node: ast.stmt | ast.expr, new: str | Callable[[str], str]) -> None:
        data = self.text.encode()
        lines = data.splitlines(keepends=True)
        start = sum(map(len, lines[: node.lineno - 1])) + node.col_offset
        end = sum(map(len, lines[: (node.end_lineno or 0) - 1])) + (node.end_col_offset or 0)
        text = new if isinstance(new, str) else new(data[start:end].decode())
        self.text = (data[:start] + text.encode() + data[end:]).decode()

    def insert_before(self, node: ast.stmt, new: str) -> None:
        """Inserts above the statement, and above any comments directly before it."""
        lines, at = self.text.splitlines(keepends=True), node.lineno - 1
        while at and lines[at - 1].lstrip().startswith("#"):
            at -= 1
        lines.insert(at, textwrap.indent(new, " " * node.col_offset) + "\n")
        self.text = "".join(lines)

    def remove(self, node: ast.stmt) -> None:
        lines = self.text.splitlines(keepends=True)
        start, end = node.lineno - 1, node.end_lineno or 0
        if not lines[start - 1].strip() and not lines[end].strip():
            end += 1
        self.text = "".join(lines[:start] + lines[end:])

    def add_import(self, module: str, name: str) -> None:
        """Adds the import in sorted order among the other imports from that package."""
        package = module.partition(".")[0]
        imports = [
            node
            for node in ast.parse(self.text).body
            if isinstance(node, ast.ImportFrom) and (node.module or "").startswith(package)
        ]
        if not imports:
            raise DoesNotApply(f"{self.name} imports nothing from {package}")
        line = f"from {module} import {name}"
        if later := [node for node in imports if (node.module or "") > module]:
            self.insert_before(later[0], line)
        else:
            self.replace(imports[-1], lambda old: f"{old}\n{line}")


def _subjects(node: ast.AST) -> Iterator[str]:
    parts = getattr(node, "targets", None) or [getattr(node, "iter", None) or getattr(node, "value", None)]
    for inner in (inner for part in parts if isinstance(part, ast.AST) for inner in ast.walk(part)):
        if isinstance(inner, ast.Name | ast.Attribute):
            yield inner.id if isinstance(inner, ast.Name) else inner.attr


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


def patch(checkout: Path, only: Sequence[str] | None = None) -> None:
    for name in only or ():
        if name not in FIXES:
            raise UserError(f"There is no fix '{name}'. {suggest(name, FIXES)}")
    if not ((checkout / "torchtune").is_dir() and (checkout / ".git").exists()):
        raise UserError(f"{checkout} is not the root of a git checkout of torchtune. Clone one, and name it.")
    if _git(checkout, "status", "--porcelain", "--untracked-files=no"):
        raise UserError(f"{checkout} has changes that are not committed. Commit or stash them first.")
    _git(checkout, "var", "GIT_AUTHOR_IDENT")  # Fails before any edit if git does not know who commits.
    for name in only or FIXES:
        try:
            _commit(checkout, FIXES[name])
            logger.info(f"{name}: committed")
        except DoesNotApply as reason:
            logger.info(f"{name}: left out, since {reason}")


def _commit(checkout: Path, fix: Fix) -> None:
    if (checkout / fix.test).exists():
        raise DoesNotApply("it has this fix already")
    texts = {source.name: source.text for source in fix.edit(checkout)}
    texts |= {
        name: (NEW_FILES / Path(name).name).read_text(encoding="utf-8") for name in (fix.test, *fix.helpers)
    }
    for name, text in texts.items():
        (checkout / name).parent.mkdir(parents=True, exist_ok=True)
        (checkout / name).write_text(text, encoding="utf-8")
    _git(checkout, "add", "--", *texts)
    _git(checkout, "commit", "--quiet", "--message", fix.message)


def _git(checkout: Path, *arguments: str) -> str:
    try:
        result = subprocess.run(["git", "-C", str(checkout), *arguments], capture_output=True, text=True)
    except FileNotFoundError as error:
        raise UserError("git is not installed. Install it first.") from error
    if result.returncode:
        raise UserError(
            f"`git {arguments[0]}` failed in {checkout}:\n{(result.stderr or result.stdout).strip()}"
        )
    return result.stdout
