"""The student and the teacher, checked against each other and against the data before any weight loads."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tt_ext.attention.selection import choose
from tt_ext.config import components
from tt_ext.config.schema import Config
from tt_ext.data.chat.tokenizer import HFTokenizer
from tt_ext.data.corpus import Corpus
from tt_ext.distributed.world import World
from tt_ext.errors import UserError
from tt_ext.losses.components import Objectives, choose_objectives
from tt_ext.losses.on_triton import fastest_chunk_loss
from tt_ext.models.quantize import check_gpu
from tt_ext.models.torchtune.causal_lm import Model
from tt_ext.models.torchtune.self_attention import SelfAttention
from tt_ext.teacher.cache.cached_teacher import CachedTeacher
from tt_ext.teacher.interface import Teacher, profile_of
from tt_ext.teacher.live import LiveTeacher
from tt_ext.teacher.tokenizer_files import Vocabulary, read_vocabulary
from tt_ext.teacher.vocabulary import VocabMatch, check_pair, compare
from tt_ext.training.preflight.train_tokens import resolve_train_tokens, token_names
from tt_ext.utils.device import GpuInfo, choose_dtypes
from tt_ext.utils.execution_mode import ExecutionMode
from tt_ext.utils.logging import logger


class Pair:
    """Both models, on the meta device until `load`."""

    def __init__(self, config: Config, gpu: GpuInfo | None) -> None:
        self.config, self.gpu = config, gpu
        student_dtype, self.dtype, precision = choose_dtypes(config.dtype, gpu)
        self.mode = ExecutionMode(compile=config.compile, precision=precision)
        self.student = Model(config, "model", student_dtype)
        self.teacher: Teacher = (CachedTeacher if config.teacher_cache else LiveTeacher)(config, self.dtype)
        if self.teacher.model is not None:
            check_gpu(config.teacher_model.get("quantize"), gpu)
        self.fit = VocabMatch(None, self.student.vocabulary)
        self.attention: dict[str, str] = {}  # by role: what this rank chose

    @property
    def models(self) -> dict[str, Model]:
        """Those that run, in the order of a step."""
        found = {"teacher": self.teacher.model, "student": self.student}
        return {name: model for name, model in found.items() if model is not None}

    def checked_tokenizer(self) -> Any:
        tokenizer = components.instantiate("tokenizer", self.config.tokenizer)
        student, teacher = profile_of(self.student), self.teacher.profile
        self.fit = check_pair(student, teacher, self._vocabulary(tokenizer), tokenizer.max_seq_len)
        if isinstance(tokenizer, HFTokenizer):
            tokenizer.borrow_template(teacher.folder, teacher.label)
        return tokenizer

    def check_data(self, tokenizer: Any, corpora: list[Corpus]) -> None:
        forbidden = self.fit.conflicts
        limit = min(self.student.vocabulary, self.teacher.profile.vocabulary)
        for store in {store for corpus in corpora for store in corpus.stores}:
            is_in_range = store.id_range[0] >= 0 and store.id_range[1] < limit
            for start in range(0, len(store.tokens), 2**24) if forbidden or not is_in_range else ():
                block = store.tokens[start : start + 2**24]
                bad = np.flatnonzero(np.isin(block, list(forbidden)) | (block >= limit) | (block < 0))
                if len(bad):
                    token, origin = int(block[bad[0]]), store.holder_of(start + bad[0]).origin
                    reason = forbidden.get(
                        token, f"id {token} is outside the {limit:,} that both models have"
                    )
                    raise UserError(
                        f"{origin} uses a token that the two models do not share: {reason}.\n"
                        "Use models with the same special tokens (both base, or both instruct), or data without it."
                    )
        longest = max(int(corpus.lengths.max()) for corpus in corpora)
        for name, model in self.models.items():
            # torchtune's RoPE has a table of that length; ours has none.
            if longest > model.decoder.max_seq_len and not isinstance(
                model.decoder.layers[0].attn, SelfAttention
            ):
                raise UserError(
                    f"A document has {longest:,} tokens, but the {name} takes {model.decoder.max_seq_len:,}. "
                    "Lower tokenizer.max_seq_len."
                )
        if isinstance(self.teacher, CachedTeacher):
            self.teacher.check_covers(tokenizer, corpora)

    def choose_train_tokens(
        self, tokenizer: Any, corpora: list[Corpus], world: World, recorded_ids: Sequence[int] | None = None
    ) -> None:
        """Call it after `check_data` and before `load`. A resumed run passes the ids that it has trained."""
        student = self.student
        if recorded_ids is not None and student.train_tokens == "auto":
            ids = list(recorded_ids)
        else:
            ids = world.on_main(lambda: resolve_train_tokens(student, tokenizer, corpora))
        if recorded_ids is not None and ids != list(recorded_ids):
            raise UserError(
                f"Cannot resume: model.train_tokens gives the ids {ids}, but the run has trained "
                f"{list(recorded_ids)}. Set model.train_tokens=auto to go on with those, or start anew in "
                "another output_dir."
            )
        student.train_token_ids = ids
        if ids:
            reason = ", which the checkpoint never learned" if student.train_tokens == "auto" else ""
            logger.info(
                f"Tokens: training the embedding and head rows of {token_names(ids, tokenizer)}{reason}."
            )

    def objectives(self, device: torch.device) -> Objectives:
        top_k = self.teacher.top_k if isinstance(self.teacher, CachedTeacher) else None
        cut = min(top_k["width"], self.student.vocabulary) if top_k else self.fit.cut
        class_loss, kd_loss = (
            components.instantiate(key, getattr(self.config, key)) for key in ("loss", "kd_loss")
        )
        fastest = partial(
            fastest_chunk_loss, columns=self.student.vocabulary, dtype=self.dtype, device=device
        )
        return choose_objectives(class_loss, kd_loss, cut, fastest)

    def choose_attention(self, world: World, roles: Sequence[str] = ("teacher", "student")) -> None:
        for role, model in self.models.items():
            if role in roles:
                choice = choose(model.heads(self.dtype), world.device, self.config.attention)
                model.attention, self.attention[role] = (
                    choice.candidate.backend(self.dtype),
                    choice.candidate.name,
                )
                # Here, where waiting has no time limit, the ranks that remembered wait for those that compile.
                found = world.gather(choice)
                for candidate, other in {other.candidate.name: other for other in found}.items():
                    ranks = [
                        str(rank) for rank, theirs in enumerate(found) if theirs.candidate.name == candidate
                    ]
                    where = "" if len(ranks) == world.size else f" on rank {', '.join(ranks)}"
                    logger.info(f"Attention for the {role}{where}: {other}.")

    def load(self, world: World, seed: int) -> None:
        self.student.load(world, seed)
        self.teacher.load(world)
        ours, theirs = self.student.weights, self.teacher.model and self.teacher.model.weights
        is_copy = theirs and theirs.shapes == ours.shapes and theirs.folder.resolve() != ours.folder.resolve()
        if theirs and is_copy and theirs.fingerprint == ours.fingerprint:
            logger.warning(
                f"the teacher {theirs.label} is a copy of the student's own checkpoint, so it has nothing to teach."
            )

    def _vocabulary(self, tokenizer: Any) -> Vocabulary | None:
        """That which the data is tokenised with, once it is known to be the student's."""
        weights = self.student.weights
        students = read_vocabulary(weights.folder)
        is_ours = isinstance(tokenizer, HFTokenizer)
        place = Path(
            tokenizer.hf.name_or_path if is_ours else self.config.tokenizer.get("path") or weights.folder
        )
        if place.resolve() == weights.folder.resolve() or (used := read_vocabulary(place)) is None:
            return students
        if students is not None:
            compare(used, students, f"the tokenizer {place}", f"the student {weights.label}")
        # One of torchtune's tokenizers keeps its special tokens in code, so the checkpoint's files say more.
        return used if is_ours else students or used
