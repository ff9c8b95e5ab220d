"""Tasks of lm-evaluation-harness on local files."""

import json

import yaml

from support.runs import write_lines

WORDS = ["red", "seven cats", "a river", "no", "the old house", "42", "tea"]
ROWS = [
    {"q": f"What is {word}?" * (1 + 2 * n), "choices": [word, WORDS[n - 1], WORDS[n - 2]], "label": n % 3}
    for n, word in enumerate(WORDS)
]
# A random model gets no text right, so this metric is a checksum of what it wrote.
FUNCTIONS = """\
import zlib

def checksum(doc, results):
    return {"checksum": zlib.crc32(results[0].encode())}

def log_prob(doc, results):
    return {"log_prob": results[0][0] + results[0][1]}
"""


def _mean_of(metric):
    return [{"metric": metric, "aggregation": "mean", "higher_is_better": True}]


TASKS = {
    "choice": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "num_fewshot": 2,
        "metric_list": _mean_of("acc") + _mean_of("acc_norm"),
    },
    "likelihood": {
        "output_type": "loglikelihood",
        "process_results": "F.log_prob",
        "metric_list": _mean_of("log_prob"),
    },
    "rolling": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "{{q}}",
        "metric_list": [{"metric": "bits_per_byte"}],
    },
    "writing": {
        "output_type": "generate_until",
        "generation_kwargs": {"until": ["e t", "z", "an"], "max_gen_toks": 40},
        "process_results": "F.checksum",
        "metric_list": _mean_of("checksum"),
    },
}


def write_task(folder, name, **fields):
    folder.mkdir(exist_ok=True)
    (folder / "functions.py").write_text(FUNCTIONS)
    data = str(write_lines(folder / "rows.jsonl", ROWS))
    task = {
        "task": name,
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": data, "train": data}},
        "test_split": "test",
        "training_split": "train",
        "doc_to_text": "Q: {{q}}\nA:",
        "doc_to_target": " {{choices[0]}}",
    }
    text = yaml.safe_dump(json.loads(json.dumps(task | fields)), sort_keys=False)
    (file := folder / f"{name}.yaml").write_text(text.replace(" F.", " !function functions."))
    return str(file)


def write_tasks(folder):
    return [write_task(folder, name, **fields) for name, fields in TASKS.items()]
