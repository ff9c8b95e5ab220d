"""Runs the models of an evaluation one at a time, and only for what is not stored yet."""

import functools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from tt_ext.answers.answering import Answer, Answerer, new_tokens_limit, tokenizer_and_ids
from tt_ext.answers.chat_server import ChatServer
from tt_ext.answers.questions import Question
from tt_ext.answers.scored_models import LocalModel, weights_key
from tt_ext.answers.stored import Store, key_of
from tt_ext.answers.tasks import TaskScores, run_tasks
from tt_ext.answers.token_scores import RowSums, is_aligned, row_sums, why_no_kl
from tt_ext.answers.trained_run import Evaluation
from tt_ext.data.chat.template import without_nulls
from tt_ext.data.chat.tokenizer import HFTokenizer
from tt_ext.data.corpus import Corpus, PackedDataset
from tt_ext.data.samples import Tokenizer
from tt_ext.generation.interface import Generator, Request, SamplingParams, complete_all, stop_ids_of
from tt_ext.generation.local import local_generator
from tt_ext.runtime import files
from tt_ext.runtime.console import progress
from tt_ext.runtime.device import free_unused_memory
from tt_ext.runtime.logging import logger
from tt_ext.teacher.cache.builder import read_from_cache
from tt_ext.teacher.served.verification import servers_difference
from tt_ext.teacher.teacher import Teacher

_TIMED_TOKENS = (4, 28)  # The difference between the two leaves out what each call costs once.
_TIMED_TRIES = 3
_PROBE_QUESTIONS = 3  # asked again of a server, to notice that it runs other weights under the same name


@dataclass
class Measured:
    """All that is found out by running one model."""

    label: str
    num_params: int | None = None
    file_bytes: int | None = None
    tokens_per_second: float | None = None  # of one answer at a time, on this device
    answers: list[Answer] | None = None
    row_sums: RowSums | None = None
    tasks: dict[str, TaskScores] = field(default_factory=dict)


def why_no_answers(run: Evaluation) -> str | None:
    return next(filter(None, (one.backend.why_no_answers() for one in run.teachers.values())), None)


def _with_kwargs(question: Question, defaults: Mapping[str, Any]) -> Question:
    """A server has its own chat template, which must get the variables that the student's gets."""
    if question.chat is None:
        return question
    kwargs = {**defaults, **without_nulls(question.chat.template_kwargs)}
    return replace(question, chat=replace(question.chat, template_kwargs=kwargs or None))


