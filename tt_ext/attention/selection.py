"""Selects the fastest attention back end that agrees with fp32 SDPA on this device, and caches that choice on disk."""

import functools
import json
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
import xxhash
from torch import Tensor

from tt_ext.attention.candidates import SDPA, AttentionSpec, BackendCandidate, candidates
from tt_ext.attention.packed import AttentionFactory, PackedAttention
from tt_ext.attention.sdpa import ScoreOptions, without_cudnn_attention
from tt_ext.attention.varlen import FLASH_PACKAGES
from tt_ext.config.schema import AttentionConfig
from tt_ext.errors import UserError, first_line
from tt_ext.runtime import files
from tt_ext.runtime.device import gpu_info, versions
from tt_ext.runtime.execution_mode import without_tf32
from tt_ext.runtime.torch_internals import allow_recompiles, compiling_for_any_length, kernel_limit_errors

# These span several 128-token blocks, end inside them, and include a document of one token.
_LENGTHS = (129, 1, 300, 37)
# A model's own window and soft cap, such as 4,096 and 50, change nothing in short documents with random scores.
_MAX_WINDOW, _MAX_SOFT_CAP = 21, 1.5
# A micro-batch of chats: many short documents, and a few long ones.
_TIMED_LENGTHS = (2900, 1700, *[900] * 4, *[450] * 12, *[170] * 16)
_TIMED_ROUNDS, _PASSES_PER_ROUND = 3, 4
_TOLERANCE = {torch.bfloat16: 0.03, torch.float16: 0.01, torch.float32: 0.01}  # fp32 may run as TF32
# Inductor loses the type of errors from its launcher and compile workers, so those are matched by message.
_KERNEL_LIMIT_MESSAGE = re.compile(
    r"out of resource[^\n]*?Hardware limit: ?\d+|No valid triton configs[^\n]*|PTXAS ?error[^\n]*"
    r"|Failed to find C compiler|FlashAttention[^\n]*(support|requires)[^\n]*"
    r"|FA\d flash_attention \w+ unsupported[^\n]*",
    re.IGNORECASE,
)
_CACHE_VERSION = 3
_MIN_GAIN = 0.05  # A later candidate must be this much faster, so that noise does not decide.


def probe(
    backend: AttentionFactory, spec: AttentionSpec, device: torch.device, compiled: bool = False
) -> str | None:
    """Returns why the back end cannot be used, or None if it can. Unrecognised errors propagate."""
    soft_cap = spec.soft_cap and min(spec.soft_cap, _MAX_SOFT_CAP)
    # Most models with a sliding window also have layers without it.
    for window in (None,) if spec.window is None else (min(spec.window, _MAX_WINDOW), None):
        if failure := _compare(backend, replace(spec, window=window, soft_cap=soft_cap), device, compiled):
            return failure
    return None


def _compare(
    backend: AttentionFactory, spec: AttentionSpec, device: torch.device, compiled: bool
) -> str | None:
    tensors = _random_tensors(sum(_LENGTHS), spec, device)
    with without_tf32():
        expected = list(_forward_then_backward(PackedAttention(_LENGTHS), [x.float() for x in tensors], spec))
    found = _forward_then_backward(backend(_LENGTHS), tensors, spec, compiled)
    for direction, references in zip(("forward", "backward"), expected, strict=False):
        try:
            results = next(found)
        except Exception as error:
            if (limit := _kernel_limit(error)) is None:
                raise
            return f"{direction}: {limit}"
        for result, reference in zip(results, references, strict=True):
            relative_error = float((result.float() - reference).abs().max() / reference.abs().max())
            if not relative_error <= _TOLERANCE[spec.dtype]:
                return f"{direction}: a wrong result, off by {relative_error:.2g} of the largest value"
    return None


def seconds_per_pass(
    backend: AttentionFactory, spec: AttentionSpec, device: torch.device, compiled: bool = False
) -> float:
    """The best time of a forward pass, with its backward pass if the model is trained."""
    attention, tensors = backend(_TIMED_LENGTHS), _random_tensors(sum(_TIMED_LENGTHS), spec, device)
    times = []
    for passes in (1, *[_PASSES_PER_ROUND] * _TIMED_ROUNDS):  # The first one may compile.
        started = time.perf_counter()
        # As in training, the host queues a pass while the device runs the last. A kernel can take less time than
        # its launch, so waiting after each pass would mostly compare launches.
        for _ in range(passes):
            list(_forward_then_backward(attention, tensors, spec, compiled))
        torch.get_device_module(device).synchronize(device)
        times.append((time.perf_counter() - started) / passes)
    return min(times[1:])


