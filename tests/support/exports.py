"""Students of each family that tt_ext writes as GGUF, and their exports as transformers reads them."""

import json
from functools import partial

import torch
import transformers
from tokenizers import Regex, Tokenizer, normalizers, pre_tokenizers, processors

from support import other_tokenizers
from support.families import write_tiny
from support.runs import weights_in
from tt_ext.compression.gguf.writer import GgufModel
from tt_ext.guard.toys import CHAT_TEMPLATE, toy_tokenizer

SIZES = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16, "num_hidden_layers": 2}
LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 5e3, "factor": 8.0, "low_freq_factor": 1.0}
LLAMA3_ROPE |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 64}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 256}
GEMMA = {
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    "query_pre_attn_scalar": 16,
    "attn_logit_softcapping": None,
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e5},
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e2},
    },
}
# As in these families' tokenizer.json.
LLAMA3_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|"
    r"\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN2_SPLIT = LLAMA3_SPLIT.replace("{1,3}", "")
MISTRAL_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'assistant' %} {{ m.content }}{{ eos_token }}"
    "{% else %} [INST] {{ m.content }} [/INST]{% endif %}{% endfor %}"
)


def _wrapped(backend, template, **tokens):
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **tokens)


def split_by(pattern, ignore_merges=False, normalizer=None, bos=None, template=CHAT_TEMPLATE):
    backend = toy_tokenizer().backend_tokenizer
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(pattern), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.model.ignore_merges, backend.normalizer = ignore_merges, normalizer
    if bos:
        backend.post_processor = processors.TemplateProcessing(f"{bos} $A", special_tokens=[(bos, 0)])
    return _wrapped(backend, template, eos_token="<|im_end|>", bos_token=bos)


def sentencepiece(prepend_scheme, template):
    """`prepend_scheme` is Metaspace's: "first" for Mistral, and "never" for Gemma."""
    rules = json.loads(other_tokenizers.sentencepiece(380, seed=1).backend_tokenizer.to_str())
    backend = Tokenizer.from_str(json.dumps(rules | {"normalizer": None}))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=prepend_scheme, split=False)
    backend.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    backend.add_tokens(["<think>"])
    return _wrapped(backend, template, bos_token="<s>", eos_token="</s>", unk_token="<unk>")


def _llama3():
    return split_by(LLAMA3_SPLIT, True, bos="<|endoftext|>", template="{{ bos_token }}" + CHAT_TEMPLATE)


def _qwen():
    return split_by(QWEN2_SPLIT, normalizer=normalizers.NFC())


def _gemma():
    return sentencepiece("never", "{{ bos_token }}" + CHAT_TEMPLATE)


# By model type: the tokenizer, and the fields of the config.
FAMILIES = {
    "llama": (_llama3, {"rope_parameters": LLAMA3_ROPE, "attention_bias": True, "mlp_bias": True}),
    "mistral": (lambda: sentencepiece("first", MISTRAL_TEMPLATE), {"head_dim": 32, "sliding_window": 512}),
    "qwen2": (_qwen, {"rope_parameters": YARN, "layer_types": None, "tie_word_embeddings": True}),
    "qwen3": (_qwen, {"head_dim": 32, "layer_types": None}),
    "gemma3_text": (_gemma, GEMMA),
    "gemma3": (_gemma, GEMMA),
}


def write_student(folder, family, tokenizer=None, **changes):
    make_tokenizer, fields = FAMILIES[family]
    write_tiny(folder, family, **SIZES | fields | changes)
    (tokenizer or make_tokenizer()).save_pretrained(folder)
    return folder


def write_gguf(folder, file):
    """A model folder as an fp32 file."""
    GgufModel(folder, str(folder)).write(file, weights_in(folder).items(), "f32")
    return file


def read_by_transformers(path, source):
    """The model in fp32, from a GGUF file or any folder. `source` is the folder that the student began from."""
    load = partial(transformers.AutoModelForCausalLM.from_pretrained, dtype=torch.float32)
    if path.is_file():  # From the file alone, transformers finds neither Llama's biases nor Qwen3's head_dim.
        config = transformers.AutoConfig.from_pretrained(source).get_text_config()
        if config.model_type == "mistral":  # gguf knows it only as a Llama.
            config = transformers.LlamaConfig(
                **{k: x for k, x in config.to_dict().items() if k != "model_type"}
            )
        return load(path.parent, gguf_file=path.name, config=config)
    model = load(path)
    for parameter in model.parameters():
        if parameter.dtype == torch.bfloat16:  # w4a16's scales, in whose dtype it dequantizes
            parameter.data = parameter.data.float()
    if hasattr(model.config, "quantization_config"):
        with torch.compiler.set_stance("force_eager"):
            model.hf_quantizer.compressor.decompress_model(model)
    return model
