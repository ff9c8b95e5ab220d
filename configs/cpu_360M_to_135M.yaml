# SmolLM2 360M into 135M with LoRA, on any CPU, in a few minutes
#
#   tune run tt_ext/kd_distributed --config cpu_360M_to_135M
#   tune run tt_ext/kd_distributed --config cpu_360M_to_135M student=DIR teacher=DIR data=chats.jsonl

student: HuggingFaceTB/SmolLM2-135M-Instruct # hub id or folder
teacher: HuggingFaceTB/SmolLM2-360M-Instruct
data: ${tt_ext.bundled:demo_chats.jsonl} # file, folder or hub id
val_data: 0.1 # file, folder, hub id, or a fraction of data to hold out
output_dir: outputs/cpu_360M_to_135M

model:
  _component_: tt_ext.models.from_pretrained
  source: ${student}
  lora_rank: 16 # null trains all weights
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
  divergence: forward_kl # or reverse_kl, jsd, tvd
  temperature: 1.0
# kd_ratio: 0.5 # mixes in cross-entropy on the labels; by default the loss is kd_loss alone

optimizer:
  _component_: torch.optim.AdamW
  # lr: 1e-4 # by default 5e-4 for LoRA, and 5e-5 for all weights
  weight_decay: 0.01
lr_scheduler:
  _component_: tt_ext.training.cosine_with_warmup # warmup_ratio: 0.05, min_lr_ratio: 0.1
clip_grad_norm: 1.0
batch_size: 1
gradient_accumulation_steps: 1
seed: 0

device: cpu
dtype: fp32
