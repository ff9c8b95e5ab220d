student: student
teacher: teacher
data: prompts.jsonl
output_dir: run
generate: {output: answers.jsonl, samples: 2, max_new_tokens: 4, keep_unfinished: true}
device: cpu
