"""From the `dataset` and `val_data` keys to training and validation items, with an account of every row."""

import dataclasses
import textwrap
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tt_ext.config import components
from tt_ext.config.schema import Component, Config
from tt_ext.data import stock
from tt_ext.data.accounting import counted_corpus, marked
from tt_ext.data.corpus import Corpus, PackedDataset
from tt_ext.data.dataset import AutoDataset, auto_dataset, check_packing
from tt_ext.data.io.sources import VALIDATION_SPLITS
from tt_ext.data.labels_v1 import jobs as jobs_v1
from tt_ext.data.samples import LABELS_VERSION
from tt_ext.data.tokenising import Job
from tt_ext.distributed.world import World
from tt_ext.errors import UserError
from tt_ext.utils import files
from tt_ext.utils.logging import logger


@dataclass(frozen=True)
class Data:
    train: PackedDataset
    validation: PackedDataset | None
    summary: dict[str, Any]
    labels_version: int = LABELS_VERSION

    @property
    def corpora(self) -> list[Corpus]:
        return [items.corpus for items in (self.train, self.validation) if items is not None]

    @property
    def everything(self) -> Corpus:
        return Corpus(list({id(store): store for corpus in self.corpora for store in corpus.stores}.values()))


def prepare_data(
    config: Config,
    tokenizer: Any,
    scratch: Path,
    world: World,
    run_labels_version: int | None = None,
    cache_labels_version: int | None = None,
) -> Data:
    """The first rank tokenises. The others then find its cache, or build their own machine's.

    It takes the labels version of the run which is resumed or evaluated, else the teacher cache's, else the
    current one.
    """
    version = _choose_labels_version(config, run_labels_version, cache_labels_version)
    if world.is_main:
        files.remove(scratch)
        data = _prepare(config, tokenizer, scratch, version)
    world.barrier()
    if not world.is_main:
        data = _prepare(config, tokenizer, scratch, version)
    if len(set(world.gather(data.train.digest))) > 1:
        raise UserError(
            "The ranks do not see the same data. Give every node the same files, or a shared folder."
        )
    return data


def _choose_labels_version(config: Config, of_run: int | None, of_cache: int | None) -> int:
    version = of_run or of_cache or LABELS_VERSION
    owner = "this run" if of_run else f"the teacher cache {config.teacher_cache}"
    if version > LABELS_VERSION:
        raise UserError(
            f"The labels of {owner} are of version {version}; this tt_ext makes up to {LABELS_VERSION}. Upgrade tt_ext."
        )
    if version < LABELS_VERSION:
        hint = "start a new run" if of_run else "build a new cache in another folder"
        logger.warning(
            f"{owner} was made with the old labels of tt_ext 0.1.0 (labels version {version}), and keeps them. "
            f"They can lose reasoning, tool calls and columns. For the corrected labels, {hint}."
        )
    if of_cache not in (None, version):
        logger.warning(
            f"this run has labels version {version} and its teacher cache {of_cache}, so the cache may lack samples."
        )
    return version


def _prepare(config: Config, tokenizer: Any, scratch: Path, version: int) -> Data:
    blocks = config.dataset if isinstance(config.dataset, list) else [config.dataset]
    if not blocks:
        raise UserError("dataset is an empty list. Give it at least one block.")
    if version == 1:
        tokenizer = jobs_v1.old_tokenizer(tokenizer)
    datasets = [_instantiate(block, tokenizer) for block in blocks]
    jobs = [_job(dataset, block, tokenizer, version) for dataset, block in zip(datasets, blocks, strict=True)]
    packed = all(
        getattr(d, "packed", False) or b.get("packed") for d, b in zip(datasets, blocks, strict=True)
    )
    check_packing(tokenizer, packed)
    train, held_out = counted_corpus("Data", jobs, scratch), None
    if isinstance(config.val_data, str):
        like = datasets[0] if isinstance(datasets[0], AutoDataset) else auto_dataset(tokenizer, "")
        job = dataclasses.replace(like, source=config.val_data, split=None, labels_version=version).job(
            VALIDATION_SPLITS
        )
        held_out = counted_corpus("Validation data", [job], scratch / "validation")
    elif config.val_data is not None:
        train, held_out = train.hold_out(config.val_data)
    capacity = tokenizer.max_seq_len if packed else None
    items = PackedDataset(train, capacity, mix=config.shuffle, keep_rows_together=version > 1)
    summary: dict[str, Any] = dataclasses.asdict(train.counts) | {
        "sources": [part for store in train.stores for part in store.parts],
        "left_out_files": {name: why for job in jobs for name, why in job.left_out.items()},
        "labels_version": version,
        "documents": len(train),
        "tokens": int(train.lengths.sum()),
        "validation_documents": len(held_out or ()),
        "validation_overlap": 0 if held_out is None else _count_overlap(train, held_out, config),
        "sample": marked(train[0], tokenizer),
        "packs": len(items) if packed else None,
        "fill": float(train.lengths.sum() / (len(items) * capacity)) if capacity else None,
    }
    packing = f" in {len(items):,} packs of {capacity:,}, {summary['fill']:.1%} full" if packed else ""
    logger.info(
        f"Data: training on {len(train):,} documents{packing}; {len(held_out or ()):,} are for validation."
    )
    logger.info(
        f"Data: {train[0].origin}, with what is supervised in [[ ]]:\n{textwrap.indent(summary['sample'], '    ')}"
    )
    validation = (
        None
        if held_out is None
        else PackedDataset(held_out, capacity, mix=False, keep_rows_together=version > 1)
    )
    return Data(items, validation, summary, version)


def _job(dataset: Any, block: Component, tokenizer: Any, version: int) -> Job:
    if isinstance(dataset, AutoDataset):
        return dataclasses.replace(dataset, labels_version=version).job()
    return (jobs_v1.dataset_job if version == 1 else stock.dataset_job)(dataset, block, tokenizer)


def _count_overlap(train: Corpus, held_out: Corpus, config: Config) -> int:
    """How many validation rows have the same tokens as a training row."""
    is_trained = np.isin(held_out.row_hashes(), train.row_hashes())
    if overlap := int(is_trained.sum()):
        first = held_out[np.flatnonzero(held_out.row_starts())[is_trained.argmax()]].origin
        hint = (
            "Give val_data rows of its own, or hold some out, as with val_data=0.05"
            if isinstance(config.val_data, str)
            else "Remove the duplicate rows from the data"
        )
        logger.warning(
            f"{overlap:,} of {len(is_trained):,} validation rows are also training rows, so validation scores "
            f"will look better than they are. The first is {first}. {hint}."
        )
    return overlap


def _instantiate(block: Component, tokenizer: Any) -> Any:
    # torchtune would pack everything in memory on every rank, so its data sets come unpacked.
    unpacked = (
        {"packed": False} if block["_component_"].startswith("torchtune.") and block.get("packed") else {}
    )
    return components.instantiate("dataset", block, tokenizer, **unpacked)
