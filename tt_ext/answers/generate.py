"""Builds the teacher alone, has it answer what is still unanswered, and writes the output."""

import dataclasses
import itertools
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import xxhash

from tt_ext.answers.journal import Entry, Index, Journal
from tt_ext.answers.matching import AnswerPattern
from tt_ext.answers.output import exists_error, write_output
from tt_ext.answers.prompts import Prompt, PromptReader
from tt_ext.answers.responses import ResponseParser
from tt_ext.checkpoint import output_dir
from tt_ext.config import components
from tt_ext.config.blocks import model_config
from tt_ext.config.schema import Config
from tt_ext.config.sources import with_pinned_revisions
from tt_ext.data.chat.tokenizer import HFTokenizer, hf_tokenizer
from tt_ext.errors import UserError, first_line
from tt_ext.generation.interface import Generator, Request, SamplingParams, stop_ids_of
from tt_ext.generation.served import teacher_generator
from tt_ext.models.identity import ModelIdentity, identify
from tt_ext.models.interface import LoadOptions
from tt_ext.runtime.console import progress
from tt_ext.runtime.device import choose_dtypes, gpu_info
from tt_ext.runtime.execution_mode import ExecutionMode
from tt_ext.runtime.logging import logger
from tt_ext.runtime.world import World, join_world
from tt_ext.teacher.build import standalone_teacher
from tt_ext.teacher.interface import Teacher
from tt_ext.teacher.served.served_teacher import served_teacher_in
from tt_ext.teacher.served.verification import servers_difference
from tt_ext.training.preflight.memory import choose_sharding

_ROUNDS = 3  # Each after the first answers what was lost from the journal meanwhile.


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
        stored = _answer_the_rest(config, journal, output, world)
        with world.watchdog.paused():
            world.on_main(lambda: write_output(config, journal, stored, output))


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


def _answer_the_rest(config: Config, journal: Journal, output: Path, world: World) -> Index:
    """Returns only once a reading of the journal has found every answer in it."""
    earlier = world.on_main(journal.read_record)
    seed = earlier.get("settings", {}).get("seed") if config.seed is None else config.seed
    seed = world.on_main(lambda: secrets.randbits(32)) if seed is None else seed
    # These keys say how the student learns from the teacher. The student is not looked up at all.
    alone = dataclasses.replace(config, seed=seed, teacher_cache=None, teacher_alignment=None)
    alone, revisions = world.on_main(lambda: _with_pinned_teacher(alone, earlier.get("revisions")))
    gpu = gpu_info(world.device)
    _, dtype, precision = choose_dtypes(config.dtype, gpu)
    teacher = standalone_teacher(alone, dtype, gpu)
    tokenizer = _teachers_tokenizer(config, teacher)
    reader = PromptReader(config, tokenizer, teacher.profile.max_positions, world)
    record = _checked_record(alone, teacher, journal, earlier, world)
    record["revisions"] = revisions
    if digest := record["settings"].get("prompts"):
        with world.watchdog.paused():
            journal.refuse(reader.differences_from_version_1(digest))

    generator = None
    for round_number in itertools.count():
        with world.watchdog.paused():
            stored = world.on_main(lambda: journal.index(config.generate.samples))
            journal.refuse(reader.differences(stored))
            missing = reader.unanswered(stored)
        if missing is None:
            break
        if os.path.lexists(output):
            raise exists_error(output)
        if round_number == _ROUNDS:
            raise UserError(
                f"Answers keep disappearing from {journal.folder}, so {output} is not written. Check that nothing "
                "deletes files there, and run the same command again."
            )
        wanted = [count * config.generate.samples for count in reader.prompts_by_rank()]
        if round_number:
            logger.warning(f"some answers are missing from {journal.folder}, so they are generated again.")
        elif len(stored):
            logger.info(f"Resuming: {len(stored):,} of {sum(wanted):,} answers are in {journal.folder}.")
        logger.info(
            f"{teacher.profile.label} gives {sum(wanted) - len(stored):,} answers, "
            f"on {world.size} x {world.device.type}."
        )
        if generator is None:
            mode = ExecutionMode(compile=config.compile, precision=precision)
            generator = _loaded_generator(alone, teacher, world, mode)
            if served := served_teacher_in(teacher):
                fingerprints = served.server_fingerprints()
                if why := servers_difference(record.get("servers"), fingerprints):
                    journal.refuse([f"the teacher's server runs another model or quantization: {why}"])
                record.setdefault("servers", fingerprints)
        world.on_main(lambda: journal.write_record(record))
        answers = _answers(alone, generator, teacher, tokenizer, missing)
        _store(answers, journal, world, wanted[world.rank], stored.count_of_rank(world.rank, world.size))
        reader.log_findings()
    return stored


