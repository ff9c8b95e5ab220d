"""What to send to llama.cpp, vLLM and SGLang, and how to read and check their replies.

Prompts are always token ids, to which none of the servers adds a BOS token.
"""

import abc
import base64
import json
import math
import re
import shlex
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tt_ext.losses.objective import LOG_ZERO
from tt_ext.runtime.hub import is_gguf
from tt_ext.teacher.served.endpoint import BadReply, Endpoint, Rejected, ServerError, Unreachable

TopTokens = dict[int, float]
"""Log-probabilities by token id, at one position."""

# llama.cpp parses each completion as a chat message, and answers 500 if its bytes are not valid UTF-8. The same
# seed would fail again, so the request is repeated with a parser that reads nothing: only the ids are needed.
_UNPARSED = re.compile("Failed to parse input|does not match the expected")
_EMPTY_PARSER = json.dumps({"parsers": [{"type": "epsilon"}], "rules": {}, "root": 0})
_GENERATING_SLOTS = 4
VLLM_MAX_LOG_PROBS = 20  # unless it is started with --max-logprobs

# The tail is 1 minus the top k, from fp32 log-probabilities, so anything smaller is rounding.
_MIN_TAIL = 1e-7


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    temperature: float
    top_p: float
    seed: int
    stop_ids: Collection[int] = ()
    banned_ids: Collection[int] = ()

    @property
    def logit_bias(self) -> dict[str, float]:
        return {str(token): -100.0 for token in self.banned_ids}


@dataclass(frozen=True)
class Launch:
    """What a server has to be started for."""

    teacher: str
    context: int
    revision: str | None = None
    is_fp32: bool = False  # vLLM and SGLang cast such weights to half precision unless they are told not to.
    generates: bool = False  # Otherwise it gives hidden states, or with `top_k` that many log-probabilities.
    top_k: int | None = None

    @property
    def model_arguments(self) -> list[str]:
        """vLLM and SGLang name these alike."""
        revision = ["--revision", self.revision] if self.revision else []
        return [self.teacher, *revision, *(["--dtype", "float32"] if self.is_fp32 else [])]


class Server(abc.ABC):
    """One URL. A method raises `Rejected` if the server was not started in a way that offers it."""

    kind: str

    def __init__(self, endpoint: Endpoint, card: dict[str, Any], model: str | None) -> None:
        """`card` is the model's entry in /v1/models, and `model` the name to send with each request, if any."""
        self.endpoint, self.url = endpoint, endpoint.url
        self.model_name = endpoint.quote(card["id"] if card.get("parent") else card.get("root") or card["id"])
        self.model_id = endpoint.quote(card["id"])
        self._card_id, self._is_adapter = card["id"], bool(card.get("parent"))
        self.context: int | None = card.get("max_model_len")
        self.vocab_size: int | None = None
        self.slots: int | None = None  # how many requests it runs at once, if that is fixed
        self.hidden_states_obstacle: str | None = None  # a setting that makes its hidden states unreliable
        self._selection = {} if model is None else {"model": model}

    @staticmethod
    @abc.abstractmethod
    def command(launch: Launch) -> str:
        """The command that starts it, without its address."""

    def describe(self) -> dict[str, str]:
        """What it now says of its weights. A setting that it does not state is left out."""
        with self._reply("/v1/models") as reply:
            cards = reply["data"]
            card = next((card for card in cards if card["id"] == self._card_id), cards[0])
            stated = {"model": card.get("root") or card["id"]} | self._settings(card)
            # The folder may differ between machines, and is nothing that a shared file should hold.
            stated["model"] = stated["model"] and PurePosixPath(stated["model"]).name
            return {name: self.endpoint.quote(value) for name, value in stated.items() if value}

    def _settings(self, card: dict[str, Any]) -> dict[str, Any]:
        return {}

    @abc.abstractmethod
    def hidden_states(self, tokens: list[int]) -> np.ndarray:
        """[tokens, hidden_size], or those values flattened. The caller checks the shape."""

    @abc.abstractmethod
    def top_tokens(self, tokens: list[int], k: int) -> list[TopTokens]:
        """For each token but the first, at least the k tokens that were likeliest in its place."""

    def next_tokens(self, tokens: list[int], k: int) -> TopTokens:
        """The k likeliest tokens after these, by the server's own head."""
        return self.top_tokens([*tokens, tokens[-1]], k)[-1]

    @abc.abstractmethod
    def complete(self, tokens: list[int], sampling: Sampling) -> list[int]:
        """The new tokens, with any stop token. The server may also stop at end tokens of its own."""

    @abc.abstractmethod
    def detokenize(self, tokens: list[int]) -> str: ...

    def tokenize(self, text: str) -> list[int] | None:
        """None from a server that runs transformers' own tokenizer, which needs no comparison."""
        return None

    def _request(self, path: str, body: dict[str, Any] | None) -> Any:
        return self.endpoint.request(path, body)

    @contextmanager
    def _reply(self, path: str, body: dict[str, Any] | None = None) -> Iterator[Any]:
        """Sends the request. A failure to read the reply inside the block becomes a `BadReply`."""
        reply = self._request(path, None if body is None else body | self._selection)
        try:
            yield reply
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
            cause = self.endpoint.quote(f"{type(error).__name__}: {error}")
            raise BadReply(f"answered {path} with a malformed reply ({cause})") from None


