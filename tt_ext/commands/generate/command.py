"""Builds the teacher alone, has it answer what is still unanswered, and writes the output."""

import dataclasses
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import xxhash

from tt_ext.checkpoint import output_dir
from tt_ext.commands.generate.journal import Entry, Journal
from tt_ext.commands.generate.matching import AnswerPattern
from tt_ext.commands.generate.output import exists_error, write_output
from tt_ext.commands.generate.prompts import Prompt, read_prompts
from tt_ext.commands.generate.responses import ResponseParser
from tt_ext.config.revisions import with_pinned_revisions
from tt_ext.config.schema import Config
from tt_ext.data.chat.tokenizer import HFTokenizer, hf_tokenizer
from tt_ext.distributed.world import World, join_world
from tt_ext.errors import UserError, first_line
from tt_ext.generation.interface import Generator, Request, SamplingParams, stop_ids_of
from tt_ext.generation.served import teacher_generator
from tt_ext.models.interface import LoadOptions
from tt_ext.teacher.build import standalone_teacher
from tt_ext.teacher.cache.identity import teacher_identity
from tt_ext.teacher.interface import Teacher
from tt_ext.teacher.served.served_teacher import served_teacher_in
from tt_ext.training.preflight.memory import choose_sharding
from tt_ext.utils.console import progress
from tt_ext.utils.device import choose_dtypes, gpu_info
from tt_ext.utils.execution_mode import ExecutionMode
from tt_ext.utils.logging import logger


def generate(config: Config) -> None:
    """The same command resumes a run that was stopped."""
    output = _checked_output(config)
    journal = Journal(output)
    if os.path.lexists(output) and not journal.folder.is_dir():
        raise exists_error(output)
    with (
        join_world(config.device, config.hang_timeout_minutes) as world,
        output_dir.claimed(journal.folder, world),
    ):
        _answer_the_rest(config, journal, output, world)
        world.barrier()
        with world.watchdog.paused():
            world.on_main(lambda: write_output(config, journal, output))


def _checked_output(config: Config) -> Path:
    settings = config.generate
    if not config.has_teacher:
        raise UserError("teacher is null, so no model can answer. Pass teacher=PATH_OR_HUB_ID")
    if not settings.output:
        raise UserError("Name the file for the answers: generate.output=answers.jsonl")
    if not settings.output.lower().endswith(".jsonl"):
        raise UserError(f"generate.output is {settings.output}, but it is written as JSONL. End it in .jsonl")
    if config.answer_pattern:
        AnswerPattern(config.answer_pattern)  # Raises for a bad one, before any work is done.
    elif settings.only_correct:
        raise UserError("generate.only_correct needs answer_pattern, to find the final answer in each text.")
    if settings.samples > 1 and settings.temperature == 0:
        raise UserError(
            f"generate.samples is {settings.samples}, but at generate.temperature=0 they would all be the same. "
            "Raise the temperature, or set generate.samples=1."
        )
    return Path(settings.output).expanduser()


def _answer_the_rest(config: Config, journal: Journal, output: Path, world: World) -> None:
    earlier = world.on_main(journal.read_record)
    # These keys say how the student learns from the teacher. The student is not looked up at all.
    config = dataclasses.replace(config, teacher_cache=None, teacher_alignment=None)
    config, revisions = world.on_main(lambda: _with_pinned_teacher(config, earlier.get("revisions")))
    gpu = gpu_info(world.device)
    _, dtype, precision = choose_dtypes(config.dtype, gpu)
    teacher = standalone_teacher(config, dtype, gpu)
    tokenizer = teachers_tokenizer(config, teacher)
    prompts, digest = read_prompts(config, tokenizer, teacher.profile.max_positions, world)

    seed = earlier.get("settings", {}).get("seed") if config.seed is None else config.seed
    seed = world.on_main(lambda: secrets.randbits(32)) if seed is None else seed
    record = {"settings": _settings(config, seed, digest), "revisions": revisions}
    world.on_main(lambda: journal.start(record | {"teacher": teacher_identity(config)}))
    with world.watchdog.paused():
        done = world.on_main(lambda: set(journal.index()))
    wanted = [(prompt, sample) for prompt in prompts for sample in range(config.generate.samples)]
    missing = [(prompt, sample) for prompt, sample in wanted if (prompt.number, sample) not in done]
    total, total_missing = world.sum_counts([len(wanted), len(missing)])
    if not total_missing:
        return
    if os.path.lexists(output):
        raise exists_error(output)
    if total_missing < total:
        logger.info(f"Resuming: {total - total_missing:,} of {total:,} answers are in {journal.folder}.")
    logger.info(
        f"{teacher.profile.label} gives {total_missing:,} answers, on {world.size} x {world.device.type}."
    )

    generator = _loaded_generator(
        config, teacher, world, ExecutionMode(compile=config.compile, precision=precision)
    )
    answers = _answers(dataclasses.replace(config, seed=seed), generator, teacher, tokenizer, missing)
    _store(answers, journal, world, total=len(wanted), done=len(wanted) - len(missing))


