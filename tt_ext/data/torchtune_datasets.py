"""Reads a data set that torchtune's builders, or the user's own component, have already tokenised."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import xxhash

from tt_ext.config import components
from tt_ext.config.schema import DEFAULT_TEACHER, Component
from tt_ext.config.secrets import without_credentials
from tt_ext.data.chat.encoder import TRAINS_ON_INPUT, encoder_for
from tt_ext.data.chat.pairing import Overlong
from tt_ext.data.chat.teacher_view import TeacherRenderer
from tt_ext.data.chat.tokenizer import ONLY_LAST_DOCUMENT, Call, HFTokenizer
from tt_ext.data.chat.torchtune_tokenizer import without_truncation
from tt_ext.data.io.sources import DataFile
from tt_ext.data.samples import (
    IGNORE,
    BadRow,
    Document,
    Encoded,
    Tokenizer,
    from_token_ids,
    with_supervised_inputs,
)
from tt_ext.data.tokenising import DatasetSpec
from tt_ext.errors import UserError, first_line
from tt_ext.runtime.torchtune_internals import dataset_fingerprint


def instantiate(block: Component, tokenizer: Tokenizer) -> tuple[Any, list[Call]]:
    """The data set, and the chats that it tokenised as it was built, as it does if it packs them itself."""
    # torchtune would pack the whole data set in memory on every rank. Ask for it unpacked, and pack it here.
    unpacked = (
        {"packed": False} if block["_component_"].startswith("torchtune.") and block.get("packed") else {}
    )
    with _recording(tokenizer) as calls:
        return components.instantiate("dataset", block, tokenizer, **unpacked), calls


def dataset_spec(
    dataset: Any,
    block: Mapping[str, Any],
    tokenizer: Tokenizer,
    teacher: TeacherRenderer | None = None,
    earlier_calls: Sequence[Call] = (),
) -> DatasetSpec:
    """For a data set whose items have `tokens` and unshifted `labels`."""
    name = block["_component_"]
    if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise UserError(f"{name} must give a data set with a length and items by index.")
    pad_id = getattr(tokenizer, "pad_id", None)
    # Where the pad token is also BOS, stripping padding would strip the start of every sample.
    pad_id = None if pad_id == getattr(tokenizer, "bos_id", None) else pad_id

    renderer = teacher or TeacherRenderer(tokenizer)
    earlier_chats = _Chats(earlier_calls, renderer, pad_id, tokenizer.max_seq_len)

    def encode(index: int) -> Encoded:
        try:
            with without_truncation(tokenizer), _recording(tokenizer) as calls:
                item = dataset[index]
            tokens, labels = item["tokens"], item["labels"]
        except (ValueError, KeyError, TypeError, RuntimeError) as error:
            raise BadRow(f"cannot get its tokens and labels: {first_line(error)}") from error
        chats = _Chats(calls, renderer, pad_id, None) if calls else earlier_chats
        if "seq_lens" not in item:
            encoded = chats.whole(from_token_ids(tokens, labels, item.get("attention_mask"), pad_id))
            return encoded._replace(is_chat=encoded.is_chat or "mask" in item)
        # The item is one of torchtune's packs. Split it back into its documents.
        boundaries = np.cumsum(np.asarray(item["seq_lens"]))[:-1]
        pairs = zip(
            np.split(np.asarray(tokens), boundaries), np.split(np.asarray(labels), boundaries), strict=True
        )
        rows = [
            chats.whole(doc) for pair in pairs if len((doc := from_token_ids(*pair, None, pad_id)).tokens)
        ]
        return Encoded(
            [doc for row in rows for doc in row.documents],
            warnings=tuple(warning for row in rows for warning in row.warnings),
            unpaired_answers=sum(row.unpaired_answers for row in rows),
        )

    fingerprint = dataset_fingerprint(dataset) if name.startswith("torchtune.") else None
    label = without_credentials(str(block.get("data_files") or block.get("source") or name))
    part = DataFile(label, fingerprint, lambda: enumerate(range(len(dataset)), 1))
    settings = encoder_for(tokenizer).fingerprint
    overlong: Overlong = "split" if block.get("split_across_pack") else "truncate"
    settings = settings and repr((settings, block, renderer.fingerprint))
    return DatasetSpec(
        [part],
        encode,
        settings,
        tokenizer.max_seq_len,
        overlong,
        pairings={DEFAULT_TEACHER: renderer.pairing},
    )


def _recording(tokenizer: Tokenizer) -> AbstractContextManager[list[Call]]:
    return tokenizer.recording() if isinstance(tokenizer, HFTokenizer) else nullcontext([])


class _Chats:
    """Finds the chat behind a sample. The sample holds only its last document, and not the teacher's view."""

    def __init__(
        self, calls: Sequence[Call], teacher: TeacherRenderer, pad_id: int | None, max_seq_len: int | None
    ) -> None:
        """`max_seq_len` is the length at which the tokenizer cut the samples of `calls`."""
        self._teacher, self._pad_id = teacher, pad_id
        self._by_sample = {_key(self._sample(call, max_seq_len)): call for call in calls}
        warnings = [warning for call in calls for warning in call.encoded.warnings]
        warnings += [ONLY_LAST_DOCUMENT for call in calls if len(call.encoded.documents) > 1]
        self._warnings = tuple(dict.fromkeys(warnings))

    def whole(self, sample: Document) -> Encoded:
        if (call := self._by_sample.get(_key(sample))) is None:
            # It is no chat, or the data set has changed its tokens or labels, which are then kept.
            warnings = self._teacher.without_view(None, "holds token ids", "") if self._by_sample else ()
            return Encoded([sample], bool(self._by_sample), (*self._warnings, *warnings))
        *earlier, last = call.encoded.documents
        if last.tokens[0] != self._pad_id:
            last = last.window(0, len(self._sample(call, None).tokens))  # A last token may look like padding.
        encoded = call.encoded._replace(documents=[*earlier, last])
        if not call.trains_on_input:
            return self._teacher.add_to_chat(encoded, call.chat, None) if any(call.chat.trained) else encoded
        warnings = (*encoded.warnings, *self._teacher.without_view(None, *TRAINS_ON_INPUT))
        return encoded._replace(documents=with_supervised_inputs(encoded.documents), warnings=warnings)

    def _sample(self, call: Call, max_seq_len: int | None) -> Document:
        last = call.encoded.documents[-1]
        labels = np.where(last.supervised | call.trains_on_input, last.tokens, IGNORE)
        return from_token_ids(last.tokens[:max_seq_len], labels[:max_seq_len], None, self._pad_id)


def _key(doc: Document) -> int:
    return xxhash.xxh3_128_intdigest(doc.tokens.tobytes() + doc.supervised.tobytes())
