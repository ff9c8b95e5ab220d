"""The models that an evaluation scores, each described without its weights, so that mistakes show before any loads."""

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tt_ext.answers.answering import real_token_ids
from tt_ext.answers.chat_server import ChatServer
from tt_ext.answers.questions import Question
from tt_ext.answers.stored import key_of
from tt_ext.answers.trained_run import Evaluation, TrainedRun
from tt_ext.config.blocks import ModelConfig
from tt_ext.config.schema import DEFAULT_COMPONENTS
from tt_ext.data.chat.teacher_view import TeacherRenderer
from tt_ext.data.chat.tokenizer import HFTokenizer, hf_tokenizer
from tt_ext.data.samples import BadRow, Tokenizer
from tt_ext.errors import UserError
from tt_ext.models.build import build_model
from tt_ext.models.identity import ModelIdentity, identify
from tt_ext.models.interface import CausalLM, LoadOptions
from tt_ext.models.weights import Weights, gguf_parts
from tt_ext.runtime import files
from tt_ext.runtime.hub import is_gguf
from tt_ext.teacher.interface import ModelProfile

BEFORE, PROMPTED, AFTER, TEACHER = "before", "before_with_prompt", "after", "teacher"
# evaluation.json has these beside the models' names.
_RESERVED = (BEFORE, PROMPTED, AFTER, TEACHER, "prompt", "reference", "correct", "scores", "origin")
_API_KEY_VARIABLE = "TT_EXT_MODEL_API_KEY_{}"


@dataclass(frozen=True)
class LocalModel:
    label: str
    key: str  # changes whenever its outputs may
    load: Callable[[], CausalLM]  # a new one for each call, which is freed with its last reference
    tokenizer: Tokenizer
    allowed_ids: Sequence[int]
    prompts: Sequence[np.ndarray]  # for each question
    num_params: int | None
    file_bytes: int | None = None
    reads_students_tokens: bool = True  # If not, it cannot predict the held-out documents.
    runs_tasks: bool = True
    runs_as_served: bool = True  # If not, its speed here says nothing.


def check_names(names: Sequence[str]) -> None:
    for name in names:
        if name in _RESERVED or not re.fullmatch(r"[\w-]+", name, re.ASCII):
            raise UserError(
                f"A model in evaluate.models cannot be called {name!r}. Use letters, digits, _ and -, and none of "
                f"{', '.join(_RESERVED)}."
            )


def students(run: Evaluation, trained: TrainedRun, questions: Sequence[Question]) -> dict[str, LocalModel]:
    """Before and after training. With a `teacher_prompt`, also what a user would serve in place of training."""
    student, world, dtype = run.student, run.world, run.student.dtype
    identity = identify(student.config, world, student.weights, trained.base_identity)
    rounding = [trained.rounding.scheme, trained.rounding.group_size] if trained.rounding.scheme else []
    block = {key: x for key, x in student.config.component.items() if x is not None}
    before = LocalModel(
        student.weights.name + (f", rounded to {rounding[0]}" if rounding else ""),
        weights_key(identity, dtype, block, *rounding),
        lambda: trained.load_base(run),
        run.tokenizer,
        run.teachers.shared_ids(),
        [question.tokens for question in questions],
        student.spec.num_params,
    )
    found = {BEFORE: before}
    if any(_teachers_prompt(run, question) for question in questions):
        prompts = [_with_teachers_prompt(run, question) for question in questions]
        label = f"{before.label}, given teacher_prompt"
        found[PROMPTED] = dataclasses.replace(
            before, label=label, prompts=prompts, reads_students_tokens=False, runs_tasks=False
        )
    with world.watchdog.paused():
        key = key_of(before.key, world.on_main(trained.checksum))
    return found | {
        AFTER: dataclasses.replace(
            before, label=trained.label, key=key, load=lambda: trained.load_student(run)
        )
    }


