"""Builds the teachers alone, has each answer what is still unanswered, and writes the output."""

import copy
import dataclasses
import itertools
import os
import secrets
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import xxhash

from tt_ext.answers.answering import new_tokens_limit, real_token_ids
from tt_ext.answers.journal import Entry, Index, Journal
from tt_ext.answers.matching import AnswerPattern
from tt_ext.answers.output import exists_error, write_output
from tt_ext.answers.prompts import Prompt, PromptReader
from tt_ext.answers.responses import ResponseParser
from tt_ext.answers.summary import GenerateResult
from tt_ext.checkpoint import output_dir
from tt_ext.config import blocks, components
from tt_ext.config.blocks import AnswersConfig
from tt_ext.config.schema import DEFAULT_TEACHER, Config, GenerateConfig
from tt_ext.config.sources import with_pinned_revisions
from tt_ext.data.chat.teacher_view import TeacherRenderer, TeacherRenderers
from tt_ext.data.chat.tokenizer import HFTokenizer, hf_tokenizer
from tt_ext.errors import UserError, first_line
from tt_ext.generation.interface import Generator, Request, SamplingParams, stop_ids_of
from tt_ext.models.identity import identify
from tt_ext.models.interface import LoadOptions
from tt_ext.runtime.console import progress
from tt_ext.runtime.device import choose_dtypes, gpu_info
from tt_ext.runtime.execution_mode import ExecutionMode
from tt_ext.runtime.logging import logger
from tt_ext.runtime.world import World, join_world
from tt_ext.teacher.build import build_teachers
from tt_ext.teacher.routing import Teachers, entry_of, no_rows_error, stored_identities
from tt_ext.teacher.served.verification import servers_difference
from tt_ext.teacher.teacher import Teacher
from tt_ext.training.preflight.memory import choose_sharding

_ROUNDS = 3  # Each after the first answers what was lost from the journal meanwhile.


def generate(config: Config) -> GenerateResult:
    """The same command resumes a run that was stopped."""
    output = _checked_output(config)
    journal = Journal(output)
    if os.path.lexists(output) and not journal.folder.is_dir():
        raise exists_error(output)
    with (
        join_world(config.device, config.hang_timeout_minutes) as world,
        output_dir.claimed(journal.folder, world),
    ):
        stored, reader = _answer_the_rest(config, journal, output, world)
        with world.watchdog.paused():
            return world.on_main(
                lambda: write_output(blocks.answers_config(config), journal, stored, reader, output)
            )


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


def _answer_the_rest(
    config: Config, journal: Journal, output: Path, world: World
) -> tuple[Index, PromptReader]:
    """Returns only once a reading of the journal has found every answer in it. Any reader knows all rows."""
    earlier = world.on_main(journal.read_record)
    seed = earlier.get("settings", {}).get("seed") if config.seed is None else config.seed
    seed = world.on_main(lambda: secrets.randbits(32)) if seed is None else seed
    pinned, revisions = world.on_main(lambda: _with_pinned_teachers(config, earlier.get("revisions")))
    gpu, settings = gpu_info(world.device), blocks.answers_config(config)
    _, dtype, precision = choose_dtypes(config.dtype, gpu)
    # A cache and an alignment say how the student learns from a teacher. The student is not looked up at all.
    configs = blocks.teacher_configs(pinned)
    alone = {name: dataclasses.replace(one, cache=None, alignment=None) for name, one in configs.items()}
    teachers = build_teachers(alone, dtype, gpu, world)
    tokenizers = teachers.each(
        lambda one: _teachers_tokenizer(settings, one, configs[one.config.name].alignment)
    )
    renderers = TeacherRenderers(
        {
            name: TeacherRenderer(
                tokenizers[name], prompt=one.config.prompt, max_positions=one.profile.max_positions
            )
            for name, one in teachers.items()
        }
    )
    readers = {name: PromptReader(settings, renderers, name, world) for name in teachers}
    record = _checked_record(settings.generate, seed, teachers, journal, earlier, world) | {
        "revisions": revisions
    }
    with world.watchdog.paused():
        if digest := record["settings"].get("prompts"):
            journal.refuse(next(iter(readers.values())).differences_from_version_1(digest))
        stored = _checked_index(journal, readers.values(), settings.generate, world)
    for name, reader in readers.items():
        if name != DEFAULT_TEACHER and not sum(reader.prompts_by_rank()):
            raise no_rows_error(configs[name], "row")
    if config.fp8_matmul:
        logger.info("fp8_matmul does not apply to generate.")
    mode, sharding = (
        ExecutionMode(compile=config.compile, precision=precision),
        blocks.sharding_config(config),
    )

    def load(teacher: Teacher) -> Generator:
        backend, one = teacher.backend, teachers.only([teacher.config.name])
        backend.connect(world, needs_outputs=False)
        if one.models:
            options = LoadOptions(
                world, sharding=choose_sharding(sharding, world, gpu, one.models.values(), None)
            )
            one.load(lambda _: options)
        if fingerprints := backend.server_fingerprints():
            entry = entry_of(record, teacher.config.name)
            if why := servers_difference(entry.get("servers"), fingerprints):
                journal.refuse([f"the teacher's server runs another model or quantization: {why}"])
            entry.setdefault("servers", fingerprints)
        return backend.generator(world, mode, settings.generate.batch_size)

    def answer_with(teacher: Teacher) -> None:
        nonlocal stored
        name, samples, generator = teacher.config.name, settings.generate.samples, None
        reader = readers[name]
        if len(teachers) > 1 and not sum(reader.prompts_by_rank()):
            logger.info(f"No row goes to the {teacher.config.role}, so it is not loaded.")
            return
        for round_number in itertools.count():
            with world.watchdog.paused():
                missing = reader.unanswered(stored)
            if missing is None:
                return
            if os.path.lexists(output):
                raise exists_error(output)
            if round_number == _ROUNDS:
                raise UserError(
                    f"Answers keep disappearing from {journal.folder}, so {output} is not written. Check that "
                    "nothing deletes files there, and run the same command again."
                )
            wanted = [count * samples for count in reader.prompts_by_rank()]
            done = sum(world.gather(reader.own_answers))
            if round_number:
                logger.warning(
                    f"some answers are missing from {journal.folder}, so they are generated again."
                )
            elif done:
                logger.info(f"Resuming: {done:,} of {sum(wanted):,} answers are in {journal.folder}.")
            logger.info(
                f"{teacher.profile.label} gives {sum(wanted) - done:,} answers, on {world.size} x {world.device.type}."
            )
            generator = generator or load(teacher)
            world.on_main(lambda: journal.write_record(record))
            answers = _answers(settings.generate, seed, generator, teacher, tokenizers[name], missing)
            _store(answers, journal, world, wanted[world.rank], reader.own_answers)
            reader.log_findings()
            with world.watchdog.paused():
                stored = _checked_index(journal, [reader], settings.generate, world)

    for name in teachers:
        teachers.only([name]).each(answer_with)
        teachers.only([name]).unload()
    return stored, next(iter(readers.values()))