def _random_tensors(length: int, spec: AttentionSpec, device: torch.device) -> list[Tensor]:
    """q, k, v and the output's gradient. They are stored by token, as a model's are."""
    generator = torch.Generator(device).manual_seed(0)
    return [
        torch.randn(1, length, heads, spec.head_dim, generator=generator, device=device)
        .to(spec.dtype)
        .transpose(1, 2)
        for heads in (spec.num_heads, spec.num_kv_heads, spec.num_kv_heads, spec.num_heads)
    ]


def _forward_then_backward(
    attention: PackedAttention, tensors: list[Tensor], spec: AttentionSpec, compiled: bool = False
) -> Iterator[list[Tensor]]:
    """Yields the output and then the gradients, so that the caller can tell which pass failed."""
    q, k, v = (x.detach().requires_grad_(spec.backward) for x in tensors[:3])
    sinks = torch.linspace(-1, 3, spec.num_heads, device=q.device) if spec.has_sinks else None
    attend: Callable[..., Tensor] = _attend
    if compiled:
        attention.prepare(q.device, spec.window)
        allow_recompiles(256)
        attend = _compiled_attend(os.environ.get("TORCH_COMPILE_BACKEND", "inductor"))
    with torch.set_grad_enabled(spec.backward), without_cudnn_attention(), compiling_for_any_length():
        out = attend(attention, q, k, v, spec.window, ScoreOptions(None, spec.soft_cap, sinks))
    yield [out.detach()]
    if spec.backward:
        yield list(torch.autograd.grad(out, (q, k, v), tensors[3]))


def _attend(
    attention: PackedAttention, q: Tensor, k: Tensor, v: Tensor, window: int | None, scores: ScoreOptions
) -> Tensor:
    return attention.attend(q, k, v, 0.0, window, scores)


@functools.cache
def _compiled_attend(backend: str) -> Callable[..., Tensor]:
    return torch.compile(_attend, backend=backend, dynamic=True)


def _kernel_limit(error: BaseException) -> str | None:
    """A one-line summary if the error means that a kernel cannot be built or launched here, else None."""
    chain = [error]
    while (
        inner := getattr(chain[-1], "inner_exception", None) or chain[-1].__cause__
    ) and inner not in chain:
        chain.append(inner)
    for link in reversed(chain):
        if found := _KERNEL_LIMIT_MESSAGE.search(str(link)):
            return found[0].rpartition("Error: ")[2].rstrip(".")
    return next((first_line(link) for link in chain if isinstance(link, kernel_limit_errors())), None)


@dataclass(frozen=True)
class Choice:
    candidate: BackendCandidate
    reason: str

    def __str__(self) -> str:
        version = f" ({self.candidate.version})" if self.candidate.version else ""
        return f"{self.candidate.name}{version}, since {self.reason}"


class NoUsableBackend(UserError):
    def __init__(self, backend: str, failures: str) -> None:
        # Without a compile, SDPA is the probe's reference, so `auto` cannot fail.
        hint = "Set compile=False" if backend == "auto" else "Set it to auto"
        super().__init__(f"attention.backend is {backend}, but {failures}. {hint}.")
        self.backend, self.failures = backend, failures

    def __reduce__(self) -> tuple[type, tuple[str, str]]:
        return type(self), (self.backend, self.failures)  # Errors are pickled on their way to other ranks.


def choose(
    spec: AttentionSpec,
    device: torch.device,
    settings: AttentionConfig,
    *,
    compiled: bool = False,
    by_timing: bool = True,
    keep: str | None = None,
) -> Choice:
    """Uses no collectives, so ranks with different GPUs each choose for themselves.

    Args:
        compiled: whether the model's layers are compiled. Back ends are probed and timed as they will run.
        by_timing: if False, the first candidate that passes is chosen.
        keep: the name of an earlier run's back end. It is chosen if it passes, unless `settings` ask for another.
    """
    gpu = gpu_info(device)
    backends = candidates(spec, gpu, settings)
    if backends == [SDPA]:
        return Choice(
            SDPA, "attention.backend asks for it" if settings.backend == "sdpa" else "this is a CPU"
        )
    search = _Search(spec, device, settings, compiled, by_timing)
    if keep is None or settings.backend != "auto" or settings.kernel_options is not None:
        return search.best_of(backends)
    with suppress(NoUsableBackend):
        kept = search.best_of([candidate for candidate in backends if candidate.name == keep])
        return Choice(kept.candidate, "the run began with it")
    choice = search.best_of(backends)
    return Choice(
        choice.candidate, f"the run's earlier back end ({keep}) cannot run here, and {choice.reason}"
    )


