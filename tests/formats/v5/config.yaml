student: student
teacher: teacher
data: chats.jsonl
val_data: 0.34
output_dir: run
model: {lora_rank: 2}
optimizer: {lr: 0.01}
guard: {inject: {fault: student_nan, step: 2}}
seed: 0
device: cpu
max_steps: 3
teacher_prompt: Be brief.
generate: {output: answers.jsonl, samples: 2, max_new_tokens: 4, keep_unfinished: true}