class LlamaCpp(Server):
    kind = "llama.cpp"

    def __init__(self, endpoint: Endpoint, card: dict[str, Any], model: str | None) -> None:
        super().__init__(endpoint, card, model)
        self.vocab_size = (card.get("meta") or {}).get("n_vocab")
        with suppress(Rejected, BadReply), self._reply("/props") as props:
            self.context = int(props["default_generation_settings"]["n_ctx"]) or None  # of one slot
            self.slots = int(props["total_slots"]) or None

    @staticmethod
    def command(launch: Launch) -> str:
        file, context = launch.teacher if is_gguf(launch.teacher) else "MODEL.gguf", launch.context
        # A prompt's embeddings are computed in one physical batch, so -ub limits its length as -c does.
        slots = _GENERATING_SLOTS if launch.generates else 1  # They share -c.
        sizes = f"-np {slots} -c {slots * context} -b {context} -ub {context}"
        return f"llama-server -m {shlex.quote(file)} --embeddings --pooling none {sizes}"

    def _settings(self, card: dict[str, Any]) -> dict[str, Any]:
        size = (card.get("meta") or {}).get("size")
        return {"size": size and f"{size:,} bytes"}

    def hidden_states(self, tokens: list[int]) -> np.ndarray:
        with self._reply("/embeddings", {"content": tokens, "embd_normalize": -1}) as reply:
            (result,) = reply
            return np.atleast_2d(np.array(result["embedding"], dtype=np.float32))

    def top_tokens(self, tokens: list[int], k: int) -> list[TopTokens]:
        raise Rejected("gives no log-probabilities for a prompt's tokens (llama.cpp cannot)")

    def next_tokens(self, tokens: list[int], k: int) -> TopTokens:
        body = {"prompt": tokens, "n_predict": 1, "n_probs": k, "temperature": 0, "cache_prompt": False}
        with self._reply("/completion", body) as reply:
            # The list is absent if the token is only part of a UTF-8 character.
            positions = reply.get("completion_probabilities") or [{"top_logprobs": []}]
            return {int(entry["id"]): float(entry["logprob"]) for entry in positions[0]["top_logprobs"]}

    def complete(self, tokens: list[int], sampling: Sampling) -> list[int]:
        body = {
            "prompt": tokens,
            "n_predict": sampling.max_new_tokens,
            # By default it also applies top-k and min-p, and the temperature last.
            "samplers": ["temperature", "top_p"],
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "seed": sampling.seed,
            "logit_bias": sampling.logit_bias,
            "return_tokens": True,
        }
        with self._reply("/completion", body) as reply:
            return _token_ids(reply["tokens"])

    def detokenize(self, tokens: list[int]) -> str:
        with self._reply("/detokenize", {"tokens": tokens}) as reply:
            return str(reply["content"])

    def tokenize(self, text: str) -> list[int]:
        with self._reply("/tokenize", {"content": text, "add_special": False}) as reply:
            return _token_ids(reply["tokens"])

    def _request(self, path: str, body: dict[str, Any] | None) -> Any:
        try:
            return super()._request(path, body)
        except Unreachable as error:
            if body is None or not _UNPARSED.search(str(error)):
                raise
            return super()._request(path, body | {"chat_parser": _EMPTY_PARSER})