def _loaded_generator(config: Config, teacher: Teacher, world: World, mode: ExecutionMode) -> Generator:
    if config.fp8_matmul:
        logger.info("fp8_matmul does not apply to generate.")
    if served := served_teacher_in(teacher):
        served.connect(world, needs_outputs=False)
    else:
        assert teacher.model is not None
        sharding = choose_sharding(config, world, gpu_info(world.device), [teacher.model], None)
        teacher.load(LoadOptions(world, sharding=sharding))
    generator = teacher_generator(teacher, world, mode, config.generate.batch_size)
    if generator is None:
        raise UserError(
            "The teacher's server does not generate. If it is vLLM, start it without --runner pooling."
        )
    return generator


def _with_pinned_teacher(config: Config, recorded: dict[str, str] | None) -> tuple[Config, dict[str, str]]:
    unused = {key: getattr(config, key) | {"source": None} for key in ("model", "tokenizer")}
    pinned, revisions = with_pinned_revisions(dataclasses.replace(config, **unused), recorded)
    return dataclasses.replace(config, teacher_model=pinned.teacher_model), revisions


def teachers_tokenizer(config: Config, teacher: Teacher) -> HFTokenizer:
    """With its own chat template, and the config's variables for it."""
    profile = teacher.profile
    try:
        tokenizer = hf_tokenizer(
            str(profile.folder), None, chat_template_kwargs=config.tokenizer.get("chat_template_kwargs")
        )
    except UserError as error:
        raise UserError(
            f"The teacher {profile.label} answers with its own tokenizer. {first_line(error)}. "
            "Use a checkpoint that has a tokenizer.json."
        ) from error
    tokenizer.use_plain_template()
    return tokenizer


def real_token_ids(tokenizer: HFTokenizer, teacher: Teacher) -> list[int]:
    """A head may have padding beyond the tokenizer's ids, which stands for no text."""
    return sorted(n for n in tokenizer.hf.get_vocab().values() if n < teacher.profile.vocab_size)


def _settings(config: Config, seed: int, prompts_digest: str) -> dict[str, Any]:
    """What the answers depend on. The filters are not among them: they apply when the output is written."""
    sampling = ("temperature", "top_p", "max_new_tokens", "samples")
    return {f"generate.{name}": getattr(config.generate, name) for name in sampling} | {
        "seed": seed,
        "teacher_prompt": xxhash.xxh3_64_hexdigest(repr(config.teacher_prompt).encode()),
        "prompts": prompts_digest,
    }


def _answers(
    config: Config,
    generator: Generator,
    teacher: Teacher,
    tokenizer: HFTokenizer,
    missing: list[tuple[Prompt, int]],
) -> Iterator[Entry]:
    """Yields each answer as it ends. `missing` holds this rank's prompts, each with a sample's number."""
    assert config.seed is not None
    settings, parser = config.generate, ResponseParser(tokenizer)
    ids = real_token_ids(tokenizer, teacher)
    params = SamplingParams(settings.temperature, settings.top_p, stop_ids_of(tokenizer), ids)
    requests = (
        Request(
            prompt.tokens,
            new_tokens_limit(settings.max_new_tokens, len(prompt.tokens), teacher.profile.max_positions),
            (config.seed, prompt.number, sample),
        )
        for prompt, sample in missing
    )
    for index, completion in generator.generate(requests, params):
        prompt, sample = missing[index]
        tools, template_kwargs = prompt.row.get("tools"), prompt.row.get("chat_template_kwargs")
        response = parser.parse(prompt.tokens.tolist(), completion, tools, template_kwargs)
        yield Entry(
            number=prompt.number,
            sample=sample,
            row=prompt.row,
            answer=response.message,
            reference=prompt.reference,
            length=len(completion.tokens),
            stopped=completion.stopped,
            has_unreadable_call=response.has_unreadable_call,
            had_control_tokens=response.had_control_tokens,
        )


def _store(answers: Iterator[Entry], journal: Journal, world: World, total: int, done: int) -> None:
    title = "Answering" if world.size == 1 else f"Answering (rank 0 of {world.size})"
    with progress(title, total=total, initial=done, unit=" answers") as bar, journal.appending() as append:
        unfinished = 0
        for entry in answers:
            append(entry)
            world.watchdog.progress("answering")
            unfinished += not entry.stopped
            bar.set_postfix_str(f"{unfinished:,} unfinished", refresh=False)
            bar.update()


def new_tokens_limit(max_new_tokens: int, prompt_length: int, max_positions: int | None) -> int:
    return (
        max_new_tokens
        if max_positions is None
        else max(1, min(max_new_tokens, max_positions - prompt_length))
    )
