"""From the `dataset` and `val_data` keys to packed training and validation data. `_prepare` lists the steps."""

import dataclasses
import functools
import re
import textwrap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tt_ext.config import components
from tt_ext.config.blocks import DataConfig
from tt_ext.config.schema import Component
from tt_ext.data import row_selection, torchtune_datasets
from tt_ext.data.accounting import Notice, load_corpus, preview, without_training_rows
from tt_ext.data.chat.teacher_view import TeacherRenderers
from tt_ext.data.chat.tokenizer import Call
from tt_ext.data.corpus import Corpus, PackedDataset
from tt_ext.data.dataset import AutoDataset, auto_dataset, check_packing, validation_dataset
from tt_ext.data.identity import DataIdentity, holdout_for, settings_of
from tt_ext.data.io.sources import VALIDATION_SPLITS
from tt_ext.data.samples import Tokenizer, UnknownTeacher
from tt_ext.data.tokenising import DatasetSpec
from tt_ext.errors import UserError
from tt_ext.runtime import files
from tt_ext.runtime.logging import logger
from tt_ext.runtime.torchtune_internals import dataset_columns, dataset_row
from tt_ext.runtime.world import World


@dataclass(frozen=True)
class Data:
    train: PackedDataset
    validation: PackedDataset | None  # the held-out documents that have answers
    summary: dict[str, Any]  # the counts that run.json stores and the report shows
    identity: DataIdentity
    held_out: Corpus | None = None  # all held-out documents, prompts included
    validation_prompts: PackedDataset | None = None  # those that validation has the student answer

    @property
    def corpora(self) -> list[Corpus]:
        """The documents that any epoch trains on, and then any held-out ones."""
        train = (
            self.train.all_epochs if isinstance(self.train, row_selection.MixedDataset) else self.train.corpus
        )
        return [train] + ([] if self.held_out is None else [self.held_out])

    @property
    def everything(self) -> Corpus:
        """The training and validation documents that have answers, each once."""
        stores = {id(store): store for corpus in self.corpora for store in corpus.stores}
        return Corpus(list(stores.values())).answered()

    def has_views_for(self, teacher_id: str) -> bool:
        """Whether that teacher reads any document otherwise than the student does."""
        return any(corpus.of_teacher(teacher_id).column("teacher_length").any() for corpus in self.corpora)


def prepare_data(
    config: DataConfig,
    tokenizer: Tokenizer,
    teachers: TeacherRenderers,
    scratch: Path,
    world: World,
    *,
    for_training: bool = True,
    recorded: DataIdentity | None = None,
    choose_rows: Callable[[list[DatasetSpec]], list[DatasetSpec]] = list,
) -> Data:
    """Rank 0 tokenises first. The other ranks then find its cache, or build one on their own machine.

    Args:
        scratch: a folder for the tokens of data that cannot be cached.
        for_training: if False, the training documents are neither filtered nor mixed, so data with only prompts
            is never refused.
        recorded: the data of the run that is resumed or evaluated. The rows that it held out stay held out.
        choose_rows: gets the specs of the training data, and then any of `val_data`. The planner samples with it.
    """
    if world.is_main:
        files.remove(scratch)
        data = _prepare(config, tokenizer, teachers, scratch, for_training, recorded, choose_rows)
    world.barrier()
    if not world.is_main:
        data = _prepare(config, tokenizer, teachers, scratch, for_training, recorded, choose_rows)
    if len(set(world.gather(data.train.digest))) > 1:
        raise UserError(
            "The ranks do not see the same data. Give every node the same files, or a shared folder."
        )
    return data


