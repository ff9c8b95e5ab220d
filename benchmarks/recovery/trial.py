"""The settings of one training run."""

import dataclasses
from dataclasses import dataclass


@dataclass(frozen=True)
class Trial:
    method: str  # a function of methods.py
    lr: float
    batch_size: int  # rows in an update
    rows: int  # how many rows it may train on. It repeats them if it has time left.
    lora_rank: int | None = 16  # None trains all weights
    lora_scale: float = 2  # alpha over the rank
    k_proj: bool = True  # LoRA adapts all other linear layers in any case
    warmup: float = 0.05  # a share of the training time
    decay: str = "linear"
    clip: float | None = 1.0
    beta1: float = 0.9
    beta2: float = 0.999
    kd_ratio: float = 1.0
    temperature: float = 1.0
    divergence: str = "forward_kl"
    cache: bool = False  # tt_ext: fill a teacher cache first
    refit_rows: int = 32  # for `tt_ext_refit`
    off_policy_updates: int | None = None  # tt_ext: after so many, go on-policy with the reverse KL
    on_policy_lr_factor: float = 1.0
    min_updates: int = 0  # If the time is up before so many, it gets more time.
    share: float = 1.0  # of the time budget
    seed: int = 0

    @property
    def name(self):
        """Its key in the results. Defaults are left out, so that a new field leaves old results valid."""
        fields = dataclasses.fields(self)[1:]
        changed = [f"{x.name}={value}" for x in fields if (value := getattr(self, x.name)) != x.default]
        return " ".join([self.method, *changed])

    def but(self, **changes):
        return dataclasses.replace(self, **changes)
