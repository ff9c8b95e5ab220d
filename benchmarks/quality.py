"""Does it teach? One pass over the same rows by each method, scored on rows that none has seen."""

from benchmarks import recipes
from benchmarks.common import DEVICE, read_lines, write_lines
from tt_ext.answers.evaluate import evaluate
from tt_ext.config.loading import load_config

_TRAINING_ROWS, _HELD_OUT_ROWS = 192, 40
_AS_STOCK = (
    "lr_scheduler=torchtune.training.get_cosine_schedule_with_warmup",
    "lr_scheduler.num_warmup_steps=2",
)


def measure(data, scratch):
    rows = read_lines(data)
    training = write_lines(scratch / "training.jsonl", rows[:_TRAINING_ROWS])
    held_out = write_lines(scratch / "held_out.jsonl", rows[-_HELD_OUT_ROWS:])
    cache = f"teacher_cache={scratch / 'cache'}"  # Exact, so it changes only the time.
    recipes.ours(scratch / "unused", training, cache, recipe="cache_teacher")
    methods = {
        "plain fine-tuning": (cache, "kd_ratio=0"),
        "tt_ext, forward KL": (cache,),
        "tt_ext, JSD": (cache, "kd_loss.divergence=jsd"),
        "tt_ext, JSD, half on-policy": (
            "kd_loss.divergence=jsd",
            "on_policy={fraction: 0.5, max_new_tokens: 160}",
        ),
    }
    recipes.stock(scratch / "stock", training, "tokenizer.max_seq_len=512")
    folders, steps = {"stock torchtune KD": scratch / "stock/epoch_0"}, {}
    for number, (name, overrides) in enumerate(methods.items()):
        steps[name] = recipes.ours(scratch / str(number), training, *_AS_STOCK, *overrides)["steps"]
        folders[name] = scratch / str(number) / "final"
        print(f"{name}: trained", flush=True)
    return {
        "rows": [_TRAINING_ROWS, _HELD_OUT_ROWS],
        "tokens": sum(step["tokens"] for step in steps["plain fine-tuning"]),
        "skipped_steps": sum(step["skipped"] for run in steps.values() for step in run),
        "scores": _scores(folders, held_out),
    }


def _scores(folders, held_out):
    """The last folder's run is evaluated, with the others' exports beside it."""
    *others, (last, own) = folders.items()
    settings = [
        f"output_dir={own.parent}",
        f"val_data={held_out}",
        f"device={DEVICE.type}",
        "generate.max_new_tokens=1",
    ]
    settings += [f"evaluate.models.other_{number}={folder}" for number, (_, folder) in enumerate(others)]
    scores = evaluate(load_config("cpu_360M_to_135M", settings, of_run=True)).record["scores"]
    trained = {name: scores[f"other_{number}"] for number, (name, _) in enumerate(others)}
    return {"untrained": scores["before"], **trained, last: scores["after"], "teacher": scores["teacher"]}
