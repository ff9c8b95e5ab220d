"""From the `dataset` and `val_data` keys to training and validation items, with an account of every row."""

import dataclasses
import textwrap
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tt_ext.config import components
from tt_ext.config.schema import Component, Config
from tt_ext.data import stock
from tt_ext.data.accounting import counted_corpus, marked
from tt_ext.data.corpus import Corpus, Items
from tt_ext.data.dataset import AutoDataset, auto_dataset, check_packing
from tt_ext.data.samples import LABELS_VERSION
from tt_ext.data.sources import VALIDATION_SPLITS
from tt_ext.errors import UserError
from tt_ext.runtime import files
from tt_ext.runtime.console import say
from tt_ext.runtime.world import World


@dataclass(frozen=True)
class Data:
    train: Items
    validation: Items | None
    summary: dict[str, Any]
    labels_version: int = LABELS_VERSION

    @property
    def corpora(self) -> list[Corpus]:
        return [items.corpus for items in (self.train, self.validation) if items is not None]

    @property
    def everything(self) -> Corpus:
        return Corpus(list({id(store): store for corpus in self.corpora for store in corpus.stores}.values()))


def prepare_data(
    config: Config, tokenizer: Any, scratch: Path, world: World, labels_version: int | None = None
) -> Data:
    """The first rank tokenises. The others then find its cache, or build their own machine's."""
    if world.is_first:
        files.remove(scratch)
        data = _prepare(config, tokenizer, scratch)
    world.barrier()
    if not world.is_first:
        data = _prepare(config, tokenizer, scratch)
    if len(set(world.gather(data.train.digest))) > 1:
        raise UserError(
            "The ranks do not see the same data. Give every node the same files, or a shared folder."
        )
    return data


def _prepare(config: Config, tokenizer: Any, scratch: Path) -> Data:
    blocks = config.dataset if isinstance(config.dataset, list) else [config.dataset]
    if not blocks:
        raise UserError("dataset is an empty list. Give it at least one block.")
    datasets = [_instantiate(block, tokenizer) for block in blocks]
    jobs = [
        dataset.job() if isinstance(dataset, AutoDataset) else stock.dataset_job(dataset, block, tokenizer)
        for dataset, block in zip(datasets, blocks, strict=True)
    ]
    packed = all(
        getattr(d, "packed", False) or b.get("packed") for d, b in zip(datasets, blocks, strict=True)
    )
    check_packing(tokenizer, packed)
    train, held_out = counted_corpus("Data", jobs, scratch), None
    if isinstance(config.val_data, str):
        like = datasets[0] if isinstance(datasets[0], AutoDataset) else auto_dataset(tokenizer, "")
        job = dataclasses.replace(like, source=config.val_data, split=None).job(VALIDATION_SPLITS)
        held_out = counted_corpus("Validation data", [job], scratch / "validation")
    elif config.val_data is not None:
        train, held_out = train.hold_out(config.val_data)
    capacity = tokenizer.max_seq_len if packed else None
    items = Items(train, capacity, mix=config.shuffle)
    summary: dict[str, Any] = dataclasses.asdict(train.counts) | {
        "sources": [part for store in train.stores for part in store.parts],
        "labels_version": LABELS_VERSION,
        "documents": len(train),
        "tokens": int(train.lengths.sum()),
        "validation_documents": len(held_out or ()),
        "sample": marked(train[0], tokenizer),
        "packs": len(items) if packed else None,
        "fill": float(train.lengths.sum() / (len(items) * capacity)) if capacity else None,
    }
    packing = f" in {len(items):,} packs of {capacity:,}, {summary['fill']:.1%} full" if packed else ""
    say(f"Data: training on {len(train):,} documents{packing}; {len(held_out or ()):,} are for validation.")
    say(
        f"Data: {train[0].origin}, with what is supervised in [[ ]]:\n{textwrap.indent(summary['sample'], '    ')}"
    )
    return Data(items, None if held_out is None else Items(held_out, capacity, mix=False), summary)


def _instantiate(block: Component, tokenizer: Any) -> Any:
    # torchtune would pack everything in memory on every rank, so its data sets come unpacked.
    unpacked = (
        {"packed": False} if block["_component_"].startswith("torchtune.") and block.get("packed") else {}
    )
    return components.instantiate("dataset", block, tokenizer, **unpacked)
