"""TRL's chat templates, read where they are installed, on a toy tokenizer that has their control tokens."""

import importlib.util
import itertools
import json
import re
from pathlib import Path

import tokenizers

from tt_ext.data import hf_tokenizer
from tt_ext.data.samples import Chat

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(file.stem for file in FOLDER.glob("*.jinja") if "_training" not in file.stem)

BAR, LOW = "\uff5c", "\u2581"  # as in DeepSeek's tokens
_SPECIAL = re.compile(
    rf"<[|{BAR}][\w{LOW}/\"]+[|{BAR}]?>|<\w+\|>|</?s>|<(?:start|end)_of_\w+>|</?assistant>"
    r"|\[/?(?:INST|THINK|ARGS|TOOL_\w+|SYSTEM_PROMPT|AVAILABLE_TOOLS)\]"
)
_ORDINARY = re.compile(r"</?(?:think|tool_call|tool_response)>")
# These are put together from a message's role, so a template's text does not spell them.
_ROLE_TOKENS = ["<|system|>", "<|user|>", "<|assistant|>"]


def template_text(name):
    return (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")


def byte_backend():
    """One token for each byte, and one for two line breaks, as real vocabularies have."""
    alphabet = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "\u010a\u010a"]
    model = tokenizers.models.BPE({text: n for n, text in enumerate(alphabet)}, [("\u010a", "\u010a")])
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return backend


def toy_for(text, folder, backend=None, stops=(), **options):
    """`stops` go to generation_config.json."""
    backend = backend or byte_backend()
    backend.add_special_tokens(sorted({"<s>", "</s>", *_ROLE_TOKENS, *stops, *_SPECIAL.findall(text)}))
    backend.add_tokens(sorted(set(_ORDINARY.findall(text))))
    folder.mkdir(exist_ok=True)
    backend.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": text}))
    generation = {"eos_token_id": [backend.token_to_id(token) for token in stops]}
    (folder / "generation_config.json").write_text(json.dumps(generation))
    return hf_tokenizer(str(folder), None, **options)


def system(text):
    return {"role": "system", "content": text}


def user(text):
    return {"role": "user", "content": text}


def answer(text, *calls, reasoning=None):
    message = {"role": "assistant", "content": text}
    if calls:
        message["tool_calls"] = list(calls)
    return message | ({"reasoning_content": reasoning} if reasoning else {})


def call(number, city):
    function = {"name": "weather", "arguments": {"city": city}}
    return {"id": f"abcdefgh{number}", "type": "function", "function": function}


def result(number, text):
    return {"role": "tool", "name": "weather", "tool_call_id": f"abcdefgh{number}", "content": text}


_CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "A city."}}}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "FORECAST", "parameters": _CITY}}
]


def encode(tokenizer, messages, tools=None, **template_kwargs):
    trained = [message["role"] == "assistant" for message in messages]
    return tokenizer.encode_chat(Chat(messages, trained, tools, template_kwargs))


def stretches(tokenizer, doc):
    """Each run of tokens that are all supervised or all not: (is supervised, its text)."""
    pairs = zip(doc.tokens.tolist(), doc.supervised.tolist(), strict=True)
    groups = itertools.groupby(pairs, key=lambda pair: pair[1])
    return [(flag, tokenizer.decode([token for token, _ in group])) for flag, group in groups]


def shown(tokenizer, encoded):
    """Each document's text, with what is supervised between ⟦ and ⟧."""
    return [
        "".join(f"⟦{text}⟧" if flag else text for flag, text in stretches(tokenizer, doc))
        for doc in encoded.documents
    ]
