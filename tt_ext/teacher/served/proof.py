"""Does this server run the teacher? Each check raises `WrongModel`, or returns whether it could be made."""

import math
import random
import re
from contextlib import suppress
from pathlib import Path, PurePosixPath

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tt_ext.errors import UserError
from tt_ext.models.digests import digest_of_files
from tt_ext.models.interface import scale_and_cap
from tt_ext.models.weights import HFWeights
from tt_ext.teacher.served import probes
from tt_ext.teacher.served.checkpoint import FinalNorm, StoredHead
from tt_ext.teacher.served.endpoint import BadReply, Rejected, WrongModel
from tt_ext.teacher.served.protocols import Server
from tt_ext.teacher.served.replies import as_states
from tt_ext.teacher.tokenizer_files import Vocabulary

# A head that the server has quantized to 4 bits must pass. `check_final_norm` is what tells fine-tunes apart.
_MAX_HEAD_GAP = 0.5
# Words in a model's name that say how it is stored, or who made it, and not which model it is.
_PACKAGING = re.compile(
    r"awq|gptq|gguf|bnb|hf|meta|marlin|dynamic|block|quantized|unsloth|ud|autoround|[kms]|x+[sl]|0|1|of|0000\d"
    r"|(nv|mx)?(b?f|fp|nf|int|i?q)\d+|w\d+a\d+|\d+bits?|g\d+"
)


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
        served = probes.next_tokens(server, tokens)
    except Rejected:  # A pooling server has no head.
        return False
    if any(not 0 <= token < log_probs.shape[1] for top in served for token in top):
        raise WrongModel("predicts tokens beyond the teacher's vocabulary")
    ours = [
        {token: float(log_probs[len(prefix) - 1, token]) for token in top}
        for prefix, top in zip(probes.prefixes(tokens), served, strict=True)
    ]
    gap, _ = probes.compare_top_tokens(served, ours)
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
        (torch.finfo(half).eps / 2 for half in (torch.bfloat16, torch.float16) if probes.fits(states, half)),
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