class Measurer:
    """Every rank calls each method, and gets the same. Call `teachers` first, since the others need their outputs."""

    def __init__(
        self, run: Evaluation, questions: Sequence[Question], answered: Corpus, folder: Path
    ) -> None:
        self.run, self.world, self.folder = run, run.world, folder
        self.questions, self.answered = questions, answered
        self._teacher_keys: dict[str, str] = {}

    def teachers(self, others: Sequence[LocalModel]) -> Measured | None:
        """All of them as one model, each for its own rows. `others` are the models that will be compared with them."""
        run = self.run
        if not run.teachers.exist:
            return None
        self._teacher_keys = run.teachers.each(self._key_of_teacher)
        has_logits = len(self.answered) > 0 and why_no_kl(run) is None
        own_key = key_of(self._teacher_keys) if has_logits and not is_aligned(run) else None
        keys = [own_key, *(model.key for model in others if model.reads_students_tokens)]
        needs_outputs = has_logits and any(
            self._stored(key, self._predictions_key) is None for key in keys if key
        )
        can_answer = why_no_answers(run) is None
        each = run.teachers.each(lambda one: self._teacher(one, can_answer, needs_outputs))
        found = next(iter(each.values())) if len(each) == 1 else Measured(run.teachers.label)
        if can_answer:
            answers = {name: iter(one.answers) for name, one in each.items()}
            found.answers = [next(answers[question.teacher_id]) for question in self.questions]
        if own_key:
            found.row_sums = self._once(
                own_key, self._predictions_key, lambda: row_sums(run, None, self.answered)
            )
        return found

    def local(self, name: str, model: LocalModel) -> Measured:
        run, found = self.run, Measured(model.label, model.num_params, model.file_bytes)
        loaded = functools.cache(model.load)

        @functools.cache
        def answerer() -> Answerer:
            generator = local_generator(loaded(), self.world, run.mode, run.config.generate.batch_size)
            return self._answerer(generator, model.tokenizer, model.allowed_ids, loaded().spec.max_positions)

        if model.reads_students_tokens and len(self.answered):
            found.row_sums = self._once(
                model.key, self._predictions_key, lambda: row_sums(run, loaded(), self.answered)
            )
        found.answers = self._local_answers(
            name, model.key, self.questions, model.prompts, model.tokenizer, model.allowed_ids, answerer
        )
        if model.runs_as_served and self.questions:
            found.tokens_per_second = self._speed(model.key, answerer, model.prompts[0])
        if (settings := run.config.evaluate).tasks and model.runs_tasks:

            def on_tasks() -> dict[str, Any]:
                assert isinstance(model.tokenizer, HFTokenizer)
                return run_tasks(
                    settings, loaded(), model.tokenizer, self.world, run.mode, run.config.generate.batch_size
                )

            # A task in a local file is never stored, since its data can change under the same name.
            is_fixed = not any(Path(task).expanduser().is_file() for task in settings.tasks)
            key = key_of("tasks", settings.tasks, settings.tasks_limit)
            scores = self._once(model.key, key, on_tasks) if is_fixed else on_tasks()
            found.tasks = {task: TaskScores(*values) for task, values in scores.items()}
        loaded.cache_clear()
        answerer.cache_clear()
        free_unused_memory()
        return found

    def served(self, name: str, server: ChatServer) -> Measured:
        limit, settings = self.run.config.generate.max_new_tokens, self.run.config.tokenizer
        questions = [_with_kwargs(x, settings.get("chat_template_kwargs") or {}) for x in self.questions]
        with self.world.watchdog.paused():
            probe = self.world.on_main(lambda: dict(server.answer(questions[:_PROBE_QUESTIONS], limit)))
            model_key = key_of(
                server.url, server.description, [answer.text for _, answer in sorted(probe.items())]
            )
            keys = [
                key_of(x.messages, x.chat and (x.chat.tools, x.chat.template_kwargs), limit)
                for x in questions
            ]
            answers = self._answers(
                name, model_key, keys, lambda own: server.answer([questions[n] for n in own], limit)
            )
        return Measured(f"{server.name} at {server.url}", answers=answers)

    def remove_large_files(self) -> None:
        """They are only worth their space until every model has been scored."""
        self.world.barrier()
        for name in ("teacher_outputs", "dequantized"):
            self.world.on_main(functools.partial(files.remove, self.folder / name))

    def _teacher(self, teacher: Teacher, can_answer: bool, needs_outputs: bool) -> Measured:
        run, name, profile = self.run, teacher.config.name, teacher.profile
        key = self._teacher_keys[name]
        found = Measured(profile.label, profile.num_params)
        is_live = teacher.backend.model is not None
        alone = run.teachers.only([name])
        load = functools.cache(lambda: alone.load(run.load_options))
        tokenizer, ids = tokenizer_and_ids(teacher, run.tokenizer)

        @functools.cache
        def answerer() -> Answerer:
            load()
            generator = teacher.backend.generator(self.world, run.mode, run.config.generate.batch_size)
            return self._answerer(generator, tokenizer, ids, profile.max_positions)

        if can_answer:
            questions = [question for question in self.questions if question.teacher_id == name]
            prompts = [question.teacher_tokens for question in questions]
            found.answers = self._local_answers(
                teacher.config.role, key, questions, prompts, tokenizer, ids, answerer
            )
            if is_live and questions:
                found.tokens_per_second = self._speed(key, answerer, prompts[0])
        answerer.cache_clear()
        corpus = self.answered.of_teacher(name).for_teacher()
        if needs_outputs and is_live and len(corpus):
            # Its outputs go to disk, so that the teacher is never in memory together with another model.
            folder = self.folder / "teacher_outputs" / key
            read_from_cache(
                teacher, corpus, tokenizer, folder, load, run.load_options(teacher.config.role), run.mode
            )
        elif needs_outputs and not is_live:
            load()
        alone.unload()
        return found

    def _key_of_teacher(self, teacher: Teacher) -> str:
        identity = teacher.backend.identity(self.world, self.run.known_teachers.get(teacher.config.name))
        assert identity is not None
        key = weights_key(identity, self.run.compute_dtype, teacher.config.alignment)
        if now := teacher.backend.server_fingerprints():
            # Probes are noisy, so the key keeps the first ones for as long as new ones match them.
            first = self._once(key, "servers", lambda: now)
            return key_of(key, now if servers_difference(first, now) else first)
        return key

    @functools.cached_property
    def _predictions_key(self) -> str:
        documents = PackedDataset(self.answered, None, shuffle=False).digest
        origins = [store.parts for store in self.answered.stores], self.answered.column("row").tolist()
        return key_of("predictions", documents, origins, self._teacher_keys, why_no_kl(self.run))

    def _answerer(
        self, generator: Generator, tokenizer: Tokenizer, ids: Sequence[int], max_positions: int | None
    ) -> Answerer:
        return Answerer(generator, tokenizer, ids, max_positions, self.run.config.generate.max_new_tokens)

    def _local_answers(
        self,
        name: str,
        model_key: str,
        questions: Sequence[Question],
        prompts: Sequence[np.ndarray],
        tokenizer: Tokenizer,
        allowed_ids: Sequence[int],
        answerer: Callable[[], Answerer],
    ) -> list[Answer]:
        """`answerer` loads the model, so it is called only if an answer is missing."""
        settings = key_of(
            self.run.config.generate.max_new_tokens, sorted(stop_ids_of(tokenizer)), list(allowed_ids)
        )
        keys = [
            key_of(settings, prompt.tolist(), question.chat and question.chat.tools)
            for question, prompt in zip(questions, prompts, strict=True)
        ]
        return self._answers(
            name,
            model_key,
            keys,
            lambda own: answerer().answer([questions[n] for n in own], [prompts[n] for n in own]),
        )

    def _answers(
        self,
        name: str,
        model_key: str,
        keys: Sequence[str],
        answer: Callable[[list[int]], Iterator[tuple[int, Answer]]],
    ) -> list[Answer]:
        """The ranks divide the missing ones. `answer` takes this rank's, by their places in `keys`."""
        world, store = self.world, self._store(model_key)
        known = world.on_main(lambda: {key: store[key] for key in keys if key in store})
        missing = list({key: at for at, key in enumerate(keys) if key not in known}.values())
        if known:
            logger.info(
                f"Answering: {name} has {len(keys) - len(missing):,} of {len(keys):,} answers stored."
            )
        own, new = missing[world.rank :: world.size], {}
        if missing:
            answers = answer(own)
            with progress(f"Answering: {name}", total=len(own), unit=" answers") as bar:
                for index, found in answers:
                    self._add(store, key := keys[own[index]], found)
                    new[key] = store[key]
                    world.watchdog.progress("answering")
                    bar.update()
        known |= {key: found for of_rank in world.gather(new) for key, found in of_rank.items()}
        return [Answer(*known[key]) for key in keys]

    def _speed(self, model_key: str, answerer: Callable[[], Answerer], prompt: np.ndarray) -> float | None:
        def measure() -> dict[str, float | None]:
            model, start = answerer(), prompt[:8]
            params = SamplingParams(temperature=0, allowed_ids=model.allowed_ids)

            def timed(count: int) -> tuple[float, int]:
                request = Request(start, new_tokens_limit(count, len(start), model.max_positions))
                started = time.perf_counter()
                (completion,) = complete_all(model.generator, [request], params)
                return time.perf_counter() - started, len(completion.tokens)

            # The fastest try is the one that warming up and other programs disturbed least.
            short, long = (min(timed(count) for _ in range(_TIMED_TRIES)) for count in _TIMED_TOKENS)
            seconds, tokens = long[0] - short[0], long[1] - short[1]
            return {"rate": tokens / seconds if tokens > 0 and seconds > 0 else None}

        return self._once(model_key, key_of("speed", self.run.device_name), measure)["rate"]

    def _once(self, model_key: str, key: str, compute: Callable[[], Any]) -> Any:
        """The stored value, or else rank 0's result of `compute`, which every rank runs."""
        if (value := self._stored(model_key, key)) is None:
            value = compute()
            self.world.on_main(lambda: self._add(self._store(model_key), key, value))
            value = self._stored(model_key, key)
        return value

    def _stored(self, model_key: str, key: str) -> Any:
        return self.world.on_main(lambda: self._store(model_key).get(key))

    def _store(self, model_key: str) -> Store:
        return Store(self.folder / "models" / model_key)

    def _add(self, store: Store, key: str, value: Any) -> None:
        files.check_claim(self.folder)
        store.add(key, value)
