# torchtune's knowledge_distillation_single_device on the SmolLM2 pair, set as cpu_360M_to_135M is.
# Only the tokenizer is ours, so that both read the same tokens: torchtune has none for SmolLM2.

student: ???
teacher: ???
data: ???
output_dir: ???

model:
  _component_: torchtune.models.llama3_2.lora_llama3_2
  lora_attn_modules: [q_proj, v_proj, output_proj]
  apply_lora_to_mlp: True
  lora_rank: 16
  lora_alpha: 32
  vocab_size: 49152
  num_layers: 30
  num_heads: 9
  num_kv_heads: 3
  embed_dim: 576
  intermediate_dim: 1536
  max_seq_len: 8192
  rope_base: 100000
  scale_factor: 1
teacher_model:
  _component_: torchtune.models.llama3_2.llama3_2
  vocab_size: 49152
  num_layers: 32
  num_heads: 15
  num_kv_heads: 5
  embed_dim: 960
  intermediate_dim: 2560
  max_seq_len: 8192
  rope_base: 100000
  scale_factor: 1
checkpointer:
  _component_: torchtune.training.FullModelHFCheckpointer
  checkpoint_dir: ${student}
  checkpoint_files: [model.safetensors]
  output_dir: ${output_dir}
  model_type: LLAMA3_2
teacher_checkpointer:
  _component_: torchtune.training.FullModelHFCheckpointer
  checkpoint_dir: ${teacher}
  checkpoint_files: [model.safetensors]
  output_dir: ${output_dir}
  model_type: LLAMA3_2
tokenizer: {_component_: tt_ext.data.hf_tokenizer, source: "${student}", max_seq_len: 2048}
dataset:
  _component_: torchtune.datasets.instruct_dataset
  source: json
  data_files: ${data}
  split: train
  column_map: {input: question, output: answer}
  packed: True

loss: {_component_: torchtune.modules.loss.CEWithChunkedOutputLoss}
kd_loss: {_component_: torchtune.modules.loss.ForwardKLWithChunkedOutputLoss}
kd_ratio: 0.5
optimizer: {_component_: torch.optim.AdamW, lr: 5e-4, weight_decay: 0.01}
lr_scheduler:
  _component_: torchtune.training.lr_schedulers.get_cosine_schedule_with_warmup
  num_warmup_steps: 2
metric_logger: {_component_: torchtune.training.metric_logging.DiskLogger, log_dir: "${output_dir}", filename: log.txt}
log_peak_memory_stats: True

seed: 0
shuffle: False
batch_size: 1
gradient_accumulation_steps: 1
epochs: 1
max_steps_per_epoch: null
resume_from_checkpoint: False
enable_activation_checkpointing: False
compile: False
device: cpu
dtype: fp32
