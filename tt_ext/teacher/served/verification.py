"""Does this server run the teacher, and the same model as the other servers and as it did before?"""

import base64
import dataclasses
import functools
import math
import random
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tt_ext.errors import UserError
from tt_ext.models.backbone import scale_and_cap
from tt_ext.models.digests import digest_of_files
from tt_ext.models.weights import HFWeights
from tt_ext.teacher.served.checkpoint import FinalNorm, StoredHead
from tt_ext.teacher.served.endpoint import BadReply, Rejected, WrongModel
from tt_ext.teacher.served.protocols import Server, TopTokens, as_states, checked_states, checked_top_tokens
from tt_ext.teacher.vocabulary import Vocabulary

# Prose, code and a dialogue, because a fine-tune differs from its base model more in some than in others.
PROBE_TEXT = (
    "User: What is the capital of France, and why is it famous?\n"
    "Assistant: The capital of France is Paris. It is known for its museums and its food.\n"
    "def add(a, b):\n    return a + b\n"
    "Water boils at 100 degrees and freezes at 0, so the difference is 100 degrees."
)
_TOP_K = 10
_PROJECTED_SIZE = 32  # Projected states keep their distances, and are small enough to store.

_NOISE_MARGIN = 3
_MIN_OVERLAP = 0.6

# A head that the server has quantized to 4 bits must pass. `check_final_norm` is what detects another fine-tune.
_MAX_HEAD_GAP = 0.5
# Words in a model's name that say how it is stored, or who made it, and not which model it is.
_PACKAGING = re.compile(
    r"awq|gptq|gguf|bnb|hf|meta|marlin|dynamic|block|quantized|unsloth|ud|autoround|[kms]|x+[sl]|0|1|of|0000\d"
    r"|(nv|mx)?(b?f|fp|nf|int|i?q)\d+|w\d+a\d+|\d+bits?|g\d+"
)

Form = Literal["hidden states", "top tokens", "next tokens"]
"""Top tokens are those in the place of each token of a prompt, and next tokens those after each of `_prefixes`."""


@dataclasses.dataclass(frozen=True)
class _Limits:
    """Distances between two answers. docs/served_teachers.md has those that were measured."""

    exact: float  # Up to this they are from the same weights, whatever the server calls them.
    rounded: float  # Half precision moves them this far, with the batch and the hardware.
    most: float  # No noise explains more.


_STATE_LIMITS, _LOG_PROB_LIMITS = _Limits(0.002, 0.05, 0.15), _Limits(0.001, 0.07, 0.2)


