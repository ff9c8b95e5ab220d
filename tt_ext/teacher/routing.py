"""A run's teachers, usually one. Each document goes to the one that its `teacher_id` names, and to no other."""

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from tt_ext.config.blocks import TeacherConfig
from tt_ext.config.schema import DEFAULT_TEACHER
from tt_ext.data.batch import Batch, supervised_count
from tt_ext.data.chat.teacher_view import TeacherRenderers
from tt_ext.data.corpus import Corpus
from tt_ext.data.samples import Document, Tokenizer, document
from tt_ext.errors import UserError
from tt_ext.losses.objective import HiddenStates, Segment
from tt_ext.models.identity import ModelIdentity
from tt_ext.models.interface import CausalLM, LoadOptions
from tt_ext.runtime.device import free_unused_memory
from tt_ext.runtime.execution_mode import ExecutionMode
from tt_ext.runtime.logging import logger
from tt_ext.runtime.world import World
from tt_ext.teacher.interface import ModelProfile
from tt_ext.teacher.teacher import NoTeacher, Teacher
from tt_ext.teacher.vocabulary import Vocabulary

_PROBE_TOKENS = 32
_UNUSED_HINT = "\nThat is the default teacher. If no row is meant for it, pass teacher=null."


class Teachers(Mapping[str, Teacher]):
    """By name. The methods that `Teacher` or its back end has too call those of each teacher."""

    def __init__(self, by_name: Mapping[str, Teacher]) -> None:
        self._by_name = dict(by_name)
        self.lookahead = max(teacher.backend.lookahead for teacher in by_name.values())
        self.is_routed = list(by_name) != [DEFAULT_TEACHER]
        self.exist = not any(isinstance(teacher, NoTeacher) for teacher in by_name.values())

    def __getitem__(self, name: str) -> Teacher:
        return self._by_name[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_name)

    def __len__(self) -> int:
        return len(self._by_name)

    @property
    def label(self) -> str:
        return ", ".join(
            teacher.profile.label + f" ({name})" * (name != DEFAULT_TEACHER) for name, teacher in self.items()
        )

    @property
    def models(self) -> dict[str, CausalLM]:
        """Those with weights of their own in this process, each once, by what messages call them."""
        found: dict[str, CausalLM] = {}
        for teacher in self.values():
            model = teacher.backend.model
            if model is not None and model.config.role == "teacher" and model not in found.values():
                found[teacher.config.role] = model
        return found

    def each(self, action: Callable[[Teacher], Any]) -> dict[str, Any]:
        """Its result for each teacher. An error says which teacher it is about."""
        results = {}
        for name, teacher in self.items():
            with about(teacher.config):
                results[name] = action(teacher)
        return results

    def only(self, names: Collection[str]) -> "Teachers":
        return Teachers({name: teacher for name, teacher in self.items() if name in names})

    def split(self, documents: Sequence[Document]) -> dict[str, list[Document]]:
        return {name: [doc for doc in documents if doc.teacher_id == name] for name in self}

    # Set-up

    def pair_with(
        self, student: CausalLM, tokenizer: Tokenizer, vocabulary: Vocabulary | None, keeps_template: bool
    ) -> None:
        self.each(lambda one: one.pair_with(ModelProfile.of(student), tokenizer, vocabulary, keeps_template))

    def connect(self, world: World, caching: bool = False) -> None:
        self.each(lambda one: one.backend.connect(world, one.vocab.num_real_tokens, caching=caching))

    def renderers(self, tokenizer: Tokenizer) -> TeacherRenderers:
        return TeacherRenderers({name: one.renderer(tokenizer) for name, one in self.items()}, self.exist)

    def check_data(self, tokenizer: Tokenizer, corpora: Sequence[Corpus]) -> None:
        def check(teacher: Teacher) -> None:
            own = (corpus.of_teacher(teacher.config.name) for corpus in corpora)
            teacher.check_data(tokenizer, [corpus for corpus in own if len(corpus)])

        self.each(check)

    def for_data(self, corpora: Sequence[Corpus], for_training: bool) -> "Teachers":
        """Without those that no row goes to, which then load nothing. The training data comes first."""
        used = {
            name: one for name, one in self.items() if any(len(each.of_teacher(name)) for each in corpora)
        }
        for name, teacher in self.items():
            if for_training and self.is_routed:
                _check_has_training_rows(teacher.config, corpora[0], name in used)
            if used and name not in used:
                logger.info(
                    f"No row goes to the {teacher.config.role} {teacher.profile.label}, so it is not loaded."
                )
        return Teachers(used or self)

    def load(self, options_for: Callable[[str], LoadOptions]) -> None:
        """`options_for` takes a key of `models`."""
        models = self.models

        def load(teacher: Teacher) -> None:
            options = options_for(role := teacher.config.role)
            teacher.backend.load(options)
            if role in models:
                models[role].load(options)

        self.each(load)

    def unload(self) -> None:
        """Frees their weights for good, for a command that holds one model at a time."""
        for teacher in self.values():
            teacher.backend.model, teacher.backend.is_collective = None, False
        free_unused_memory()

    def identities(self, world: World, known: Mapping[str, ModelIdentity]) -> dict[str, ModelIdentity | None]:
        return self.each(lambda one: one.backend.identity(world, known.get(one.config.name)))

    def shared_ids(self) -> list[int]:
        """The student's ids that every teacher can score, and that may therefore be sampled."""
        return sorted(set.intersection(*(set(teacher.vocab.shared_ids()) for teacher in self.values())))

    # Steps

    def prefetch(self, step: Hashable, documents: Sequence[Document]) -> None:
        for name, own in self.split(documents).items():
            self[name].prefetch(step, own)

    def wait(self, step: Hashable, should_stop: Callable[[], bool] = lambda: False) -> None:
        self.each(lambda one: one.backend.wait(step, should_stop))

    def release(self, step: Hashable) -> None:
        for teacher in self.values():
            teacher.release(step)

    def segments(self, batch: Batch, mode: ExecutionMode) -> list[Segment]:
        """One for each teacher, even with no token, so that all ranks have the same terms to add up."""
        segments, start = [], 0
        # A batch holds its documents in the order of their teachers' names.
        for name, documents in sorted(self.split(batch.documents).items()):
            teacher, output, flops = self[name], None, 0
            if documents or teacher.backend.is_collective or not self.is_routed:
                is_whole = len(documents) == len(batch.documents)
                output, flops = teacher.output(
                    batch if is_whole else Batch.of(documents, batch.tokens.device), mode
                )
            tokens = slice(start, start := start + supervised_count(documents))
            segments.append(
                Segment(output, tokens, teacher.shared_vocab_size, name if self.is_routed else None, flops)
            )
        return segments

    def num_aligned(self, documents: Sequence[Document]) -> int | None:
        """None unless a teacher has another tokenizer."""
        if all(teacher.has_student_tokenizer for teacher in self.values()):
            return None
        return sum(self[name].num_aligned(own) for name, own in self.split(documents).items())

    @torch.no_grad()
    def probe(self, corpus: Corpus, device: torch.device, mode: ExecutionMode) -> list[Tensor]:
        """The hidden states of each live teacher for a fixed text. Caches and servers have their own checks."""
        states = []
        for name, teacher in self.items():
            if teacher.backend.model in self.models.values() and len(own := corpus.of_teacher(name)):
                tokens = own[0].for_teacher.tokens[:_PROBE_TOKENS]
                output = teacher.backend.output(
                    Batch.of([document(tokens, [True] * len(tokens))], device), mode
                )
                assert isinstance(output, HiddenStates)
                states.append(output.hidden.float())
        return states


