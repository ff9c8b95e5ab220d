"""Equal time for every trainer: one clock sets each one's learning rate, and says when its time is up."""

import contextlib
import math
import time

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

DECAYS = {
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "none": lambda _: 1.0,
}


REFERENCE_GFLOPS = 50


class Stopwatch:
    """The process's CPU time, scaled to a core that multiplies at `REFERENCE_GFLOPS`.

    A shared machine's speed can change by a third within a minute, which is more than the methods differ. So each
    reading also times a fixed matrix product, of a training step's shape. That time is not counted.
    """

    def __init__(self):
        # Not random, so that a trainer's seed gives the same draws with the stopwatch as without.
        self._rows, self._weights = torch.ones(48, 576), torch.ones(10, 576, 1536)
        self._speed, self._seconds = self._measure_speed(), 0.0
        self._last = time.process_time()

    def read(self):
        """The seconds since it was made. Read it every second or so."""
        elapsed, before, self._speed = time.process_time() - self._last, self._speed, self._measure_speed()
        self._seconds += elapsed * (before + self._speed) / 2
        self._last = time.process_time()
        return self._seconds

    def _measure_speed(self):
        started = time.thread_time()
        for weight in self._weights:
            torch.mm(self._rows, weight)
        operations = 2 * len(self._rows) * self._weights.numel()
        return operations / (time.thread_time() - started) / (REFERENCE_GFLOPS * 1e9)


class TimeIsUp(Exception):
    pass


class Clock:
    """The schedule follows the time, since the number of updates is not known beforehand.

    It starts after the first update, so that no loading is counted. The rate is 0 until time has passed.
    """

    def __init__(self, budget, warmup, decay, min_updates=0):
        self.budget, self.warmup, self.decay, self.min_updates = budget, warmup, DECAYS[decay], min_updates
        self.charged, self.trained, self.updates = 0.0, 0.0, 0
        self._stopwatch, self._rates = None, []

    def charge(self, seconds):
        """For work before training: the teacher's answers, or its cache."""
        self.charged += seconds
        if self.charged >= self.budget:
            raise ValueError(f"The rows take {self.charged:.0f} s to prepare, of {self.budget:g} s in all.")

    @property
    def is_up(self):
        """True at the update that is nearest to the budget."""
        if self.updates < max(1, self.min_updates):
            return False
        return self.charged + self.trained * (1 + 0.5 / self.updates) >= self.budget

    @contextlib.contextmanager
    def running(self, interrupt=True):
        """With `interrupt`, the block is left as soon as the time is up."""

        def after_update(optimizer, *_):
            for group, rate in zip(optimizer.param_groups, self._rates, strict=True):
                group["lr"] = rate
            if self._stopwatch is None:
                self._stopwatch = Stopwatch()
            else:
                self.trained, self.updates = self._stopwatch.read(), self.updates + 1
            if interrupt and self.is_up:
                raise TimeIsUp

        with (
            register_optimizer_step_pre_hook(self._scale_rates),
            register_optimizer_step_post_hook(after_update),
            contextlib.suppress(TimeIsUp),
        ):
            yield
        if not self.is_up:
            raise RuntimeError(f"The trainer ended after {self.updates} updates, with time left.")

    def _scale_rates(self, optimizer, *_):
        self._rates = [group["lr"] for group in optimizer.param_groups]
        for group in optimizer.param_groups:
            group["lr"] *= self._factor()

    def _factor(self):
        if self.updates == 0:
            return 0.0
        done = min(1.0, self.trained / (self.budget - self.charged))
        done = min(done, self.updates / self.min_updates) if self.min_updates else done
        return (
            done / self.warmup if done < self.warmup else self.decay((done - self.warmup) / (1 - self.warmup))
        )
