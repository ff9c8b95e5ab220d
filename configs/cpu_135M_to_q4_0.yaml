# SmolLM2 135M into its own 4-bit GGUF file, on any CPU, in a few minutes
#
#   tune run tt_ext/kd_distributed --config cpu_135M_to_q4_0
#   tune run tt_ext/kd_distributed --config cpu_135M_to_q4_0 student=DIR data=chats.jsonl qat.scheme=w4a16

student: HuggingFaceTB/SmolLM2-135M-Instruct # hub id or folder
teacher: ${student} # its own unquantized checkpoint, or a larger model
data: ${tt_ext.bundled:demo_chats.jsonl} # file, folder or hub id
val_data: 0.1 # file, folder, hub id, or a fraction of data to hold out
output_dir: outputs/cpu_135M_to_q4_0

qat:
  scheme: q4_0 # or q8_0, w4a16, nvfp4
  calibration_tokens: 16384 # 0 with LoRA, q8_0 or nvfp4

model:
  _component_: tt_ext.models.from_pretrained
  source: ${student}
  lora_rank: null # all weights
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
kd_ratio: 1.0

optimizer:
  _component_: torch.optim.AdamW
  lr: 3e-5
  weight_decay: 0.0
  fused: True
lr_scheduler:
  _component_: torchtune.training.lr_schedulers.get_cosine_schedule_with_warmup
  num_warmup_steps: 2
clip_grad_norm: 1.0
batch_size: 1
gradient_accumulation_steps: 1
seed: 0

device: cpu
dtype: fp32
