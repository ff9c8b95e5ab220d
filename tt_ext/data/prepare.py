"""From the `dataset` and `val_data` keys to packed training and validation data. `_prepare` lists the steps."""

import dataclasses
import textwrap
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tt_ext.config import components
from tt_ext.config.schema import Component, Config
from tt_ext.data import torchtune_datasets
from tt_ext.data.accounting import count_overlap, load_corpus, preview
from tt_ext.data.corpus import Corpus, PackedDataset
from tt_ext.data.dataset import AutoDataset, auto_dataset, check_packing
from tt_ext.data.interface import Tokenizer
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
    summary: dict[str, Any]  # the counts that run.json stores and the report shows
    labels_version: int = LABELS_VERSION

    @property
    def corpora(self) -> list[Corpus]:
        return [items.corpus for items in (self.train, self.validation) if items is not None]

    @property
    def everything(self) -> Corpus:
        """The training and validation documents together, each once."""
        return Corpus(list({id(store): store for corpus in self.corpora for store in corpus.stores}.values()))


def prepare_data(
    config: Config,
    tokenizer: Tokenizer,
    scratch: Path,
    world: World,
    run_labels_version: int | None = None,
    cache_labels_version: int | None = None,
) -> Data:
    """Rank 0 tokenises first. The other ranks then find its cache, or build one on their own machine.

    The labels version is that of the run being resumed or evaluated, else the teacher cache's, else the
    current one. `scratch` holds the tokens of data that cannot be cached.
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


def _prepare(config: Config, tokenizer: Tokenizer, scratch: Path, version: int) -> Data:
    blocks = config.dataset if isinstance(config.dataset, list) else [config.dataset]
    if not blocks:
        raise UserError("dataset is an empty list. Give it at least one block.")
    if version == 1:
        tokenizer = jobs_v1.old_tokenizer(tokenizer)

    # Rows: each `dataset` block becomes a job, which knows its files and how to encode one row.
    datasets = [(_instantiate(block, tokenizer), block) for block in blocks]
    jobs = [_job(dataset, block, tokenizer, version) for dataset, block in datasets]
    packed = all(getattr(dataset, "packed", False) or block.get("packed") for dataset, block in datasets)
    check_packing(tokenizer, packed)

    # Tokens: every row is encoded once, into a cache on disk.
    train, validation = load_corpus("Data", jobs, scratch), None
    if isinstance(config.val_data, str):
        job = _validation_job(config.val_data, datasets[0][0], tokenizer, version)
        validation = load_corpus("Validation data", [job], scratch / "validation")
    elif config.val_data is not None:
        train, validation = train.hold_out(config.val_data)

    # Packs. Labels version 1 packed each document on its own, and a resumed run needs the same packs.
    capacity = tokenizer.max_seq_len if packed else None
    train_packs = PackedDataset(train, capacity, shuffle=config.shuffle, keep_rows_together=version > 1)
    validation_packs, overlap = None, 0
    if validation is not None:
        validation_packs = PackedDataset(validation, capacity, shuffle=False, keep_rows_together=version > 1)
        overlap = count_overlap(train, validation, has_own_source=isinstance(config.val_data, str))

    summary: dict[str, Any] = train.counts.to_json() | {
        "sources": [part for store in train.stores for part in store.parts],
        "left_out_files": {name: why for job in jobs for name, why in job.left_out.items()},
        "labels_version": version,
        "documents": len(train),
        "tokens": int(train.lengths.sum()),
        "validation_documents": len(validation or ()),
        "validation_overlap": overlap,
        "sample": preview(train[0], tokenizer),
        "packs": len(train_packs) if packed else None,
        "fill": float(train.lengths.sum() / (len(train_packs) * capacity)) if capacity else None,
    }
    _log_summary(summary, capacity, train[0].origin)
    return Data(train_packs, validation_packs, summary, version)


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


def _instantiate(block: Component, tokenizer: Tokenizer) -> Any:
    # torchtune would pack the whole data set in memory on every rank. Ask for it unpacked, and pack it here.
    unpacked = (
        {"packed": False} if block["_component_"].startswith("torchtune.") and block.get("packed") else {}
    )
    return components.instantiate("dataset", block, tokenizer, **unpacked)


def _job(dataset: Any, block: Component, tokenizer: Tokenizer, version: int) -> Job:
    if isinstance(dataset, AutoDataset):
        return dataclasses.replace(dataset, labels_version=version).job()
    return (jobs_v1.dataset_job if version == 1 else torchtune_datasets.dataset_job)(
        dataset, block, tokenizer
    )


def _validation_job(source: str, first_dataset: Any, tokenizer: Tokenizer, version: int) -> Job:
    """`val_data` is read with the options of the first training set, such as its columns."""
    base = first_dataset if isinstance(first_dataset, AutoDataset) else auto_dataset(tokenizer, "")
    return dataclasses.replace(base, source=source, split=None, labels_version=version).job(VALIDATION_SPLITS)


def _log_summary(summary: dict[str, Any], capacity: int | None, origin: str) -> None:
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
