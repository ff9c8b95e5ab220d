# Qwen3 1.7B into its own 4-bit GGUF file, on an H100
#
#   tune run tt_ext/kd_distributed --config h100_1.7B_to_q4_0
#   tune run --nproc_per_node 8 tt_ext/kd_distributed --config h100_1.7B_to_q4_0 qat.scheme=w4a16

student: Qwen/Qwen3-1.7B # hub id or folder
teacher: ${student} # its own unquantized checkpoint, or a larger model
data: arcee-ai/The-Tome # file, folder or hub id
val_data: 0.001 # file, folder, hub id, or a fraction of data to hold out
output_dir: outputs/h100_1.7B_to_q4_0

qat:
  scheme: q4_0 # or q8_0, w4a16, nvfp4
  calibration_tokens: 524288 # 0 with LoRA, q8_0 or nvfp4

model:
  _component_: tt_ext.models.from_pretrained
  source: ${student}
  lora_rank: null # all weights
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
kd_ratio: 1.0

optimizer:
  _component_: torch.optim.AdamW
  lr: 1e-5
  weight_decay: 0.0
  fused: True
lr_scheduler:
  _component_: tt_ext.training.cosine_with_warmup # warmup_ratio: 0.05, min_lr_ratio: 0.1
clip_grad_norm: 1.0
max_steps: 2000
run_val_every_n_steps: 250

# Sized by `tt-ext plan --config h100_1.7B_to_q4_0`, leaving 10% of GPU memory plus 1 GiB free.
sized_for: {gpu: h100, ranks: 1}
batch_size: 1
gradient_accumulation_steps: 4
enable_activation_checkpointing: False

device: cuda
dtype: bf16
compile: True
