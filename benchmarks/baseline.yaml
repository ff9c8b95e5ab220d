# SmolLM2 360M into 135M, with the settings that the peers are given too. The figures in docs/ were measured with it.

student: HuggingFaceTB/SmolLM2-135M-Instruct
teacher: HuggingFaceTB/SmolLM2-360M-Instruct
data: ${tt_ext.bundled:demo_chats.jsonl}
val_data: 0.1
output_dir: outputs/cpu_360M_to_135M

model:
  _component_: tt_ext.models.from_pretrained
  source: ${student}
  lora_rank: 16
  lora_alpha: null # twice the rank
  lora_attn_modules: null # no k_proj
teacher_model:
  _component_: tt_ext.teacher.from_pretrained
  source: ${teacher}
tokenizer:
  _component_: tt_ext.data.hf_tokenizer
  source: ${student}
  max_seq_len: 512
dataset:
  _component_: tt_ext.data.auto_dataset
  source: ${data}
  packed: True

kd_loss:
  _component_: tt_ext.losses.DistillLoss
  divergence: forward_kl
  temperature: 1.0
kd_ratio: 0.5

optimizer:
  _component_: torch.optim.AdamW
  lr: 5e-4
  weight_decay: 0.01
lr_scheduler: null
clip_grad_norm: 1.0
batch_size: 1
gradient_accumulation_steps: 1
seed: 0

device: cpu
dtype: fp32
