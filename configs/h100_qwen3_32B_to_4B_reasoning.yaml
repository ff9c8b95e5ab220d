# Qwen3 32B teaches Qwen3 4B Base to reason, on traces and then on its own long answers, on eight H100s
#
#   tune run --nproc_per_node 8 tt_ext/kd_distributed --config h100_qwen3_32B_to_4B_reasoning
#
# To sample with vLLM, which must be installed, add on_policy.engine=vllm.
# docs/reasoning.md gives the hours, the disk space and the reason for each setting.

student: Qwen/Qwen3-4B-Base # hub id or folder. Qwen/Qwen3-4B has been distilled already.
teacher: Qwen/Qwen3-32B
data: open-r1/OpenR1-Math-220k # file, folder or hub id. Each answer should have its reasoning.
val_data: 0.002 # file, folder, hub id, or a fraction of data to hold out
output_dir: outputs/h100_qwen3_32B_to_4B_reasoning

model:
  _component_: tt_ext.models.from_pretrained
  source: ${student}
  lora_rank: null # trains all weights
teacher_model:
  _component_: tt_ext.teacher.from_pretrained
  source: ${teacher}
  quantize: null # or nf4, int8, fp8
tokenizer:
  _component_: tt_ext.data.hf_tokenizer
  source: ${student}
  max_seq_len: 32768
  chat_template_kwargs: {enable_thinking: True}
dataset:
  _component_: tt_ext.data.auto_dataset
  source: ${data}
  packed: True
  skip_bad_rows: True # counted and reported; one bad row would otherwise stop the run

kd_loss:
  _component_: tt_ext.losses.DistillLoss
  divergence: forward_kl # or reverse_kl, jsd, tvd
  chunk_size: 1024
# kd_ratio: 0.5 # mixes in cross-entropy on the labels; by default the loss is kd_loss alone
on_policy:
  start: 0.85 # the share of the run that trains on the data's answers first
  fraction: 1 # of the later steps, that are on-policy
  divergence: reverse_kl
  lr_factor: 2 # The cosine has nearly ended by then, so this gives 30% to 20% of optimizer.lr.
  max_new_tokens: 8192
  batch_size: 30 # as many answers of that length as the KV cache has room for
generate:
  max_new_tokens: 16384 # for tt_ext/evaluate and tt_ext/generate

optimizer:
  _component_: torch.optim.AdamW
  # lr: 1e-4 # by default 5e-4 for LoRA, and 5e-5 for all weights
  weight_decay: 0.01
  fused: True
lr_scheduler:
  _component_: tt_ext.training.cosine_with_warmup # warmup_ratio: 0.05, min_lr_ratio: 0.1
clip_grad_norm: 1.0
epochs: 2
run_val_every_n_steps: 100

# Sized by `tt-ext plan --config h100_qwen3_32B_to_4B_reasoning`, leaving 10% of GPU memory plus 1 GiB free.
sized_for: {gpu: h100, ranks: 8}
batch_size: 1
gradient_accumulation_steps: 4
enable_activation_checkpointing: True
frozen_weights: shard # A whole teacher on each GPU would leave no room for the KV cache.

device: cuda
dtype: bf16
compile: True
