"""A Hugging Face tokenizer with its chat template, with the interface that torchtune's data sets expect."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tokenizers
import xxhash
from omegaconf import OmegaConf

from tt_ext.data.chat import chat_tokens, reasoning
from tt_ext.data.chat.chat_tokens import ChatTokens, encode
from tt_ext.data.chat.template import RESERVED_KWARGS, ChatTemplate, answer_end, without_nulls
from tt_ext.data.chat.tool_calls import call_end
from tt_ext.data.chat.turns import RenderedDocument, render_chat, render_prompt
from tt_ext.data.samples import BadRow, Chat, Encoded, prompt_document, with_rendered_prompts
from tt_ext.errors import UserError, first_line
from tt_ext.runtime.files import read_json
from tt_ext.runtime.hub import model_folder
from tt_ext.runtime.logging import logger
from tt_ext.runtime.versions import installed_version

# Ordinary text only. Sound tokenizer classes differ from their files in rare places, such as a space after a special
# token (Llama) or several spaces before a digit (SmolLM2), and there the student should see what it will at inference.
_PROBES = (
    "Hello, world! It's 2024, and I'M here.",
    "two  spaces,   three\n\n\tand a tab\r\n",
    "def f(x):\n    return x + 1234567\n",
    "你好，世界 😀 café नमस्ते",  # noqa: RUF001
)
_SPECIAL_TOKEN_ROLES = ("bos_token", "eos_token", "unk_token", "pad_token")
DEFAULT_MAX_SEQ_LEN = 2048
_PREFILL_TOKENS = 24

# For a model with no chat template, under `teacher_alignment`: the other model's has tokens that this one lacks.
PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message['role'] | capitalize }}:\n{{ message['content'] }}"
    "{{ eos_token + '\\n' if message['role'] == 'assistant' else '\\n\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
)
ONLY_LAST_DOCUMENT = (
    "hold answers that each need a document of their own. This data set can give only one sample for a row, so "
    "only the last document is trained. To train every answer, use tt_ext.data.auto_dataset."
)
_MEDIA = (
    "hold images, which this tokenizer leaves out. To keep them, use the model's own torchtune transform."
)
_CUT = "are longer than tokenizer.max_seq_len, and are truncated. To keep them whole, raise it."


def configured_eos_ids(folder: Path) -> set[int]:
    ids: list[Any] = []
    for file in (folder / "generation_config.json", folder / "config.json"):
        config = read_json(file) if file.is_file() else {}
        for section in (config, config.get("text_config") or {}):
            listed = section.get("eos_token_id")
            ids += listed if isinstance(listed, list) else [listed]
    return {n for n in ids if isinstance(n, int) and n >= 0}


def has_tokenizer(folder: Path) -> bool:
    # tekken.json alone is not enough: transformers converts it to a tokenizer with no bos or eos.
    return any((folder / name).is_file() for name in ("tokenizer.json", "vocab.json", "tokenizer.model"))


def load_tokenizer(folder: Path, source: str) -> Any:
    """`AutoTokenizer`'s result, unless it splits text differently from tokenizer.json.

    A tokenizer class keeps the file's vocabulary, but brings its own rules for splitting text. If
    tokenizer_config.json names the wrong class, the model gets tokens that it never saw, or text with no spaces.
    """
    # Imported here: it is slow, and stock configs do not need it.
    from transformers import AutoTokenizer

    hint = "Set tokenizer.source to a checkpoint with a tokenizer.json."
    if not has_tokenizer(folder):
        raise UserError(f"{source} holds no tokenizer. {hint}")
    try:
        # With mistral_common installed, transformers would pick its tokenizer, which has no Jinja template.
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, mistral_format=False)
        _without_limits(tokenizer.backend_tokenizer)
        if (folder / "tokenizer.json").is_file():
            tokenizer = _following_file(tokenizer, folder, source)
    except Exception as error:  # The tokenizers library raises bare Exceptions.
        raise UserError(f"Cannot load the tokenizer of {source}: {first_line(error)}.\n{hint}") from error
    return tokenizer


def _following_file(loaded: Any, folder: Path, source: str) -> Any:
    from transformers import PreTrainedTokenizerFast

    in_file = _without_limits(tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")))
    differing = [t for t in _PROBES if encode(loaded.backend_tokenizer, t).ids != encode(in_file, t).ids]
    if not differing:
        return loaded
    logger.info(
        f"Data: transformers {installed_version('transformers')} loads the tokenizer of {source} as "
        f"{type(loaded).__name__}, which splits {differing[0]!r} differently from its tokenizer.json. This run "
        "follows the file."
    )
    # The class may have supplied special tokens that no file names.
    special_tokens = {
        role: token
        for role in _SPECIAL_TOKEN_ROLES
        if (token := getattr(loaded, role)) is not None and in_file.token_to_id(token) is not None
    }
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder, **special_tokens)
    _without_limits(tokenizer.backend_tokenizer)
    tokenizer.config_corrections = {"tokenizer_class": "PreTrainedTokenizerFast", **special_tokens}
    return tokenizer


def config_corrections(tokenizer: Any) -> dict[str, str]:
    """The entries of tokenizer_config.json under which `AutoTokenizer` splits text as this loaded tokenizer does."""
    return vars(tokenizer).get("config_corrections", {})


def _without_limits(backend: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    backend.no_truncation()
    backend.no_padding()
    return backend


class Call(NamedTuple):
    """What a torchtune data set had the tokenizer encode."""

    chat: Chat
    encoded: Encoded
    trains_on_input: bool


class HFTokenizer:
    def __init__(
        self,
        source: str,
        max_seq_len: int | None,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        revision: str | None = None,
    ) -> None:
        self.source, self.max_seq_len = source, max_seq_len
        self.chat_template_kwargs = dict(chat_template_kwargs or {})
        folder = model_folder(source, revision=revision)
        self.hf = load_tokenizer(folder, source)
        self._backend = self.hf.backend_tokenizer
        self.chat_tokens = ChatTokens(self._backend)
        self.bos_id: int | None = self.hf.bos_token_id
        self.eos_id: int | None = self.hf.eos_token_id
        self.pad_id: int = next((i for i in (self.hf.pad_token_id, self.eos_id) if i is not None), 0)
        self._configured_stops = self._eos_ids_of(folder, self.hf)
        self._warned: set[str] = set()
        self._recorded: list[Call] | None = None
        self.template: ChatTemplate | None = None
        self.template_owner: Any = None  # the transformers tokenizer whose special tokens the template reads
        if chat_template or self.hf.chat_template:
            self._use_template(chat_template or self.hf.get_chat_template(), self.hf)

    def borrow_template(self, folder: Path, source: str) -> None:
        """Take another checkpoint's template if this one has none."""
        if (
            self.template is None
            and has_tokenizer(folder)
            and (other := load_tokenizer(folder, source)).chat_template
        ):
            logger.info(f"Data: {self.source} has no chat template, so chats use that of {source}.")
            self._configured_stops |= self._eos_ids_of(folder, other)
            self._use_template(other.get_chat_template(), other)

    def use_plain_template(self) -> None:
        """Take `PLAIN_TEMPLATE` if this checkpoint has no template."""
        if self.template is None:
            logger.info(
                f"Data: {self.source} has no chat template, so it reads chats as 'User:' and 'Assistant:'."
            )
            adds_bos = self.encode("a", add_eos=False)[0] == self.bos_id
            self._use_template(("{{ bos_token }}" if adds_bos else "") + PLAIN_TEMPLATE, self.hf)

    def _eos_ids_of(self, folder: Path, tokenizer: Any) -> set[int]:
        """The end tokens that a checkpoint's files name, by their ids in this tokenizer."""
        ids = [tokenizer.eos_token_id, *configured_eos_ids(folder)]
        tokens = [tokenizer.backend_tokenizer.id_to_token(n) for n in ids if n is not None]
        return {self._backend.token_to_id(token) for token in tokens if token} - {None}

    def _use_template(self, text: str, owner: Any) -> None:
        added = {token.content for token in self._backend.get_added_tokens_decoder().values()}
        control_tokens = frozenset(token for token in added if token.strip())
        self.template_owner = owner
        vars(self).pop("fingerprint", None)  # It is cached, and covers the template.
        self.template = ChatTemplate(
            text,
            # `eos_token` in a template means that of the checkpoint that the template came with.
            special_tokens=tuple(sorted((name, str(t)) for name, t in owner.special_tokens_map.items())),
            control_tokens=control_tokens,
            configured_stops=control_tokens & {self._backend.id_to_token(n) for n in self._configured_stops},
            eos_token=self.hf.eos_token or "",
        ).with_kwargs(self.chat_template_kwargs)

    @functools.cached_property
    def fingerprint(self) -> str:
        template = self.template and (self.template.text, self.template.special_tokens, self.template.kwargs)
        settings = (self._backend.to_str(), template, self.eos_id, sorted(self._configured_stops))
        return xxhash.xxh3_128_hexdigest(repr(settings).encode())

    def encode_chat(self, chat: Chat) -> Encoded:
        """Supervises what the model must write for each trained answer. docs/chat_templates.md has the rule."""
        return self._encode(chat, render_chat)

    def encode_prompt(self, chat: Chat) -> Encoded:
        """One document: all the messages, and then the generation prompt."""
        encoded = self._encode(chat, render_prompt)
        return encoded._replace(documents=[prompt_document(encoded.documents[0].tokens)])

    def _encode(
        self, chat: Chat, render: Callable[[ChatTemplate, Chat], tuple[list[RenderedDocument], list[str]]]
    ) -> Encoded:
        template = self.template
        if template is None:
            raise UserError(
                f"The data holds chats, but neither {self.source} nor the teacher has a chat template. "
                "Pass tokenizer.chat_template=FILE, or use an instruct checkpoint or plain text."
            )
        if chat.template_kwargs:
            if reserved := sorted(RESERVED_KWARGS & chat.template_kwargs.keys()):
                raise BadRow(f"its chat_template_kwargs set '{reserved[0]}', which tt_ext sets. Remove it")
            template = template.with_kwargs(without_nulls(chat.template_kwargs))
        tags = (*reasoning.THINK, *(reasoning.tags_of(template) or ()))
        masked, spelled = self.chat_tokens.control_text.masked(chat, tags)
        rendered, warnings = render(template, masked)
        if spelled:
            warnings.append(chat_tokens.WARNING)
        documents, messages = zip(*self.chat_tokens.documents(rendered), strict=True)
        answers = [[message - len(chat.messages) for message in of_doc] for of_doc in messages]
        encoded = Encoded(list(documents), True, tuple(dict.fromkeys(warnings)), answers=answers)
        if any(each.prompt_end is None for each in rendered[-1].completions):
            return with_rendered_prompts(encoded, chat, self.encode_prompt)
        return encoded

    def prefill_in(self, prompt: np.ndarray) -> tuple[reasoning.Prefill, int]:
        """The part of a reasoning block that the prompt's tokens end with, and the index at which it starts."""
        assert self.template is not None
        end = prompt[-_PREFILL_TOKENS:].tolist()
        prefill = reasoning.prefill_of(self.template, self.decode(end))
        counts = (n for n in range(len(end)) if prefill.text in self.decode(end[len(end) - n :]))
        return prefill, len(prompt) - next(counts, len(end))

    def encode(self, text: str, add_bos: bool = True, add_eos: bool = True) -> list[int]:
        ids: list[int] = encode(self._backend, text, add_special_tokens=add_bos).ids
        return (
            [*ids, self.eos_id] if add_eos and self.eos_id is not None and ids[-1:] != [self.eos_id] else ids
        )

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        return self._backend.decode(list(token_ids), skip_special_tokens=skip_special_tokens)

    @property
    def end_of_turn_id(self) -> int | None:
        """The token that a trained answer ends with."""
        if self.template is None:
            return self.eos_id
        return self._backend.token_to_id(answer_end(self.template).stop_token)

    @property
    def stop_tokens(self) -> list[int]:
        """Every token that ends an answer or a turn of tool calls."""
        after_call = self._backend.token_to_id(call_end(self.template)[0]) if self.template else None
        return sorted(n for n in {self.end_of_turn_id, after_call, *self._configured_stops} if n is not None)

    @property
    def call_end_id(self) -> int | None:
        """The token that ends a turn of tool calls, unless it ends an answer too."""
        after_call = self._backend.token_to_id(call_end(self.template)[0]) if self.template else None
        return None if after_call == self.end_of_turn_id else after_call

    def __call__(self, sample: Mapping[str, Any], inference: bool = False) -> dict[str, Any]:
        """For torchtune's data sets: its messages become tokens, and a mask that is True where not trained."""
        messages = sample["messages"]
        turns = [{"role": m.role.replace("ipython", "tool"), "content": m.text_content} for m in messages]
        chat = Chat(turns, [not m.masked for m in messages])
        trains_on_input = all(chat.trained)
        encoded = self.encode_chat(chat)
        if any(m.contains_media for m in messages):
            encoded = encoded._replace(warnings=(*encoded.warnings, _MEDIA))
        last = encoded.documents[-1]  # It holds the whole chat.
        if self._recorded is not None:
            self._recorded.append(Call(chat, encoded, trains_on_input))
        else:
            self._warn_once(*encoded.warnings)
            if len(encoded.documents) > 1:
                self._warn_once(ONLY_LAST_DOCUMENT)
            if len(last.tokens) > (self.max_seq_len or len(last.tokens)):
                self._warn_once(_CUT)

        mask = np.zeros_like(last.supervised) if trains_on_input else ~last.supervised
        rest = {key: value for key, value in sample.items() if key != "messages"}
        return rest | {
            "tokens": last.tokens.tolist()[: self.max_seq_len],
            "mask": mask.tolist()[: self.max_seq_len],
        }

    @contextmanager
    def recording(self) -> Iterator[list[Call]]:
        """Records what `__call__` encodes, so that a caller gets all documents and warnings, not only the last."""
        self._recorded = []
        try:
            yield self._recorded
        finally:
            self._recorded = None

    def _warn_once(self, *warnings: str) -> None:
        for warning in warnings:
            if warning not in self._warned:
                self._warned.add(warning)
                logger.warning(f"Some rows {warning}")