def _prepare(
    config: DataConfig,
    tokenizer: Tokenizer,
    teachers: TeacherRenderers,
    scratch: Path,
    for_training: bool,
    recorded: DataIdentity | None,
    choose_rows: Callable[[list[DatasetSpec]], list[DatasetSpec]],
) -> Data:
    blocks = config.dataset_blocks
    if not blocks:
        raise UserError("dataset is an empty list. Give it at least one block.")

    # Rows: each `dataset` block becomes a spec, which knows its files and how to encode one row.
    blocks, weights = zip(*(_split(block, "weight") for block in blocks), strict=True)
    blocks, teacher_ids = zip(*(_split(block, "teacher_id") for block in blocks), strict=True)
    shares, teacher_ids = (
        row_selection.shares_of(weights),
        tuple(x if x is None else str(x) for x in teacher_ids),
    )
    built = [(*torchtune_datasets.instantiate(block, tokenizer), block) for block in blocks]
    datasets = [(dataset, block) for dataset, _, block in built]
    specs = choose_rows(
        [_spec(*one, name, tokenizer, teachers) for one, name in zip(built, teacher_ids, strict=True)]
    )
    is_packed = [
        bool(getattr(dataset, "packed", False) or block.get("packed")) for dataset, block in datasets
    ]
    packed = any(is_packed) if shares else all(is_packed)
    check_packing(tokenizer, packed)

    # Tokens: every row is encoded once, into a cache on disk.
    train, held_out, holdout = load_corpus("Data", specs, scratch), None, None
    settings = settings_of(config.stored, tokenizer, teachers, bool(train.is_prompt.any()))
    if isinstance(config.val_data, str | dict):
        with _about_val_data():
            spec = _validation_spec(config.val_data, datasets[0][0], set(teacher_ids), tokenizer, teachers)
            held_out = load_corpus("Validation data", choose_rows([spec]), scratch / "validation")
    elif config.val_data is not None:
        holdout = holdout_for(train, config.val_data, recorded)
        train, held = holdout.split(train)
        held_out = held if len(held) else None
    if not config.has_teacher and train.has_teacher_views:
        raise UserError("teacher is null, so nothing would read teacher_prompt. Remove that key or column.")

    notes: list[Notice] = []
    overlap, drawn = 0, held_out
    if held_out is not None:
        trained = row_selection.with_a_share(train, shares) if shares else train
        held_out, overlap, notes = without_training_rows(held_out, trained)
    if for_training:
        train, prompt_notes = row_selection.training_documents(train, config)
        notes += prompt_notes

    # Packs. Mixing comes after holding out, so that no repeated row is also a validation row.
    capacity, answer_length = tokenizer.max_seq_len if packed else None, config.on_policy.max_new_tokens

    def packs_of(corpus: Corpus, shuffle: bool = False) -> PackedDataset:
        return PackedDataset(corpus, capacity, shuffle, answer_length)

    train_packs: PackedDataset
    if shares and for_training:
        train_packs = row_selection.MixedDataset(train, shares, capacity, config.shuffle, answer_length)
        train, mix = train_packs.all_epochs, train_packs.summary
        notes += map(Notice, row_selection.describe(mix))
    else:
        train_packs, mix = packs_of(train, config.shuffle), None
    validation_packs, validation_prompts = None, None
    if held_out is not None:
        prompts, validation_notes = row_selection.validation_prompts(held_out, config)
        notes += validation_notes if for_training else []
        validation_packs = packs_of(answered) if len(answered := held_out.answered()) else None
        validation_prompts = None if prompts is None else packs_of(prompts)

    if packed and for_training and train.is_prompt.any():
        notes.append(Notice(f"Packs leave each prompt room for {answer_length:,} sampled tokens."))

    if len(teachers.by_name) > 1:
        by_teacher = (f"{len(train.of_teacher(name)):,} to {name}" for name in teachers.by_name)
        notes.append(Notice(f"Of the training documents, these go to each teacher: {', '.join(by_teacher)}."))

    counts, epoch = train.counts, train_packs.corpus
    summary: dict[str, Any] = counts.to_json() | {
        "sources": [part for store in train.stores for part in store.parts],
        "left_out_files": {name: why for spec in specs for name, why in spec.left_out.items()},
        "documents": len(epoch),
        "tokens": int(epoch.lengths.sum()),
        "mix": mix,
        "notes": counts.notes + [note.text for note in notes],
        "validation_documents": len(held_out or ()),
        "validation_overlap": overlap,
        "sample": preview(epoch[0], tokenizer),
        "teacher_sample": epoch[0].teacher_view
        and preview(epoch[0].for_teacher, teachers.by_name[epoch[0].teacher_id].tokenizer),
        "packs": len(train_packs) if packed else None,
        "fill": float(epoch.lengths.sum() / (len(train_packs) * capacity)) if capacity else None,
    }
    _log_summary(summary, notes, capacity, epoch[0].origin)
    identity = DataIdentity.of(train_packs, drawn, holdout, settings, summary, recorded)
    summary = summary | {"identity": identity.to_json()}
    return Data(train_packs, validation_packs, summary, identity, held_out, validation_prompts)


