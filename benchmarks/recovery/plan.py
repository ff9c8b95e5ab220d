"""Which trials run. Every choice is made on the `select` split, and only then is the `report` split scored."""

import statistics
from dataclasses import dataclass

from benchmarks.recovery.trial import Trial

OURS = "tt_ext"
METHODS = {
    "fine_tuning": "fine-tuning (TRL's `SFTTrainer`)",
    "stock_kd": "stock torchtune KD",
    "trl_distillation": "TRL's `DistillationTrainer`",
    OURS: "tt_ext",
}
SECONDS = 80  # The numbers of rows and updates below suit this budget.
_PEERS_AT_FULL_TIME = 3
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
    ],
}


@dataclass(frozen=True)
class Choices:
    at_half_time: dict[str, Trial]  # each method's best
    at_full_time: dict[str, Trial]  # of the methods that went on
    peer: str  # the best method but ours


def run(runner, sweep, seeds):
    """Successive halving. The sweep gets half of the time, and then our best trial and the peers' best get all."""

    def quality(trial):
        scores = runner.score(trial, "select")
        return statistics.mean(scores.get("exact", [0])), -statistics.mean(scores["loss"])

    def best_of_each_method(trials):
        methods = dict.fromkeys(trial.method for trial in trials)
        return {method: max((x for x in trials if x.method == method), key=quality) for method in methods}

    half, most_rows = best_of_each_method(sweep), max(trial.rows for trial in sweep)
    peers = sorted((x for x in sweep if x.method != OURS), key=quality, reverse=True)[:_PEERS_AT_FULL_TIME]
    full = best_of_each_method([_at_full_time(x, most_rows) for x in [*peers, half[OURS]]])
    peer = max((method for method in full if method != OURS), key=lambda method: quality(full[method]))
    finalists = [full[method].but(seed=seed) for seed in range(seeds) for method in (peer, OURS)]
    for trial in ["teacher", "student", *finalists, *full.values(), *half.values()]:
        runner.score(trial, "report")
    return Choices(half, full, peer)


def scaled(trial, times, batch_times=1):
    """For so many times the budget: the same number of epochs, and the same share of each stage."""
    return trial.but(
        batch_size=batch_times * trial.batch_size,
        rows=times * trial.rows,
        off_policy_updates=trial.off_policy_updates and times * trial.off_policy_updates // batch_times,
    )


def _at_full_time(trial, most_rows):
    longer = scaled(trial, 2)
    return longer.but(share=1.0, rows=min(longer.rows, most_rows))