def no_rows_error(config: TeacherConfig, rows: str) -> UserError:
    return UserError(
        f"No {rows} goes to the {config.role}. Unless the lines above say that its rows were left out, give a data set "
        f"teacher_id: {config.name}, or rows a teacher_id column. To go without it, add '~teachers.{config.name}'."
    )


def _check_has_training_rows(config: TeacherConfig, train: Corpus, is_used: bool) -> None:
    """Rows that are read count, even if a weight of 0 or `val_data` keeps them out of training."""
    if any(store.is_for(config.name).any() for store in train.stores):
        return
    if config.name != DEFAULT_TEACHER:
        raise no_rows_error(config, "training row")
    if is_used:
        raise UserError(
            "Rows of val_data name no teacher, so they go to `teacher`, which teaches no training row. Its losses "
            "would choose the step to export. Give those rows a teacher_id column."
        )


@contextmanager
def about(config: TeacherConfig) -> Iterator[None]:
    """Errors speak of "the teacher" and its keys. This adds which one that is."""
    try:
        yield
    except UserError as error:
        if config.name != DEFAULT_TEACHER and not str(error).startswith(start := f"The {config.role}: "):
            error.args = (f"{start}{error}{config.own_keys(str(error))}",)
        elif config.name == DEFAULT_TEACHER and config.has_others and _UNUSED_HINT not in str(error):
            error.args = (f"{error}{_UNUSED_HINT}",)
        raise


def to_record(fields: Mapping[str, dict[str, Any]]) -> dict[str, Any]:
    """Stored records hold the default teacher's fields at the top, and those of any other under `teachers.NAME`."""
    others = {name: own for name, own in fields.items() if name != DEFAULT_TEACHER}
    default = fields.get(DEFAULT_TEACHER) or dict.fromkeys(next(iter(fields.values())))
    return default | ({"teachers": others} if others else {})


def entry_of(record: dict[str, Any], name: str) -> dict[str, Any]:
    """The part of such a record that holds one teacher's fields. It is added if need be."""
    return record if name == DEFAULT_TEACHER else record.setdefault("teachers", {}).setdefault(name, {})


def from_record(record: Mapping[str, Any], field: str) -> dict[str, Any]:
    """One of the fields that `to_record` stored, for each teacher that has it."""
    entries = {DEFAULT_TEACHER: record, **record.get("teachers", {})}
    return {name: entry[field] for name, entry in entries.items() if entry.get(field)}


def stored_identities(record: Mapping[str, Any], field: str) -> dict[str, ModelIdentity]:
    return {name: ModelIdentity.from_json(stored) for name, stored in from_record(record, field).items()}