def _checked_record(
    config: Config, teacher: Teacher, journal: Journal, earlier: dict[str, Any], world: World
) -> dict[str, Any]:
    """What the answers depend on. The filters are not among it: they apply when the output is written."""
    sampling = ("temperature", "top_p", "max_new_tokens", "samples")
    settings = {f"generate.{name}": getattr(config.generate, name) for name in sampling} | {
        "seed": config.seed,
        "teacher_prompt": xxhash.xxh3_64_hexdigest(repr(config.teacher_prompt).encode()),
    }
    known = ModelIdentity.from_json(earlier["teacher"]) if earlier else None
    identity = identify(
        model_config(config, "teacher"), world, teacher.model.weights if teacher.model else None, known
    )
    if known is None:
        return {"settings": settings, "teacher": identity.to_json()}
    differences = known.differences(identity, "teacher")
    for key, now in settings.items():
        if (was := earlier["settings"][key]) != now:
            differences.append(key if key == "teacher_prompt" else f"{key}: it was {was}, and is {now}")
    journal.refuse(differences)
    # With the teacher's files at hand, today's identity says at least as much as the stored one.
    return earlier | ({"teacher": identity.to_json()} if identity.digest else {})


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
    assert generator is not None
    return generator


def _with_pinned_teacher(config: Config, recorded: dict[str, str] | None) -> tuple[Config, dict[str, str]]:
    unused = {key: getattr(config, key) | {"source": None} for key in ("model", "tokenizer")}
    pinned, revisions = with_pinned_revisions(dataclasses.replace(config, **unused), recorded)
    return dataclasses.replace(config, teacher_model=pinned.teacher_model), revisions


def _teachers_tokenizer(config: Config, teacher: Teacher) -> HFTokenizer:
    """With the chat template that it reads in training, and the config's variables for it."""
    profile, kwargs = teacher.profile, config.tokenizer.get("chat_template_kwargs")
    try:
        tokenizer = hf_tokenizer(str(profile.folder), None, chat_template_kwargs=kwargs)
    except UserError as error:
        raise UserError(
            f"The teacher {profile.label} answers with its own tokenizer. {first_line(error)}. "
            "Use a checkpoint that has a tokenizer.json."
        ) from error
    template = None if config.teacher_alignment else config.tokenizer.get("chat_template")
    if template and _has_tokens_of_students_template(tokenizer, config):
        return hf_tokenizer(str(profile.folder), None, template, chat_template_kwargs=kwargs)
    tokenizer.use_plain_template()
    return tokenizer


def _has_tokens_of_students_template(teacher: HFTokenizer, config: Config) -> bool:
    """A teacher of another family may answer with no `teacher_alignment`, and would read them as plain text."""
    template = components.instantiate("tokenizer", config.tokenizer).template
    return {
        found[0] for found in template.find_control_tokens(template.text)
    } <= teacher.hf.get_vocab().keys()


def real_token_ids(tokenizer: HFTokenizer, teacher: Teacher) -> list[int]:
    """A head may have padding beyond the tokenizer's ids, which stands for no text."""
    return sorted(n for n in tokenizer.hf.get_vocab().values() if n < teacher.profile.vocab_size)


def _answers(
    config: Config,
    generator: Generator,
    teacher: Teacher,
    tokenizer: HFTokenizer,
    missing: Iterator[tuple[Prompt, int]],
) -> Iterator[Entry]:
    """Yields each answer as it ends. `missing` holds this rank's prompts, each with a sample's number."""
    assert config.seed is not None
    settings, seed, parser = config.generate, config.seed, ResponseParser(tokenizer)
    ids = real_token_ids(tokenizer, teacher)
    params = SamplingParams(settings.temperature, settings.top_p, stop_ids_of(tokenizer), ids)
    running: dict[int, tuple[Prompt, int]] = {}

    def requests() -> Iterator[Request]:
        for index, (prompt, sample) in enumerate(missing):
            running[index] = prompt, sample
            limit = new_tokens_limit(
                settings.max_new_tokens, len(prompt.tokens), teacher.profile.max_positions
            )
            yield Request(prompt.tokens, limit, (seed, prompt.number, sample))

    for index, completion in generator.generate(requests(), params):
        prompt, sample = running.pop(index)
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
            source_hash=prompt.source_hash,
            prompt_hash=prompt.hash,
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