def hf_tokenizer(
    source: str,
    max_seq_len: int | None = DEFAULT_MAX_SEQ_LEN,
    chat_template: str | None = None,
    *,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    revision: str | None = None,
    path: str | None = None,
    merges_file: str | None = None,
    merges_path: str | None = None,
    vocab_path: str | None = None,
    special_tokens_path: str | None = None,
    prompt_template: None = None,
) -> HFTokenizer:
    """The tokenizer and chat template of a Hugging Face checkpoint.

    Args:
        source: A folder or a hub id.
        max_seq_len: The maximum length of a document, and the length of a pack. None sets no limit.
        chat_template: A Jinja file to use in place of the checkpoint's template.
        chat_template_kwargs: Variables for the template, such as `enable_thinking`. A row's column of this
            name overrides them.
        revision: A branch, tag or commit of a hub id.
        path, merges_file, merges_path, vocab_path, special_tokens_path, prompt_template: Ignored, so that
            a block written for one of torchtune's tokenizers still loads. `prompt_template` must be null.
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
    return HFTokenizer(source, max_seq_len, template, _checked_kwargs(chat_template_kwargs), revision)


def _checked_kwargs(kwargs: Any) -> dict[str, Any]:
    if OmegaConf.is_config(kwargs):
        kwargs = OmegaConf.to_container(kwargs, resolve=True)
    if kwargs is None:
        return {}
    if not isinstance(kwargs, Mapping) or not all(isinstance(name, str) for name in kwargs):
        raise UserError(
            "tokenizer.chat_template_kwargs must map names to values, as in "
            "tokenizer.chat_template_kwargs.enable_thinking=false."
        )
    if reserved := sorted(RESERVED_KWARGS & kwargs.keys()):
        raise UserError(f"tokenizer.chat_template_kwargs sets '{reserved[0]}', which tt_ext sets. Remove it.")
    return dict(kwargs)