@dataclasses.dataclass(frozen=True)
class Probe:
    tokens: list[int]
    form: Form
    hidden_size: int

    def ask(self, server: Server, length: int | None = None) -> "Answer":
        """Sends the first `length` tokens."""
        tokens = self.tokens[:length]
        if self.form == "hidden states":
            states = checked_states(server, tokens, self.hidden_size)
            is_half = _fits(states, torch.bfloat16) or _fits(states, torch.float16)
            return Answer(self.form, (states @ _projection(self.hidden_size)).numpy(), is_half)
        is_next = self.form == "next tokens"
        tops = next_tokens(server, tokens) if is_next else checked_top_tokens(server, tokens, _TOP_K)
        values = np.full((len(tops), _TOP_K, 2), -1, np.float32)  # An id of -1 is no token.
        for row, top in zip(values, tops, strict=True):
            for rank, entry in enumerate(list(top.items())[:_TOP_K]):
                row[rank] = entry
        return Answer(self.form, values, _has_half_logits(tops))

    def fingerprint(self, server: Server) -> "ServerFingerprint":
        answer = self.ask(server)
        # A token's output does not depend on later tokens, but a server picks its kernels by the batch's size.
        shorter = (self.ask(server, max(4, len(self.tokens) // parts)) for parts in (2, 4))
        return ServerFingerprint(answer, max(map(answer.distance, shorter)), server.describe())

    def check(self, server: Server, expected: "ServerFingerprint") -> None:
        """Raises `WrongModel` unless the server still runs the model that gave `expected`."""
        try:
            answer = self.ask(server)
        except BadReply:  # So are the states of a model with another hidden size.
            if (difference := _changed_setting(expected.description, server.describe())) is None:
                raise
        else:
            if expected.answer.is_exactly(answer):
                return
            if expected.difference(ServerFingerprint(answer, 0.0, server.describe())) is None:
                return
            # It may only be noisier under load than it was at the start, so that is measured again.
            difference = expected.difference(self.fingerprint(server))
        if difference:
            raise WrongModel(f"now runs another model or quantization than at the start ({difference})")


@dataclasses.dataclass(frozen=True)
class Answer:
    form: Form
    values: np.ndarray  # projected states, or [positions, k, 2] of token ids and log-probabilities
    is_half: bool  # whether its numbers show that they were computed in bf16 or fp16

    @property
    def limits(self) -> _Limits:
        return _STATE_LIMITS if self.form == "hidden states" else _LOG_PROB_LIMITS

    def distance(self, other: "Answer") -> float:
        """Over the positions that both have."""
        count = min(len(self.values), len(other.values))
        ours, theirs = self.values[:count], other.values[:count]
        if self.form == "hidden states":
            return state_distance(torch.tensor(theirs), torch.tensor(ours))
        gap, overlap = _compare_top_tokens(_as_top_tokens(ours), _as_top_tokens(theirs))
        return gap if overlap >= _MIN_OVERLAP else math.inf

    def is_exactly(self, other: "Answer") -> bool:
        return self.is_half == other.is_half and self.distance(other) <= self.limits.exact

    def difference(self, other: "Answer", limit: float) -> str | None:
        if (distance := self.distance(other)) <= limit:
            return None
        if self.form == "hidden states":
            return f"its hidden states differ by {distance:.1%}"
        if math.isinf(distance):
            return "it predicts other tokens"
        return f"its log-probabilities differ by {distance:.2g}"


@dataclasses.dataclass(frozen=True)
class ServerFingerprint:
    """What one server runs."""

    answer: Answer
    noise: float  # the distance between its own answers
    description: dict[str, str]  # from `Server.describe`

    def difference(self, later: "ServerFingerprint") -> str | None:
        """None if nothing shows that `later` is of other weights."""
        before, after = self.answer, later.answer
        if before.form != after.form:
            return f"it gave {before.form}, which cannot be compared with the {after.form} that it gives now"
        if before.is_exactly(after):
            return None
        if before.is_half != after.is_half:
            now, then = ("half precision" if each.is_half else "fp32" for each in (after, before))
            return f"it computes in {now}, and no longer in {then}"
        # llama.cpp, which alone states a size, rounds its activations and yet returns fp32.
        limits, rounds = before.limits, before.is_half or "size" in self.description
        limit = max(limits.rounded if rounds else limits.exact, _NOISE_MARGIN * max(self.noise, later.noise))
        return _changed_setting(self.description, later.description) or before.difference(
            after, min(limit, limits.most)
        )

    def to_json(self) -> dict[str, Any]:
        answer = self.answer
        return {
            "form": answer.form,
            "shape": list(answer.values.shape),
            "values": base64.b64encode(answer.values.astype("<f4").tobytes()).decode(),
            "is_half": answer.is_half,
            "noise": min(self.noise, answer.limits.most),
            "description": self.description,
        }

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> "ServerFingerprint":
        values = np.frombuffer(base64.b64decode(record["values"]), "<f4").reshape(record["shape"])
        return cls(Answer(record["form"], values, record["is_half"]), record["noise"], record["description"])


def servers_difference(
    recorded: Sequence[dict[str, Any]] | None, current: Sequence[dict[str, Any]] | None
) -> str | None:
    """Compares two values of `ServedTeacher.server_signatures`, such as a cache's and that of who finishes it.

    None if each current server runs what one of the recorded servers ran, or if either side has no record.
    """
    earlier = [ServerFingerprint.from_json(record) for record in recorded or ()]
    for record in current or ():
        differences = [fingerprint.difference(ServerFingerprint.from_json(record)) for fingerprint in earlier]
        if differences and all(differences):
            return differences[0]
    return None


def _prefixes(tokens: list[int]) -> list[list[int]]:
    return [tokens[:length] for length in (4, 12, 20, 32) if length <= len(tokens)]


def next_tokens(server: Server, tokens: list[int]) -> list[TopTokens]:
    return [server.next_tokens(prefix, _TOP_K) for prefix in _prefixes(tokens)]


def state_distance(found: Tensor, expected: Tensor) -> float:
    """The median token's error, relative to how much states differ between tokens.

    A model's states share a large constant part, which would hide a difference.
    """
    spread = (expected - expected.mean(0)).norm(dim=1)
    return float(((found - expected).norm(dim=1) / spread.clamp(min=1e-12)).median())


def _compare_top_tokens(expected: list[TopTokens], found: list[TopTokens]) -> tuple[float, float]:
    """The mean gap in log-probability, weighted by probability, and the fraction of tokens that both list."""
    gaps, overlaps = [], []
    for one, other in zip(expected, found, strict=True):
        if one and other:
            floor = min(other.values())  # A token that is not listed has at most this.
            by_token = [abs(x - other.get(token, min(x, floor))) for token, x in one.items()]
            gaps.append(np.average(by_token, weights=[math.exp(x) + 1e-30 for x in one.values()]))
            overlaps.append(len(one.keys() & other.keys()) / len(one))
    return (float(np.mean(gaps)), float(np.mean(overlaps))) if gaps else (0.0, 1.0)


def _fits(states: Tensor, dtype: torch.dtype) -> bool:
    return torch.equal(states.to(dtype).float(), states)


def _has_half_logits(tops: list[TopTokens]) -> bool:
    """Two log-probabilities differ as their logits do, and logits in half precision are multiples of 2^-12.

    That holds for bf16 from 1/32 and for fp16 from 1/4. Of fp32 values, one in ten is as near by chance.
    """
    steps = np.array([step for top in tops for step in np.diff(list(top.values()))]) * 2**12
    return len(steps) > 0 and bool((np.abs(steps - steps.round()) < 0.05).mean() > 0.6)


def _changed_setting(before: dict[str, str], after: dict[str, str]) -> str | None:
    for name, value in before.items():
        if after.get(name, value) != value:
            return f"its {name} was {value}, and is {after[name]}"
    return None


def _as_top_tokens(values: np.ndarray) -> list[TopTokens]:
    return [{int(token): log_prob for token, log_prob in row if token >= 0} for row in values.tolist()]


@functools.cache
def _projection(hidden_size: int) -> Tensor:
    # Stored signatures depend on these numbers, and numpy promises never to change RandomState's.
    values = np.random.RandomState(0).standard_normal((hidden_size, _PROJECTED_SIZE))
    return torch.from_numpy(values.astype(np.float32))


def check_vocabulary(server: Server, vocabulary: Vocabulary | None, vocab_size: int) -> bool:
    if server.vocab_size is not None:
        smallest = min(vocab_size, vocabulary.size) if vocabulary else vocab_size
        if server.vocab_size < smallest:
            raise WrongModel(f"has a vocabulary of {server.vocab_size:,} tokens, and not {vocab_size:,}")
    if vocabulary is None:
        return False
    # Plain words are spelt alike in every file format, whatever each does with spaces and bytes.
    words = {
        number: match[1]
        for number, token in vocabulary.tokens.items()
        if number < vocab_size
        and number not in vocabulary.special
        and (match := re.fullmatch("[\u0120\u2581]?([A-Za-z]+)", token))
    }
    ids = random.Random(0).sample(sorted(words), min(200, len(words)))
    try:
        text = "".join(server.detokenize(ids).split())
    except (Rejected, BadReply):  # It may run without a tokenizer.
        return False
    if text and text != "".join(words[number] for number in ids):
        raise WrongModel("has another vocabulary: it turns the teacher's token ids into other text")
    return bool(text)


def is_same_name(served: str, teacher: str) -> bool:
    """Ignores folders, owners and the words that name a quantization."""

    def words(name: str) -> str:
        cached = re.search(r"models--.+?--([^/]+)/snapshots/", name)
        last = cached[1] if cached else PurePosixPath(name).name
        # A dot between digits is part of a version or a size, and so is the first number after a name.
        parts = re.split(r"[-_ :]|(?<!\d)\.|\.(?!\d)", last.lower())
        first_packaging = next((n for n, part in enumerate(parts) if n and _is_format(part)), len(parts))
        kept = [
            *parts[:first_packaging],
            *(p for p in parts[first_packaging:] if not _PACKAGING.fullmatch(p)),
        ]
        return "".join(kept).removeprefix("meta")

    return words(served) == words(teacher)


def _is_format(part: str) -> bool:
    return len(part) > 1 and not part.isdigit() and _PACKAGING.fullmatch(part) is not None


def has_same_weights(served: str, folder: Path) -> bool | None:
    """`served` is the path that a server on this machine names. None unless both models' weights are here."""
    with suppress(UserError, OSError):
        if (path := Path(served)).is_absolute() and path.is_dir():
            if path.samefile(folder):
                return True
            models = [HFWeights(str(each)) for each in (folder, path)]
            if all(model.files for model in models):
                return len({digest_of_files(model.files, model.name) for model in models}) == 1
    return None


def probe_states(values: np.ndarray, num_tokens: int, hidden_size: int) -> Tensor:
    """Names what a server that was started wrongly returns in place of each token's state."""
    if values.ndim == 1 and values.size % num_tokens == 0 and values.size != hidden_size:
        values = values.reshape(num_tokens, -1)
    if values.ndim == 1 or len(values) == 1:
        raise BadReply("returns pooled embeddings, one for the whole prompt, and not a state for each token")
    if values.shape[-1] != hidden_size:
        raise WrongModel(f"has a hidden size of {values.shape[-1]:,}, and not {hidden_size:,}")
    states = as_states(values, num_tokens, hidden_size)
    if (states.norm(dim=1) - 1).abs().max() < 0.01:
        raise BadReply("returns normalised embeddings, from which the logits cannot be recovered")
    return states


def log_probs_of(head: StoredHead, states: Tensor) -> Tensor:
    # A block of the head at a time, so that there is no fp32 copy of all of it.
    logits = torch.cat([F.linear(states, block.float()) for block in head.weight.split(8192)], dim=1)
    logits = logits if head.bias is None else logits + head.bias.float()
    return scale_and_cap(logits, head.scale, head.soft_cap).log_softmax(-1)


def predicts_text(log_probs: Tensor, tokens: list[int]) -> bool:
    """Whether it does clearly better than guessing, as any trained model does with its own head."""
    loss = F.nll_loss(log_probs[:-1], torch.tensor(tokens[1:]))
    return bool(loss < 0.7 * math.log(log_probs.shape[1]))


def check_head(server: Server, tokens: list[int], log_probs: Tensor) -> bool:
    """Compares our head on the server's states with the server's own predictions."""
    try:
        served = next_tokens(server, tokens)
    except Rejected:  # A pooling server has no head.
        return False
    if any(not 0 <= token < log_probs.shape[1] for top in served for token in top):
        raise WrongModel("predicts tokens beyond the teacher's vocabulary")
    ours = [
        {token: float(log_probs[len(prefix) - 1, token]) for token in top}
        for prefix, top in zip(_prefixes(tokens), served, strict=True)
    ]
    gap, _ = _compare_top_tokens(served, ours)
    if not gap <= _MAX_HEAD_GAP:
        raise WrongModel(
            "returns states that do not belong to the teacher's head: with it they give log-probabilities "
            f"{gap:.2f} away from the server's own"
        )
    return any(served)


def check_final_norm(states: Tensor, norm: FinalNorm, is_trained: bool) -> None:
    if (error := final_norm_error(states, norm, is_trained)) > 1:
        raise WrongModel(
            "returns states that do not belong to the teacher's head: they did not come out of its final norm "
            f"(the error is {error:,.1f} times what rounding allows). Another fine-tune of the same base model "
            "looks like this, and so does a server that returns states from before that norm"
        )


def final_norm_error(states: Tensor, norm: FinalNorm, is_trained: bool) -> float:
    """Undoing the norm's weight must leave a mean square of 1. Returns the error as a multiple of its tolerance.

    This holds whatever came before the norm, so no quantization of the layers disturbs it, whereas a
    fine-tune that changed the norm's weight does.
    """
    rounding = next(
        (torch.finfo(half).eps / 2 for half in (torch.bfloat16, torch.float16) if _fits(states, half)),
        0.0,
    )
    # The norm's epsilon lowers the mean square by eps / (its input's), which is tiny once a model is trained.
    shortfall = norm.eps / (0.02 if is_trained else 1e-4)
    stored, errors = norm.weight.float(), []
    # The server may hold the weight in half precision, and Gemma's norms store it less 1.
    for rounded in (stored, stored.bfloat16().float(), stored.half().float()):
        for weight in (rounded.double(), rounded.double() + 1):
            is_usable = weight.abs() > 1e-4
            if not is_usable.any():
                continue
            inverse = torch.where(is_usable, 1 / weight, 0)
            unit = (states.double() - (0 if norm.bias is None else norm.bias.double())) * inverse
            # Each value's rounding moves the mean square by its share of this. The errors mostly cancel,
            # unless a few large values dominate, which the second term allows for.
            shares = unit * states * inverse / states.shape[1]
            spread = max(shares.abs().sum(1).mean() / 2, 2.5 * shares.norm(dim=1).mean())
            tolerance = 1e-4 + rounding * float(spread)
            excess = unit.square().mean(1) - 1
            lowest = -shortfall if is_usable.all() else -1.0  # Nothing is known of a weight of 0's input.
            errors.append(float((excess - excess.clamp(lowest, 0)).abs().mean()) / tolerance)
    return min(errors)
