"""Which trials run. Every choice is made on the `select` split, and only then is the `report` split scored."""

import statistics
from dataclasses import dataclass

from benchmarks.recovery.trial import Trial

OURS, REFIT = "tt_ext", "tt_ext_refit"
METHODS = {
    "fine_tuning": "fine-tuning (TRL's `SFTTrainer`)",
    "stock_kd": "stock torchtune KD",
    "trl_distillation": "TRL's `DistillationTrainer`",
    OURS: "tt_ext",
    REFIT: "tt_ext with the refit",
}
SECONDS = 80  # The numbers of rows and updates below suit this budget.
# At full time each method tries these multiples of its best rate at half time.
_RATE_FACTORS = dict.fromkeys(METHODS, (0.5, 1)) | dict.fromkeys(("fine_tuning", "stock_kd"), (0.25, 0.5, 1))
_MIN_UPDATES = dict.fromkeys(("stock_kd", "trl_distillation"), 100)  # Fine-tuning makes more in any case.
# Times the budget. A peer that needs longer for its updates is shown, but is no finalist.
_MOST_OVERTIME = 1.25
_FRESH = 400  # more rows than a run gets through


def _half(method, rates, rows, batch_size=1, **settings):
    return [Trial(method, rate, batch_size, rows, share=0.5, **settings) for rate in rates]


SWEEPS = {
    "text": [
        *_half("fine_tuning", (1e-3, 2e-3, 4e-3), _FRESH),
        *_half("fine_tuning", (1e-4,), _FRESH, lora_rank=None),
        *_half("stock_kd", (1e-3, 2e-3, 4e-3), _FRESH),
        *_half("trl_distillation", (2e-3,), _FRESH),
        *_half(OURS, (1e-3, 2e-3, 4e-3), 32, cache=True),
        *_half(OURS, (1e-3,), 32, cache=True, kd_ratio=0.5),
        *_half(OURS, (2e-4,), 32, cache=True, lora_rank=None),
        *_half(OURS, (2e-3,), 32, cache=True, warmup=0, decay="none", clip=None),
    ],
    "reasoning": [
        *_half("fine_tuning", (5e-4, 1e-3, 2e-3), 64),
        *_half("fine_tuning", (1e-3, 2e-3), 32),
        *_half("fine_tuning", (1e-4,), 32, lora_rank=None),
        *_half("stock_kd", (1e-3,), 48),
        *_half("stock_kd", (5e-4, 2e-3), 32),
        *_half("trl_distillation", (5e-4, 1e-3), _FRESH, batch_size=2),
        *_half(OURS, (5e-4, 1e-3, 2e-3), 32, cache=True),
        *_half(OURS, (5e-4,), 48),
        *_half(OURS, (1e-3,), 32, cache=True, divergence="jsd"),
        *_half(OURS, (5e-4,), 32, off_policy_updates=32, on_policy_lr_factor=0.5),
        *_half(REFIT, (1e-4, 2e-4, 4e-4), 32, cache=True),
    ],
}


@dataclass(frozen=True)
class Choices:
    at_half_time: dict[str, Trial]  # each method's best
    at_full_time: dict[str, Trial]
    rate_sweep: list[Trial]  # all that were tried at full time
    peer: str  # the best method but ours
    compared: list[
        Trial
    ]  # Compared with that peer: each of ours at full time, and the best of them at half time


def run(runner, sweep, seeds):
    """The sweep of settings gets half of the time. Each method's best then gets all of it, at several rates."""

    def quality(trial):
        scores = runner.score(trial, "select")
        return statistics.mean(scores.get("exact", [0])), -statistics.mean(scores["loss"])

    def best_of_each_method(trials):
        methods = dict.fromkeys(trial.method for trial in trials)
        return {method: max((x for x in trials if x.method == method), key=quality) for method in methods}

    half, most_rows = best_of_each_method(sweep), max(trial.rows for trial in sweep)
    rate_sweep = [trial for best in half.values() for trial in _at_full_time(best, most_rows)]
    full = best_of_each_method(rate_sweep)
    ours = [x for x in full if x in (OURS, REFIT)]
    peers = [
        x for x in full if x not in ours and runner.seconds_of(full[x]) <= _MOST_OVERTIME * runner.seconds
    ]
    peer = max(peers, key=lambda method: quality(full[method]))
    compared = [*(full[method] for method in ours), max((half[method] for method in ours), key=quality)]
    finalists = [trial.but(seed=seed) for seed in range(seeds) for trial in (full[peer], *compared)]
    for trial in ["teacher", "student", *finalists, *full.values(), *half.values()]:
        runner.score(trial, "report")
    return Choices(half, full, rate_sweep, peer, compared)


def scaled(trial, times, batch_times=1):
    """For so many times the budget: the same number of epochs, and the same share of each stage."""
    return trial.but(
        batch_size=batch_times * trial.batch_size,
        rows=times * trial.rows,
        off_policy_updates=trial.off_policy_updates and times * trial.off_policy_updates // batch_times,
    )


def _at_full_time(trial, most_rows):
    longer = scaled(trial, 2)
    longer = longer.but(
        share=1.0, rows=min(longer.rows, most_rows), min_updates=_MIN_UPDATES.get(trial.method, 0)
    )
    return [longer.but(lr=factor * trial.lr) for factor in _RATE_FACTORS[trial.method]]