class Vllm(Server):
    """A pooling server gives hidden states. A generating one gives top-k log-probabilities and completions.

    Both read no prefix cache for these requests, and join the chunks of a chunked prefill.
    """

    kind = "vLLM"

    @staticmethod
    def command(launch: Launch) -> str:
        options = f"--max-model-len {launch.context}"
        if not (launch.generates or launch.top_k):
            options = f"--runner pooling --convert embed --pooler-config.task token_embed {options}"
        elif launch.top_k and launch.top_k > VLLM_MAX_LOG_PROBS:
            options += f" --max-logprobs {launch.top_k}"
        return f"vllm serve {shlex.join(launch.model_arguments)} {options}"

    def hidden_states(self, tokens: list[int]) -> np.ndarray:
        body = {
            "input": tokens,
            "task": "token_embed",
            "use_activation": False,  # The activation is an L2 normalisation.
            "add_special_tokens": False,
            "encoding_format": "base64",
            "embed_dtype": "float32",
            "endianness": "little",
        }
        with self._reply("/pooling", body) as reply:
            (result,) = reply["data"]
            return np.frombuffer(base64.b64decode(result["data"], validate=True), "<f4")

    def top_tokens(self, tokens: list[int], k: int) -> list[TopTokens]:
        body = {"prompt": tokens, "add_special_tokens": False, "max_tokens": 1, "prompt_logprobs": k}
        with self._reply("/v1/completions", body) as reply:
            return [
                {int(token): float(entry["logprob"]) for token, entry in position.items()}
                for position in reply["choices"][0]["prompt_logprobs"][1:]
            ]

    def complete(self, tokens: list[int], sampling: Sampling) -> list[int]:
        body = {
            "prompt": tokens,
            "add_special_tokens": False,
            "max_tokens": sampling.max_new_tokens,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            # Any of these that a request leaves out comes from the model's generation_config.json.
            **{"top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0},
            **{"presence_penalty": 0.0, "frequency_penalty": 0.0},
            "seed": sampling.seed,
            "stop_token_ids": sorted(sampling.stop_ids),
            "logit_bias": sampling.logit_bias or None,
            "return_token_ids": True,
        }
        with self._reply("/v1/completions", body) as reply:
            return _token_ids(reply["choices"][0]["token_ids"])

    def detokenize(self, tokens: list[int]) -> str:
        with self._reply("/detokenize", {"tokens": tokens}) as reply:
            return str(reply["prompt"])


class Sglang(Server):
    kind = "SGLang"

    def __init__(self, endpoint: Endpoint, card: dict[str, Any], model: str | None) -> None:
        super().__init__(endpoint, card, model)
        # Its own /generate route takes no model name, but it does take an adapter's.
        self._selection = {"lora_path": model} if model and card.get("parent") else {}
        if not self._is_adapter:
            self.model_name = endpoint.quote(self._settings(card)["model"] or self.model_name)
        with suppress(Rejected, BadReply), self._reply("/server_info") as info:
            self.context = info.get("max_req_input_len") or self.context
            if (info.get("chunked_prefill_size") or 0) > 0:
                self.hidden_states_obstacle = (
                    "uses chunked prefill, with which it returns the states of a prompt's last chunk only"
                )
            if str(info.get("speculative_algorithm")).upper() not in ("NONE", "NGRAM"):
                self.hidden_states_obstacle = (
                    "uses speculative decoding, with which it may return the states of inner layers"
                )

    @staticmethod
    def command(launch: Launch) -> str:
        options = f"--context-length {launch.context}"
        if not launch.top_k:
            options = f"--enable-return-hidden-states --chunked-prefill-size -1 {options}"
        return f"python -m sglang.launch_server --model-path {shlex.join(launch.model_arguments)} {options}"

    def _settings(self, card: dict[str, Any]) -> dict[str, Any]:
        info: dict[str, Any] = {}
        # The first has the settings that it was started with. Only the second follows an update of its weights.
        for path in ("/server_info", "/model_info"):
            with suppress(Rejected, BadReply), self._reply(path) as reply:
                info |= reply
        return {
            "model": card["id"] if self._is_adapter else info.get("model_path"),
            "quantization": info.get("quantization", "") or ("none" if "quantization" in info else None),
            "weight version": info.get("weight_version"),
        }

    def hidden_states(self, tokens: list[int]) -> np.ndarray:
        with self._reply("/generate", self._prefill(tokens) | {"return_hidden_states": True}) as reply:
            # The first entry has the prompt's states, and each later one a generated token's.
            return np.atleast_2d(np.array(reply["meta_info"]["hidden_states"][0], dtype=np.float32))

    def top_tokens(self, tokens: list[int], k: int) -> list[TopTokens]:
        with self._reply("/generate", self._prefill(tokens) | {"top_logprobs_num": k}) as reply:
            return [
                {int(token): float(log_prob) for log_prob, token, *_ in position}
                for position in reply["meta_info"]["input_top_logprobs"][1:]
            ]

    def complete(self, tokens: list[int], sampling: Sampling) -> list[int]:
        settings = {
            "max_new_tokens": sampling.max_new_tokens,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            **{"top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0},
            "sampling_seed": sampling.seed,
            "stop_token_ids": sorted(sampling.stop_ids),
            "logit_bias": sampling.logit_bias or None,
        }
        with self._reply("/generate", {"input_ids": tokens, "sampling_params": settings}) as reply:
            if reply["meta_info"]["finish_reason"]["type"] == "abort":
                raise BadReply("aborted a completion")
            return _token_ids(reply["output_ids"])

    def detokenize(self, tokens: list[int]) -> str:
        with self._reply("/detokenize", {"tokens": tokens}) as reply:
            return str(reply["text"])

    @staticmethod
    def _prefill(tokens: list[int]) -> dict[str, Any]:
        # Tokens found in its prefix cache get no states. Asking for log-probabilities from token 0 bypasses it.
        return {
            "input_ids": tokens,
            "sampling_params": {"max_new_tokens": 1, "temperature": 0},
            "return_logprob": True,
            "logprob_start_len": 0,
        }


SERVER_TYPES: dict[str, type[Server]] = {"llamacpp": LlamaCpp, "vllm": Vllm, "sglang": Sglang}


def detect(endpoint: Endpoint, model: str | None) -> Server:
    """All three name themselves as the owner of each model in /v1/models."""
    try:
        cards = endpoint.request("/v1/models")["data"]
        server_type, names = SERVER_TYPES[cards[0]["owned_by"]], [card["id"] for card in cards]
    except (LookupError, TypeError, BadReply):
        raise ServerError("is no llama.cpp, vLLM or SGLang server, to judge by its /v1/models") from None
    listed = endpoint.quote(", ".join(map(str, names)))
    if model is not None and model not in names:
        raise ServerError(f"has no model '{model}', which teacher_server.model names. It has: {listed}")
    # One model may have several names, but each LoRA adapter, and each model of a router, has its own root.
    if model is None and len({card.get("root") or card["id"] for card in cards}) > 1:
        raise ServerError(f"has several models: {listed}. Choose one with teacher_server.model=NAME")
    card = cards[0 if model is None else names.index(model)]
    # An adapter's card leaves that to its base model's.
    if card.get("parent") and not card.get("max_model_len"):
        card = card | {"max_model_len": cards[0].get("max_model_len")}
    return server_type(endpoint, card, model)


def _token_ids(values: Sequence[Any]) -> list[int]:
    if not isinstance(values, list) or not all(type(value) is int for value in values):
        raise TypeError("token ids must be a list of integers")
    return values


def checked_states(server: Server, tokens: list[int], hidden_size: int) -> Tensor:
    """[tokens, hidden_size] in fp32."""
    return as_states(server.hidden_states(tokens), len(tokens), hidden_size)


def as_states(values: np.ndarray, num_tokens: int, hidden_size: int) -> Tensor:
    if values.shape not in ((num_tokens, hidden_size), (num_tokens * hidden_size,)):
        raise BadReply(
            f"returned {values.size:,} values for the states of {num_tokens:,} tokens, "
            f"and not {hidden_size:,} for each"
        )
    states = values.reshape(num_tokens, hidden_size)
    if not np.isfinite(states).all():
        raise BadReply("returned hidden states that are not finite")
    if not states.any(axis=1).all():  # llama.cpp does so for a token whose state it failed to get.
        raise BadReply("returned a hidden state of all zeros")
    return torch.from_numpy(np.require(states, np.float32, ["WRITEABLE"]))


def checked_top_tokens(server: Server, tokens: list[int], k: int) -> list[TopTokens]:
    """For each token but the first, exactly the k likeliest in its place, the likeliest first."""
    positions = server.top_tokens(tokens, k)
    if len(positions) != len(tokens) - 1:
        raise BadReply(f"returned log-probabilities for {len(positions):,} of {len(tokens) - 1:,} tokens")
    return [_likeliest(position, k) for position in positions]


def _likeliest(position: TopTokens, k: int) -> TopTokens:
    if len(position) < k:
        raise BadReply(f"returned {len(position)} log-probabilities for a token, and not {k}")
    if not all(log_prob < 1e-3 and token >= 0 for token, log_prob in position.items()):  # NaN fails too.
        raise BadReply("returned log-probabilities that are positive or not numbers")
    # vLLM adds the prompt's own token, if it is not among the top k.
    top = dict(sorted(position.items(), key=lambda entry: -entry[1])[:k])
    if not 0 < (mass := sum(map(math.exp, top.values()))) < 1.02:
        raise BadReply(f"returned probabilities that add up to {mass:.3g}")
    return top


def top_k_tensors(positions: list[TopTokens], vocab_size: int) -> list[Tensor]:
    """`TopK.log_probs` and `TopK.ids`, over the first `vocab_size` tokens."""
    ids = torch.tensor([list(position) for position in positions])
    log_probs = torch.tensor([list(position.values()) for position in positions], dtype=torch.float64)
    tail = (1 - log_probs.exp().sum(1, keepdim=True)).clamp(min=_MIN_TAIL)
    is_known = ids < vocab_size
    if not is_known.any(1).all():
        raise BadReply(f"returned only tokens beyond the vocabulary of {vocab_size:,}")
    # An id that the student lacks is replaced by a repeat of a known one, which the loss counts once.
    total = tail + (log_probs.exp() * is_known).sum(1, keepdim=True)
    first_known = is_known.int().argmax(1, keepdim=True)
    ids, log_probs = (torch.where(is_known, x, x.gather(1, first_known)) for x in (ids, log_probs))
    log_probs = torch.cat([log_probs, tail.log()], dim=1) - total.log()
    return [log_probs.clamp(min=LOG_ZERO).float(), ids.int()]
