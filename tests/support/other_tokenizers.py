"""Small tokenizers of each family, trained on one text, and toy checkpoints that use them."""

import json
import random

import tokenizers
import transformers
from tokenizers import decoders, models, normalizers, pre_tokenizers, trainers

from tt_ext.guard.toys import CHAT_TEMPLATE, write_toy

PIECES = {
    "emoji": ["😀", "😃", "🎉", "👩‍💻", " ok", "!"],
    "chinese": ["你好", "世界", "你们", "好的", "。", "龘"],
    "digits": ["20", "201", "2019", "48", "4", " 7", ".5", ",000", " apples"],
    "spaces": [" ", "  ", "    ", "\n", "\n\n", "\t", "a", "the"],
    "code": ["def f(x):", "\n    ", "return x", " == ", "[0]", "self.", "value_1", "):\n", "  # no"],
    "words": [" the", " then", " there", " un", " under", " understand", "able", "café", "The", "."],
}
INST_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'assistant' %}{{ m.content }}{{ eos_token }}"
    "{% else %}[INST] {{ m.content }} [/INST]\n{% endif %}{% endfor %}"
)
# As in Llama 2, a space on each side of the answer.
SPACED_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'assistant' %} {{ m.content }} {{ eos_token }}"
    "{% else %}[INST] {{ m.content }} [/INST]{% endif %}{% endfor %}"
)


def random_text(rng, kind=None, length=8):
    pieces = PIECES[kind] if kind else [piece for group in PIECES.values() for piece in group]
    return "".join(rng.choices(pieces, k=length))


def _corpus(seed):
    rng = random.Random(seed)
    return [random_text(rng, kind).replace("龘", "") for kind in PIECES for _ in range(40)]


def byte_level(
    size, seed, single_digits=False, normalizer=None, missing="", template=CHAT_TEMPLATE, added=()
):
    """`missing` are letters of the byte alphabet that it has no token for, as SmolLM2 lacks some."""
    backend = tokenizers.Tokenizer(models.BPE())
    steps = [pre_tokenizers.Digits(individual_digits=True)] if single_digits else []
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [*steps, pre_tokenizers.ByteLevel(add_prefix_space=False)]
    )
    backend.decoder = decoders.ByteLevel()
    if normalizer:
        backend.normalizer = normalizer
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=[letter for letter in pre_tokenizers.ByteLevel.alphabet() if letter not in missing],
        show_progress=False,
    )
    backend.train_from_iterator(_corpus(seed), trainer)
    backend.add_tokens(list(added))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|im_end|>", chat_template=template
    )


def sentencepiece(size, seed, template=INST_TEMPLATE):
    """As Llama 2's tokenizer.json: byte fallback, a dummy space, and a BOS."""
    trained = tokenizers.Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    texts = [part for text in _corpus(seed) for part in text.replace("🎉", "").replace("世", "").split("\n")]
    trained.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=size - 259, show_progress=False))
    model = json.loads(trained.to_str())["model"]
    names = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *model["vocab"]]
    backend = tokenizers.Tokenizer(
        models.BPE(
            {name: number for number, name in enumerate(names)},
            [tuple(merge) for merge in model["merges"]],
            unk_token="<unk>",
            byte_fallback=True,
        )
    )
    backend.add_special_tokens(names[:3])
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
    )


def with_other_ids(tokenizer, new_ids):
    """The same tokenizer, in which the token with id n has id `new_ids[n]`."""
    fields = json.loads(tokenizer.backend_tokenizer.to_str())
    fields["model"]["vocab"] = {name: new_ids[number] for name, number in fields["model"]["vocab"].items()}
    for token in fields["added_tokens"]:
        token["id"] = new_ids[token["id"]]
    fields["post_processor"] = None
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(json.dumps(fields)),
        chat_template=tokenizer.chat_template,
        **{role: tokenizer.special_tokens_map.get(role) for role in ("bos_token", "eos_token")},
    )


def write_checkpoint(folder, tokenizer, seed=1, padding=7, **fields):
    write_toy(
        folder, seed=seed, vocab_size=len(tokenizer) + padding, eos_token_id=tokenizer.eos_token_id, **fields
    )
    tokenizer.save_pretrained(folder)
    return folder