@dataclass(frozen=True)
class _Search:
    spec: AttentionSpec
    device: torch.device
    settings: AttentionConfig
    compiled: bool
    by_timing: bool
    unrecognised: list[str] = field(default_factory=list)  # the errors that were no known limit of a kernel

    def best_of(self, backends: list[BackendCandidate]) -> Choice:
        machine = gpu_info(self.device), versions(self.device)
        key = repr((_CACHE_VERSION, machine, self.spec, backends, self.compiled, self.by_timing))
        file = files.cache_root() / "attention" / f"{xxhash.xxh3_128_hexdigest(key.encode())}.json"
        if (cached := _load_choice(file, backends)) and self._still_works(cached.candidate):
            return cached
        passed, failures = self._probe_all(backends)
        times = self._time_all(passed, failures) if len(passed) > 1 else []
        passed = [one for one, _ in times] if len(passed) > 1 else passed
        if not passed:
            raise NoUsableBackend(self.settings.backend, "; ".join(failures))
        gpu = machine[0]
        where = f"on {gpu.name if gpu else 'the CPU'} at head dim {self.spec.head_dim}"
        best, reason = passed[0], f"it passed the probe {where}"
        if len(passed) > 1:
            least = min(seconds for _, seconds in times)
            best = next(one for one, seconds in times if seconds * (1 - _MIN_GAIN) <= least)
            listed = ", ".join(f"{one.kind} {1000 * seconds:.2f} ms" for one, seconds in times)
            reason = f"no back end was clearly faster {where} ({listed})"
        choice = Choice(best, "; ".join([*failures, reason]))
        if not self.unrecognised:  # Their cause may pass, as a full disk does, so the next run tries again.
            _save_choice(file, choice)
        return choice

    def _still_works(self, candidate: BackendCandidate) -> bool:
        """A change to any of its dependencies can break FlashAttention, while its own version stays."""
        return candidate.kind not in FLASH_PACKAGES or self._failure(candidate) is None

    def _probe_all(self, backends: list[BackendCandidate]) -> tuple[list[BackendCandidate], list[str]]:
        """The candidates that are worth timing, and why others failed."""
        passed: list[BackendCandidate] = []
        failures = []
        for candidate in backends:
            # The flex candidates differ only in their tiles, and each takes a compile: one that works is enough.
            if passed and candidate.kind.startswith("flex"):
                continue
            if failure := self._failure(candidate):
                failures.append(f"{candidate.name} failed ({failure})")
                continue
            passed.append(candidate)
            if not self.by_timing or candidate.options is self.settings.kernel_options:
                break
        return passed, failures

    def _failure(self, candidate: BackendCandidate) -> str | None:
        if reason := candidate.unsupported_reason(self.spec, gpu_info(self.device)):
            return reason
        if candidate == SDPA and not self.compiled:  # It is the probe's reference.
            return None
        try:
            return probe(candidate.backend(self.spec.dtype), self.spec, self.device, self.compiled)
        except Exception as error:
            return self._survived(error, candidate)

    def _time_all(
        self, passed: list[BackendCandidate], failures: list[str]
    ) -> list[tuple[BackendCandidate, float]]:
        """Longer documents may need another kernel. A candidate that fails on them joins `failures`."""
        spec, times = self.spec, []
        for one in passed:
            try:
                times.append(
                    (one, seconds_per_pass(one.backend(spec.dtype), spec, self.device, self.compiled))
                )
            except Exception as error:
                failures.append(f"{one.name} failed ({self._survived(error, one)})")
        return times

    def _survived(self, error: Exception, candidate: BackendCandidate) -> str:
        """The error in one line. It is raised again if it leaves the device unfit for the next candidate."""
        if isinstance(error, torch.OutOfMemoryError):
            raise error
        try:
            torch.get_device_module(self.device).synchronize(self.device)
        except RuntimeError:  # After an illegal memory access, every CUDA call of this process fails.
            if candidate != SDPA:
                error.add_note(
                    f"This came from the probe of {candidate.name}. attention.backend=sdpa avoids it."
                )
            raise error from None
        self.unrecognised.append(first_line(error))
        return self.unrecognised[-1]


def _load_choice(file: Path, backends: list[BackendCandidate]) -> Choice | None:
    with suppress(OSError, ValueError, LookupError, TypeError):
        record = json.loads(file.read_bytes())
        by_name = {candidate.name: candidate for candidate in backends}
        return Choice(by_name[record["name"]], f"{record['reason']} (cached in {file})")
    return None


def _save_choice(file: Path, choice: Choice) -> None:
    # If the cache is read-only or another rank is writing, the next run probes again.
    with suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        record = {"format_version": _CACHE_VERSION, "name": choice.candidate.name, "reason": choice.reason}
        files.write_json(file, record)
