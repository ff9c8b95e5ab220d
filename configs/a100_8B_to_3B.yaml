# Llama 3.1 8B into Llama 3.2 3B with LoRA, on an A100 of 80 GB
#
#   tune run tt_ext/kd_distributed --config a100_8B_to_3B
#   tune run --nproc_per_node 8 tt_ext/kd_distributed --config a100_8B_to_3B
#
# The Llama models are gated: accept their licence on the hub, then run `hf auth login`.

student: meta-llama/Llama-3.2-3B-Instruct # hub id or folder
teacher: meta-llama/Llama-3.1-8B-Instruct
data: arcee-ai/The-Tome # file, folder or hub id
val_data: 0.001 # file, folder, hub id, or a fraction of data to hold out
output_dir: outputs/a100_8B_to_3B

model:
  _component_: tt_ext.models.from_pretrained
  source: ${student}
  lora_rank: 256 # null trains all weights
  lora_alpha: 32 # for any rank
  lora_attn_modules: [q_proj, k_proj, v_proj, output_proj]
  apply_lora_to_mlp: True
teacher_model:
  _component_: tt_ext.teacher.from_pretrained
  source: ${teacher}
  quantize: null # or nf4, int8
tokenizer:
  _component_: tt_ext.data.hf_tokenizer
  source: ${student}
  max_seq_len: 8192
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

optimizer:
  _component_: torch.optim.AdamW
  # lr: 1e-4 # by default 5e-4 for LoRA, and 5e-5 for all weights
  weight_decay: 0.01
  fused: True
lr_scheduler:
  _component_: tt_ext.training.cosine_with_warmup # warmup_ratio: 0.05, min_lr_ratio: 0.1
clip_grad_norm: 1.0
run_val_every_n_steps: 1000

# Sized by `tt-ext plan --config a100_8B_to_3B`, leaving 10% of GPU memory plus 1 GiB free.
sized_for: {gpu: a100, ranks: 1}
batch_size: 1
gradient_accumulation_steps: 4
enable_activation_checkpointing: False

device: cuda
dtype: bf16
compile: True
