# SmolLM2 360M pruned, distilled and quantized to a 4-bit GGUF file, on any CPU, in under ten minutes
#
#   tune run tt_ext/compress --config cpu_360M_compress
#   tune run tt_ext/compress --config cpu_360M_compress teacher=DIR data=chats.jsonl prune.params=80%
#
# It shows each stage at work. For a model to use, raise the sizes that are marked "small".

teacher: HuggingFaceTB/SmolLM2-360M-Instruct # hub id or folder
student: ${teacher} # it is cut out of the teacher; with another model here, nothing is pruned
data: ${tt_ext.bundled:demo_chats.jsonl} # file, folder or hub id
val_data: 0.1 # file, folder, hub id, or a fraction of data to hold out
output_dir: outputs/cpu_360M_compress

prune:
  params: 90% # or a size, such as 300M; null prunes nothing
  samples: 16 # small
  candidates: 1 # small
qat:
  scheme: q4_0 # or q8_0, w4a16, nvfp4; null quantizes nothing
compress:
  distill:
    max_steps: 4 # small
    optimizer: {lr: 2e-5} # so few steps cannot settle at the default of 1e-4
  qat:
    max_steps: 1 # small
    qat: {calibration_tokens: 1024} # small
generate:
  max_new_tokens: 16 # small; of each answer in the evaluation

tokenizer:
  max_seq_len: 512
optimizer:
  weight_decay: 0.0
  fused: True
seed: 0

device: cpu
dtype: fp32
