"""A Hugging Face tokenizer with its chat template, in the shape that torchtune's data sets call."""

import bisect
import functools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from tt_ext.data.control_text import ControlText
from tt_ext.data.samples import BadRow, Chat, Document, document
from tt_ext.data.template import ChatTemplate
from tt_ext.errors import UserError, first_line
from tt_ext.runtime.console import say
from tt_ext.runtime.hub import model_folder

DEFAULT_MAX_SEQ_LEN = 2048


class HFTokenizer:
    def __init__(self, source: str, max_seq_len: int | None, chat_template: str | None = None) -> None:
        self.source, self.max_seq_len = source, max_seq_len
        self.hf = _load(source)
        self._backend = self.hf.backend_tokenizer
        self._control_ids = set(self._backend.get_added_tokens_decoder())
        self.control_text = ControlText(self._backend)
        self.bos_id: int | None = self.hf.bos_token_id
        self.eos_id: int | None = self.hf.eos_token_id
        self.pad_id: int = next((i for i in (self.hf.pad_token_id, self.eos_id) if i is not None), 0)
        self._configured_stops = _configured_stops(model_folder(source))
        self.template: ChatTemplate | None = None
        self.template_owner: Any = None  # the transformers tokenizer that renders the template
        if chat_template or self.hf.chat_template:
            self._use_template(chat_template or self.hf.get_chat_template(), self.hf)

    def borrow_template(self, folder: Path, source: str) -> None:
        """Take another checkpoint's template if this one has none."""
        if self.template is None and _has_tokenizer(folder) and (other := _load(str(folder))).chat_template:
            say(f"Data: {self.source} has no chat template, so chats use that of {source}.")
            self._use_template(other.get_chat_template(), other)
            self._configured_stops |= _configured_stops(folder)

    def _use_template(self, text: str, owner: Any) -> None:
        # The owner renders it, because `eos_token` in a template means the owner's.
        self.template = ChatTemplate(text, owner.apply_chat_template)
        self.template_owner = owner
        self._template_tokens = {name: str(token) for name, token in owner.special_tokens_map.items()}

    @functools.cached_property
    def fingerprint(self) -> str:
        template = self.template and (self.template.text, sorted(self._template_tokens.items()))
        return xxhash.xxh3_128_hexdigest(repr((self._backend.to_str(), template, self.eos_id)).encode())

    def encode_chat(self, chat: Chat) -> Document:
        """Supervises each trained answer and its end-of-turn token."""
        if self.template is None:
            raise UserError(
                f"The data holds chats, but neither {self.source} nor the teacher has a chat template. "
                "Pass tokenizer.chat_template=FILE, or use an instruct checkpoint or plain text."
            )
        text, answers = self.template.render(chat)
        encoding = self._encode(text, add_special_tokens=False)
        ids, offsets = encoding.ids, encoding.offsets
        if self.control_text.occurs_in(chat):
            masked, answers = self.template.render(self.control_text.masked(chat))
            if len(masked) != len(text):
                raise BadRow("a message spells a control token that the chat template itself acts on")
            ids, offsets = self.control_text.spelled_out(masked, ids, offsets)
        supervised = np.zeros(len(ids) + 1, dtype=bool)
        for start, end in answers:
            first = bisect.bisect_right(offsets, start, key=lambda span: span[1])
            after = bisect.bisect_left(offsets, end, key=lambda span: span[0])
            closing = self._end_of_turn(text, end, ids, offsets, after)
            if closing == len(ids) and self.eos_id is not None:
                # The template ends a chat with nothing, so the student could never stop.
                ids.append(self.eos_id)
            supervised[first : after if closing is None else closing + 1] = True
        return document(ids, supervised[: len(ids)])

    def _end_of_turn(
        self, text: str, end: int, ids: list[int], offsets: list[tuple[int, int]], after: int
    ) -> int | None:
        """The index of the control token that closes an answer; past the last if only space follows."""
        for index in range(after, len(offsets)):
            if ids[index] in self._control_ids:
                return index
            if text[end : offsets[index][1]].strip():
                return None
        return len(offsets)

    def encode_text(self, text: str) -> Document:
        ids = self.encode(text) if text.strip() else []
        return document(ids, np.ones(len(ids)))

    def encode(self, text: str, add_bos: bool = True, add_eos: bool = True) -> list[int]:
        ids: list[int] = self._encode(text, add_special_tokens=add_bos).ids
        return (
            [*ids, self.eos_id] if add_eos and self.eos_id is not None and ids[-1:] != [self.eos_id] else ids
        )

    def _encode(self, text: str, add_special_tokens: bool) -> Any:
        try:
            return self._backend.encode(text, add_special_tokens=add_special_tokens)
        except (TypeError, UnicodeError) as error:
            raise BadRow("its text holds half of a surrogate pair, which is not valid Unicode") from error

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        return self._backend.decode(list(token_ids), skip_special_tokens=skip_special_tokens)

    @functools.cached_property
    def end_of_turn_id(self) -> int | None:
        """The token that a trained answer ends with."""
        if self.template is None:
            return self.eos_id
        turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hi"}]
        probe = self.encode_chat(Chat(turns, [False, True]))
        last = int(probe.tokens[probe.supervised][-1])
        return last if last in self._control_ids else self.eos_id

    @property
    def stop_tokens(self) -> list[int]:
        """Every token that ends an answer."""
        return sorted(n for n in {self.eos_id, self.end_of_turn_id, *self._configured_stops} if n is not None)

    def __call__(self, sample: Mapping[str, Any], inference: bool = False) -> dict[str, Any]:
        """For torchtune's data sets: its messages become tokens, and a mask that is True where not trained."""
        messages = sample["messages"]
        turns = [{"role": m.role.replace("ipython", "tool"), "content": m.text_content} for m in messages]
        chat = self.encode_chat(Chat(turns, [not m.masked for m in messages]))
        trains_on_input = not any(m.masked for m in messages)
        mask = np.zeros_like(chat.supervised) if trains_on_input else ~chat.supervised
        rest = {key: value for key, value in sample.items() if key != "messages"}
        return rest | {
            "tokens": chat.tokens.tolist()[: self.max_seq_len],
            "mask": mask.tolist()[: self.max_seq_len],
        }


