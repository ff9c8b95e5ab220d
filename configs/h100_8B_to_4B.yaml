# Llama 3.1 8B pruned to 4B and distilled on all weights, on two or more H100s
#
#   tune run --nproc_per_node 2 tt_ext/compress --config h100_8B_to_4B
#   tune run --nproc_per_node 8 tt_ext/compress --config h100_8B_to_4B teacher=DIR data=chats.jsonl qat.scheme=q4_0
#
# The 4B's weights, gradients and Adam's state take 60 GiB, so one H100 is too small.
# The Llama models are gated: accept their licence on the hub, then run `hf auth login`.

teacher: meta-llama/Llama-3.1-8B-Instruct # hub id or folder
student: ${teacher} # it is cut out of the teacher; with another model here, nothing is pruned
data: arcee-ai/The-Tome # file, folder or hub id
val_data: 0.0002 # file, folder, hub id, or a fraction of data to hold out
output_dir: outputs/h100_8B_to_4B

prune:
  params: 4B # or a share, such as 50%
qat:
  scheme: null # or q4_0, q8_0, w4a16, nvfp4, which add a stage

tokenizer:
  max_seq_len: 4096
dataset:
  skip_bad_rows: True # counted and reported; one bad row would otherwise stop the run
kd_loss:
  chunk_size: 1024
optimizer:
  # lr: 1e-4 # by default 1e-4 to recover from pruning, and 1e-5 to train through a quantization
  weight_decay: 0.01
  fused: True
run_val_every_n_steps: 1000

# Sized by `tt-ext plan --config h100_8B_to_4B qat.scheme=q4_0`, leaving 10% of GPU memory plus 1 GiB free.
sized_for: {gpu: h100, ranks: 2}
batch_size: 1
gradient_accumulation_steps: 8
enable_activation_checkpointing: False

device: cuda
dtype: bf16
compile: True
