# Qwen2.5 72B in 4 bits into Qwen2.5 3B in two stages, the second on the student's own samples, on an H100
#
#   tune run tt_ext/kd_distributed --config h100_72B_to_3B
#   tune run --nproc_per_node 8 tt_ext/kd_distributed --config h100_72B_to_3B

student: Qwen/Qwen2.5-3B-Instruct # hub id or folder
teacher: Qwen/Qwen2.5-72B-Instruct
data: arcee-ai/The-Tome # file, folder or hub id
val_data: 0.001 # file, folder, hub id, or a fraction of data to hold out
output_dir: outputs/h100_72B_to_3B

model:
  _component_: tt_ext.models.from_pretrained
  source: ${student}
  lora_rank: 128 # null trains all weights
  lora_alpha: 32 # for any rank
  lora_attn_modules: [q_proj, k_proj, v_proj, output_proj]
  apply_lora_to_mlp: True
teacher_model:
  _component_: tt_ext.teacher.from_pretrained
  source: ${teacher}
  quantize: nf4 # or null, int8, fp8
tokenizer:
  _component_: tt_ext.data.hf_tokenizer
  source: ${student}
  max_seq_len: 4096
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
  start: 0.75 # the share of the run that trains on the data's answers first
  fraction: 1 # of the later steps, that are on-policy
  divergence: reverse_kl
  lr_factor: 0.5
  max_new_tokens: 1024

optimizer:
  _component_: torch.optim.AdamW
  # lr: 1e-4 # by default 5e-4 for LoRA, and 5e-5 for all weights
  weight_decay: 0.01
  fused: True
lr_scheduler:
  _component_: tt_ext.training.cosine_with_warmup # warmup_ratio: 0.05, min_lr_ratio: 0.1
clip_grad_norm: 1.0
run_val_every_n_steps: 1000

# Sized by `tt-ext plan --config h100_72B_to_3B`, leaving 10% of GPU memory plus 1 GiB free.
sized_for: {gpu: h100, ranks: 1}
batch_size: 8
gradient_accumulation_steps: 1
enable_activation_checkpointing: True

device: cuda
dtype: bf16
compile: True