def _checked_index(
    journal: Journal, readers: Iterable[PromptReader], settings: GenerateConfig, world: World
) -> Index:
    """Refuses rows that are not those that were answered."""
    stored = world.on_main(lambda: journal.index(settings.samples))
    for reader in readers:
        journal.refuse(reader.differences(stored))
    return stored


def _checked_record(
    config: GenerateConfig,
    seed: int,
    teachers: Teachers,
    journal: Journal,
    earlier: dict[str, Any],
    world: World,
) -> dict[str, Any]:
    """What the answers depend on. The filters are not among it: they apply when the output is written."""
    sampling = ("temperature", "top_p", "max_new_tokens", "samples")
    settings: dict[str, Any] = {f"generate.{name}": getattr(config, name) for name in sampling} | {
        "seed": seed
    }
    prompts = {
        one.config.key("prompt"): xxhash.xxh3_64_hexdigest(repr(one.config.prompt).encode())
        for one in teachers.values()
    }
    record, differences = copy.deepcopy(earlier) or {"settings": settings | prompts, "teacher": None}, []
    known = stored_identities(record, "teacher")
    for name, teacher in teachers.items():
        model = teacher.backend.model
        identity = identify(teacher.config.model, world, model.weights if model else None, known.get(name))
        if name in known:
            differences += known[name].differences(identity, teacher.config.role, teacher.config.model.key)
        # With the teacher's files at hand, today's identity says at least as much as the stored one.
        if name not in known or identity.digest:
            entry_of(record, name)["teacher"] = identity.to_json()
    for key, now in (settings | prompts).items():
        if (was := record["settings"].setdefault(key, now)) != now:
            differences.append(key if key in prompts else f"{key}: it was {was}, and is {now}")
    journal.refuse(differences)
    return record


def _with_pinned_teachers(config: Config, recorded: dict[str, str] | None) -> tuple[Config, dict[str, str]]:
    unused = {key: getattr(config, key) | {"source": None} for key in ("model", "tokenizer")}
    return with_pinned_revisions(dataclasses.replace(config, **unused), recorded, use_cache=False)


def _teachers_tokenizer(config: AnswersConfig, teacher: Teacher, alignment: str | None) -> HFTokenizer:
    """With the chat template that it reads in training, and the config's variables for it."""
    profile, kwargs = teacher.profile, config.tokenizer.get("chat_template_kwargs")
    try:
        tokenizer = hf_tokenizer(str(profile.folder), None, chat_template_kwargs=kwargs)
    except UserError as error:
        raise UserError(
            f"The teacher {profile.label} answers with its own tokenizer. {first_line(error)}. "
            "Use a checkpoint that has a tokenizer.json."
        ) from error
    template = None if alignment else config.tokenizer.get("chat_template")
    if template and _has_tokens_of_students_template(tokenizer, config):
        return hf_tokenizer(str(profile.folder), None, template, chat_template_kwargs=kwargs)
    tokenizer.use_plain_template()
    return tokenizer


def _has_tokens_of_students_template(teacher: HFTokenizer, config: AnswersConfig) -> bool:
    """A teacher of another family may answer with no `teacher_alignment`, and would read them as plain text."""
    template = components.instantiate("tokenizer", config.tokenizer).template
    return {
        found[0] for found in template.find_control_tokens(template.text)
    } <= teacher.hf.get_vocab().keys()


def _answers(
    settings: GenerateConfig,
    seed: int,
    generator: Generator,
    teacher: Teacher,
    tokenizer: HFTokenizer,
    missing: Iterator[tuple[Prompt, int]],
) -> Iterator[Entry]:
    """Yields each answer as it ends. `missing` holds this rank's prompts, each with a sample's number."""
    parser = ResponseParser(tokenizer)
    ids = real_token_ids(tokenizer, teacher.profile)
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
