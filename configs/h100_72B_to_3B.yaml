# Qwen2.5 72B in 4 bits into Qwen2.5 3B with JSD and the student's own samples, on an H100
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
  lora_alpha: 256
  lora_attn_modules: [q_proj, v_proj, output_proj]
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
  divergence: jsd
  beta: 0.5
  chunk_size: 1024
kd_ratio: 0.5
on_policy:
  fraction: 0.5 # the fraction of steps that are on-policy
  max_new_tokens: 512

optimizer:
  _component_: torch.optim.AdamW
  lr: 3e-4
  weight_decay: 0.01
  fused: True
lr_scheduler:
  _component_: torchtune.training.lr_schedulers.get_cosine_schedule_with_warmup
  num_warmup_steps: 100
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
