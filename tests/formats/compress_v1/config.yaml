teacher: teacher
data: chats.jsonl
val_data: 0.34
output_dir: run
prune: {intermediate_size: 4}
generate: {max_new_tokens: 2}
seed: 0
device: cpu
max_steps: 2
