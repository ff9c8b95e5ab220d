"""The peers that are Python libraries. They pin other versions than tt_ext's, so they get their own interpreter.

python -m benchmarks.qat.peers NAME MODEL DATA OUTPUT

All calibrate in fp32, on rows of 256 tokens from the pages that may be trained on.
"""

import sys
from functools import partial

import torch
import transformers

from benchmarks.qat import split

GROUP_SIZE = 64  # the largest that divides SmolLM2-135M's widths


def auto_round(model, tokenizer, data, output, **settings):
    from auto_round import AutoRound

    rows = [torch.tensor([row]) for row in split.calibration(data, tokenizer, 64)]
    AutoRound(
        model,
        tokenizer,
        scheme="GGUF:Q4_0",
        layer_config={"model.embed_tokens": "GGUF:Q8_0"},
        dataset=rows,
        nsamples=len(rows),
        seqlen=split.CONTEXT,
        batch_size=4,
        device_map="cpu",
        amp=False,
        enable_torch_compile=False,
        **settings,
    ).quantize_and_save(output, format="gguf:q4_0")


def llm_compressor(model, tokenizer, data, output, gptq):
    import datasets
    from compressed_tensors.quantization import preset_name_to_scheme
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import GPTQModifier, QuantizationModifier

    scheme = preset_name_to_scheme("W4A16", ["Linear"])
    scheme.weights.group_size = GROUP_SIZE
    settings = {"config_groups": {"group_0": scheme}, "ignore": ["lm_head"]}
    if gptq:
        rows = split.calibration(data, tokenizer, 128)
        oneshot(
            model=model,
            processor=tokenizer,
            recipe=GPTQModifier(**settings),
            dataset=datasets.Dataset.from_dict(
                {"input_ids": rows, "attention_mask": [[1] * len(row) for row in rows]}
            ),
            num_calibration_samples=len(rows),
            max_seq_length=split.CONTEXT,
        )
    else:
        oneshot(model=model, processor=tokenizer, recipe=QuantizationModifier(**settings))
    model.to(torch.bfloat16).save_pretrained(output, save_compressed=True)  # for a file of equal size


PEERS = {
    "auto_round": partial(auto_round, iters=0),  # what it recommends for GGUF
    "auto_round_tuned": partial(auto_round, iters=50, lr=5e-3, enable_alg_ext=True),  # its light recipe
    "w4a16": partial(llm_compressor, gptq=False),
    "w4a16_gptq": partial(llm_compressor, gptq=True),
}

if __name__ == "__main__":
    name, source, *paths = sys.argv[1:]
    PEERS[name](
        transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32),
        transformers.AutoTokenizer.from_pretrained(source),
        *paths,
    )