def other_model(
    run: Evaluation,
    name: str,
    source: str,
    questions: Sequence[Question],
    scratch: Path,
    is_earlier_stage: bool = False,
) -> LocalModel | ChatServer:
    """One of `evaluate.models`. A GGUF file is dequantized under `scratch` while it loads.

    The model of an earlier stage is asked as the student is, whatever chat template its folder has.
    """
    key, world = f"evaluate.models.{name}", run.world
    if "://" in source:
        _check_has_messages(key, questions)
        return ChatServer(source, key, _API_KEY_VARIABLE.format(name.upper().replace("-", "_")))
    try:
        profile, weights = _opened(_frozen(run, key, source), run.compute_dtype)
        paths = weights.files if weights else gguf_parts(Path(source).expanduser())
        identity = identify(_frozen(run, key, source), world, weights)
        tokenizer = hf_tokenizer(
            str(profile.folder), None, chat_template_kwargs=run.config.tokenizer.get("chat_template_kwargs")
        )
    except UserError as error:
        raise UserError(f"{key}: {error}") from error

    def load() -> CausalLM:
        folder = source
        if is_gguf(source):
            from tt_ext.answers.gguf_model import write_dequantized

            with world.watchdog.paused():
                world.on_main(lambda: files.remove(scratch))
                world.on_main(lambda: write_dequantized(Path(source).expanduser(), scratch))
            folder = str(scratch)
        model = build_model(_frozen(run, key, folder), run.compute_dtype, frozen=True)
        model.load(LoadOptions(world, sharding=run.sharding))
        return model

    is_alike = profile.vocab_size == run.student.spec.vocab_size and _reads_alike(tokenizer, run.tokenizer)
    if is_alike := is_alike or is_earlier_stage:
        tokenizer, ids, prompts = run.tokenizer, run.teachers.shared_ids(), [x.tokens for x in questions]  # type: ignore[assignment]
    else:
        _check_has_messages(key, questions)
        tokenizer.use_plain_template()
        ids, renderer = real_token_ids(tokenizer, profile), TeacherRenderer(tokenizer)
        prompts = [_prompt_in(renderer, question, key) for question in questions]
    size = sum(path.stat().st_size for path in paths)
    return LocalModel(
        source,
        weights_key(identity, run.compute_dtype),
        load,
        tokenizer,
        ids,
        prompts,
        profile.num_params,
        size,
        is_alike,
        runs_as_served=not is_gguf(source),
    )


def check_other_models(models: Mapping[str, str]) -> None:
    """What can be known of `evaluate.models` before there is a run. A server need not be up yet."""
    check_names(list(models))
    for name, source in models.items():
        key, block = f"evaluate.models.{name}", DEFAULT_COMPONENTS["teacher_model"] | {"source": source}
        try:
            if "://" not in source:
                _opened(ModelConfig(role="teacher", key=key, component=block), torch.float32)
        except UserError as error:
            raise UserError(f"{key}: {error}") from error


def _opened(config: ModelConfig, dtype: torch.dtype) -> tuple[ModelProfile, Weights | None]:
    """A GGUF file has no `Weights`."""
    if is_gguf(source := config.component["source"]):
        from tt_ext.teacher.served.gguf_file import GgufCheckpoint  # Few runs need the gguf package.

        return GgufCheckpoint(source).profile, None
    model = build_model(config, dtype, frozen=True)
    return ModelProfile.of(model), model.weights


def weights_key(identity: ModelIdentity, *settings: Any) -> str:
    """The same for a model that has only been moved."""
    return key_of(
        dataclasses.replace(identity, stamp=None, name=None if identity.digest else identity.name).to_json(),
        *settings,
    )


def _frozen(run: Evaluation, key: str, source: str) -> ModelConfig:
    block = DEFAULT_COMPONENTS["teacher_model"] | {"source": source}
    return ModelConfig(
        role="teacher", key=key, component=block, fsdp_cpu_offload=run.student.config.fsdp_cpu_offload
    )


def _reads_alike(own: HFTokenizer, students: Tokenizer) -> bool:
    """A base model with no chat template is asked as the student is."""
    if not isinstance(students, HFTokenizer) or own.hf.get_vocab() != students.hf.get_vocab():
        return False
    return own.template is None or (
        students.template is not None and own.template.text == students.template.text
    )


def _check_has_messages(key: str, questions: Sequence[Question]) -> None:
    if lacking := next((each for each in questions if each.chat is None and not each.is_text), None):
        raise UserError(
            f"{key} reads other tokens than the student, so it needs each prompt as messages, and {lacking.origin} "
            "gives only tokens. Read the data with tt_ext.data.auto_dataset, or give val_data a file of chats."
        )


def _prompt_in(renderer: TeacherRenderer, question: Question, key: str) -> np.ndarray:
    if question.chat is None:
        return np.array(renderer.tokenizer.encode(question.plain_text, add_eos=False) or [0], dtype=np.int32)
    try:
        return renderer.encode_prompt(question.chat).documents[0].tokens
    except BadRow as error:
        raise UserError(f"{key} cannot be asked {question.origin}: {error}.") from error


def _teachers_prompt(run: Evaluation, question: Question) -> str | None:
    return question.teacher_prompt or run.teachers[question.teacher_id].config.prompt


def _with_teachers_prompt(run: Evaluation, question: Question) -> np.ndarray:
    if run.teachers[question.teacher_id].own_tokenizer() is None:
        return question.teacher_tokens
    prompt = _teachers_prompt(run, question)
    if question.chat is not None:
        return _prompt_in(TeacherRenderer(run.tokenizer, prompt=prompt), question, "The untrained student")
    text = "\n\n".join(filter(None, [prompt, question.plain_text]))
    return np.array(run.tokenizer.encode(text, add_eos=False), dtype=np.int32)