def hf_tokenizer(
    source: str,
    max_seq_len: int | None = DEFAULT_MAX_SEQ_LEN,
    chat_template: str | None = None,
    *,
    path: str | None = None,
    merges_file: str | None = None,
    merges_path: str | None = None,
    vocab_path: str | None = None,
    special_tokens_path: str | None = None,
    prompt_template: None = None,
) -> HFTokenizer:
    """The tokenizer and chat template of a Hugging Face checkpoint.

    Args:
        source: a folder or a hub id.
        max_seq_len: the longest document, and the length of a pack. None sets no limit.
        chat_template: a Jinja file to use in place of the checkpoint's template.
        path, merges_file, merges_path, vocab_path, special_tokens_path, prompt_template: may stay in a
            block that named one of torchtune's tokenizers. `source` takes their place.
    """
    if prompt_template is not None:
        raise UserError(
            "tokenizer.prompt_template is torchtune's. Remove it, or pass tokenizer.chat_template=FILE."
        )
    if max_seq_len is not None and max_seq_len < 2:
        raise UserError(f"tokenizer.max_seq_len is {max_seq_len}, but it must be at least 2.")
    try:
        template = Path(chat_template).expanduser().read_text(encoding="utf-8-sig") if chat_template else None
    except (OSError, UnicodeError) as error:
        raise UserError(f"tokenizer.chat_template must name a Jinja file: {first_line(error)}.") from error
    return HFTokenizer(source, max_seq_len, template)


def _configured_stops(folder: Path) -> set[int]:
    stops: set[int] = set()
    for file in (folder / "generation_config.json", folder / "config.json"):
        if file.is_file():
            ids = json.loads(file.read_bytes()).get("eos_token_id")
            stops.update(n for n in (ids if isinstance(ids, list) else [ids]) if isinstance(n, int))
    return stops


def _has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in ("tokenizer.json", "vocab.json", "tokenizer.model"))


def _load(source: str) -> Any:
    from transformers import AutoTokenizer  # It takes over a second, which stock configs need not pay.

    folder = model_folder(source)
    way_out = "Set tokenizer.source to a checkpoint with a tokenizer.json."
    if not _has_tokenizer(folder):
        raise UserError(f"{source} holds no tokenizer. {way_out}")
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        tokenizer.backend_tokenizer.no_truncation()
        tokenizer.backend_tokenizer.no_padding()
    except Exception as error:  # The tokenizers library raises bare Exceptions.
        raise UserError(f"Cannot load the tokenizer of {source}: {first_line(error)}.\n{way_out}") from error
    return tokenizer
