student: student
teacher: teacher
data: chats.jsonl
val_data: 0.25
output_dir: run
model: {lora_rank: 2}
tokenizer: {max_seq_len: 256}
optimizer: {lr: 0.01}
seed: 0
device: cpu
max_steps: 2