def _split(block: Component, key: str) -> tuple[Component, Any]:
    """The block without a key that any data set may have, and its value. A user's component may take it itself."""
    if key not in block or (
        key in components.parameters("dataset", block)
        and components.resolve("dataset", block) is not auto_dataset
    ):
        return block, None
    return {name: value for name, value in block.items() if name != key}, block[key]


def _spec(
    dataset: Any,
    calls: list[Call],
    block: Component,
    teacher_id: str | None,
    tokenizer: Tokenizer,
    teachers: TeacherRenderers,
) -> DatasetSpec:
    if isinstance(dataset, AutoDataset):
        if teacher_id is not None:
            _teacher_of_data_set(block, teacher_id, teachers)
        return dataclasses.replace(dataset, teacher_id=teacher_id, teachers=teachers).spec()
    if len(teachers.by_name) > 1 and "teacher_id" in dataset_columns(dataset):
        raise UserError(
            f"{block['_component_']} gives only tokens, so its teacher_id column cannot be read. Read the data with "
            "tt_ext.data.auto_dataset."
        )
    name = _teacher_of_data_set(block, teacher_id, teachers)
    teacher, has_column = teachers.by_name[name], "teacher_prompt" in dataset_columns(dataset)
    if setting := teacher.setting_in_use() or ("its teacher_prompt column" if has_column else None):
        raise UserError(
            f"{block['_component_']} gives only the student's tokens, so its rows cannot be rendered again for the "
            f"teacher, as {setting} needs. Read the data with tt_ext.data.auto_dataset."
        )
    spec = torchtune_datasets.dataset_spec(dataset, block, tokenizer, teacher, calls)
    return dataclasses.replace(
        spec,
        encode=lambda row: spec.encode(row)._replace(teacher_id=name),
        settings=spec.settings and repr((spec.settings, name)),
        pairings={name: teacher.pairing},
        content=functools.partial(dataset_row, dataset),
    )


def _teacher_of_data_set(block: Component, teacher_id: str | None, teachers: TeacherRenderers) -> str:
    try:
        return teachers.choose(teacher_id)
    except UnknownTeacher as error:
        cause = str(error).partition(". If the column")[0]
        raise UserError(f"The data set {block.get('source') or block['_component_']}: {cause}.") from None


def _validation_spec(
    val_data: str | dict[str, Any],
    first_dataset: Any,
    teacher_ids: set[str | None],
    tokenizer: Tokenizer,
    teachers: TeacherRenderers,
) -> DatasetSpec:
    """Unless it names its own, it has the training sets' `teacher_id`, if that is the same for all."""
    dataset = validation_dataset(val_data, first_dataset, tokenizer)
    if isinstance(val_data, str) or "teacher_id" not in val_data:
        dataset = dataclasses.replace(
            dataset, teacher_id=teacher_ids.pop() if len(teacher_ids) == 1 else None
        )
    return dataclasses.replace(dataset, teachers=teachers).spec(VALIDATION_SPLITS)


@contextmanager
def _about_val_data() -> Iterator[None]:
    """The readers' errors advise on the keys of `dataset`."""
    try:
        yield
    except UserError as error:
        error.args = (
            re.sub(r"(?<=[ '])dataset\.(?=columns|split|encoding|skip_bad)", "val_data.", str(error)),
        )
        raise


def _log_summary(summary: dict[str, Any], notes: list[Notice], capacity: int | None, origin: str) -> None:
    for note in notes:
        note.log()
    packing = (
        f" in {summary['packs']:,} packs of {capacity:,}, {summary['fill']:.1%} full" if capacity else ""
    )
    logger.info(
        f"Data: training on {summary['documents']:,} documents{packing}; "
        f"{summary['validation_documents']:,} are for validation."
    )
    logger.info(
        f"Data: {origin}, with what is supervised in [[ ]]:\n{textwrap.indent(summary['sample'], '    ')}"
    )
    if summary["teacher_sample"]:
        logger.info(f"Data: the teacher reads it as:\n{textwrap.indent(summary['teacher_sample'], '    ')}")
