"""A model behind an OpenAI-compatible server: a judge, or another model to compare the student with."""

import json
import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import tenacity

from tt_ext.answers.answering import Answer
from tt_ext.answers.questions import Question
from tt_ext.answers.responses import without_inline_reasoning
from tt_ext.answers.stored import key_of
from tt_ext.errors import UserError, suggest
from tt_ext.runtime.logging import logger
from tt_ext.teacher.served.endpoint import BadReply, Endpoint, Rejected, ServerError, TooLong, Unreachable

_CONCURRENCY = 8
_LISTING_SECONDS = 30
_REPLY_SECONDS = 1800  # A request may wait for all the others, on a server with one slot.
_ATTEMPTS = 8
_MAX_RETRY_AFTER = 120
_BACKOFF = tenacity.wait_exponential_jitter(max=30)
# These servers apply a penalty from the model's files or their own options, even at temperature 0.
_NO_PENALTY = {
    "llamacpp": {"repeat_penalty": 1.0},
    "vllm": {"repetition_penalty": 1.0},
    "sglang": {"repetition_penalty": 1.0},
}
# llama.cpp answers with a 500 if it cannot parse what the model wrote, such as a broken tool call.
_UNPARSED_OUTPUT = re.compile(r"failed to parse (input|tool call)|output that does not match", re.IGNORECASE)


class ChatServer:
    def __init__(self, url: str, key: str, key_variable: str) -> None:
        """`url` may end in `#MODEL`. `key` is the config key that holds it, and `key_variable` holds its API key."""
        address, _, wanted = url.strip().partition("#")
        if "@" in wanted:  # The # may be part of a password, whose start would be taken for a host.
            raise UserError(
                f"{key} has an @ after a #. Write # as %23 in a password, and @ as %40 in a model's name."
            )
        listing = Endpoint(address, _LISTING_SECONDS, key_variable, key)
        self._endpoint = Endpoint(address, _REPLY_SECONDS, key_variable, key)
        self._key, self.url = key, listing.url
        try:
            model = self._choose(listing.request("/v1/models"), unquote(wanted))
        except ServerError as error:
            raise UserError(
                f"{key}: {self.url} {error}. It must be an OpenAI-compatible server that has loaded its model."
            ) from None
        self.name: str = listing.quote(model["id"])
        self.description: dict[str, Any] = _describe(model, listing)
        self._settings = {"model": model["id"], **_NO_PENALTY.get(str(model.get("owned_by")), {})}
        self._limit_name, self._takes_temperature = "max_tokens", True
        self._retrying = threading.Lock()

    def answer(self, questions: Sequence[Question], max_new_tokens: int) -> Iterator[tuple[int, Answer]]:
        """Yields each greedy answer as it ends, with its index."""
        for index, answer in self.complete([_request_for(each) for each in questions], max_new_tokens):
            if answer is None:  # An empty answer in its place would be scored as the model's.
                raise UserError(
                    f"{self._key}: the prompt of {questions[index].origin} does not fit the context of {self.url}. "
                    "Start the server with a longer one, or lower tokenizer.max_seq_len."
                )
            yield index, answer

    def complete(
        self, requests: Sequence[dict[str, Any]], max_new_tokens: int
    ) -> Iterator[tuple[int, Answer | None]]:
        """Each request has `messages` or a `prompt`. One that does not fit the server's context gives None."""
        ended = threading.Event()

        def ask(index: int) -> tuple[int, Answer | None]:
            return index, self._with_retries(requests[index], max_new_tokens, ended)

        # Unlike an executor's, this pool's threads do not hold up Ctrl-C until their replies have come.
        with ThreadPool(_CONCURRENCY) as pool:
            try:
                yield from pool.imap_unordered(ask, range(len(requests)))
            except ServerError as error:
                raise UserError(
                    f"{self._key}: {self.url} {error}. Check the server, and run the same command again."
                ) from None
            finally:
                ended.set()

    def _choose(self, listing: Any, wanted: str) -> dict[str, Any]:
        try:
            models = {str(model["id"]): model for model in listing["data"]}
        except (LookupError, TypeError):
            models = {}
        if not models:
            raise BadReply("lists no model at /v1/models")
        names = [self._endpoint.quote(name) for name in models]
        if wanted and wanted not in models:
            raise UserError(
                f"{self._key}: {self.url} has no model of the name after the #. {suggest(wanted, names)}"
            )
        if not wanted and len(models) > 1:
            raise UserError(
                f"{self._key}: {self.url} has {len(names)} models, such as {', '.join(names[:10])}. "
                f"Name one, as in '{self._key}={self.url}#{names[0]}'."
            )
        return models[wanted or next(iter(models))]

    def _with_retries(self, request: dict[str, Any], limit: int, ended: threading.Event) -> Answer | None:
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type((Unreachable, BadReply)),
            stop=tenacity.stop_after_attempt(_ATTEMPTS) | tenacity.stop_when_event_set(ended),
            wait=_seconds_to_wait,
            reraise=True,
        )

        def attempt() -> Answer | None:
            # Retries go one at a time: requests may have failed because together they overfill the server.
            with self._retrying if retrying.statistics["attempt_number"] > 1 else nullcontext():
                return None if ended.is_set() else self._ask(request, limit)

        return retrying(attempt)

    def _ask(self, request: dict[str, Any], limit: int | None) -> Answer | None:
        is_chat = "messages" in request
        body = request | self._settings | {self._limit_name if is_chat else "max_tokens": limit}
        if self._takes_temperature:
            body["temperature"] = 0
        try:
            reply = self._endpoint.request("/v1/chat/completions" if is_chat else "/v1/completions", body)
        except TooLong:
            # vLLM also refuses a prompt that fits, if the limit does not. With none, it stops at the context's end.
            return None if limit is None else self._ask(request, None)
        except Unreachable as error:
            if error.status == 500 and _UNPARSED_OUTPUT.search(str(error)):
                return Answer("", "", 0, True, has_unreadable_call="tools" in request)
            raise
        except Rejected as error:  # OpenAI's reasoning models refuse both of these.
            if is_chat and "max_tokens" in body and "max_completion_tokens" in str(error):
                self._limit_name = "max_completion_tokens"
            elif "temperature" in body and re.search("unsupported.*temperature", str(error), re.IGNORECASE):
                if self._takes_temperature:
                    logger.warning(
                        f"{self._key}: {self.name} takes no temperature, so its replies are sampled."
                    )
                self._takes_temperature = False
            else:
                raise
            return self._ask(request, limit)
        try:
            return _read_answer(reply, is_chat)
        except (LookupError, TypeError, AttributeError, ValueError):
            raise BadReply("gave a reply that is no completion") from None


def _seconds_to_wait(state: tenacity.RetryCallState) -> float:
    asked = getattr(state.outcome and state.outcome.exception(), "retry_after", 0.0)
    return max(_BACKOFF(state), min(asked, _MAX_RETRY_AFTER))


def _describe(model: dict[str, Any], endpoint: Endpoint) -> dict[str, Any]:
    """It leaves out what changes whenever a server starts, such as `created`, so that stored replies still serve."""
    told = {name: model[name] for name in ("root", "parent", "max_model_len", "meta") if model.get(name)}
    if model.get("owned_by") == "llamacpp":
        with suppress(ServerError, LookupError, TypeError):
            properties = endpoint.request("/props")
            told["root"], told["chat_template"] = (
                properties["model_path"],
                key_of(properties["chat_template"]),
            )
            told["max_model_len"] = properties["default_generation_settings"]["n_ctx"]
    if endpoint.is_local and "root" in told:
        # A model that is trained again often has the same path and shape.
        with suppress(OSError, ValueError):
            root = Path(str(told["root"]))
            weights = sorted(root.glob("*.safetensors")) if root.is_dir() else [root]
            told["modified"] = [file.stat().st_mtime_ns for file in weights]
    # A name alone, such as "default", does not tell two servers apart.
    return {"model": endpoint.quote(model["id"]), **(told or {"url": endpoint.url})}


def _request_for(question: Question) -> dict[str, Any]:
    chat = question.chat
    if chat is None:  # Its text is plain, or has been through a chat template already.
        return {"prompt": question.text}
    request: dict[str, Any] = {"messages": _in_api_form(chat.messages)}
    if chat.tools:
        request["tools"] = [x if "function" in x else {"type": "function", "function": x} for x in chat.tools]
    if chat.template_kwargs:
        request["chat_template_kwargs"] = chat.template_kwargs
    return request


def _in_api_form(messages: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Unlike a chat template, the API needs a call's arguments as text, and an id that its result repeats."""
    converted, unanswered = [], []
    for number, message in enumerate(messages):
        message = dict(message)
        if calls := message.get("tool_calls"):
            message["tool_calls"] = [
                {
                    "id": call.get("id")
                    or f"c{number:05}{n:03}",  # Mistral's template needs nine characters.
                    "type": "function",
                    "function": {
                        "name": call["function"]["name"],
                        "arguments": json.dumps(call["function"].get("arguments") or {}, ensure_ascii=False),
                    },
                }
                for n, call in enumerate(calls)
            ]
            unanswered = [call["id"] for call in message["tool_calls"]]
        elif message["role"] == "tool" and unanswered and not message.get("tool_call_id"):
            message["tool_call_id"] = unanswered.pop(0)
        converted.append(message)
    return converted


def _read_answer(reply: Any, is_chat: bool) -> Answer:
    choice = reply["choices"][0]
    if choice.get("finish_reason") in ("abort", "error"):
        raise BadReply("broke off a reply")
    length = int((reply.get("usage") or {}).get("completion_tokens") or 0)
    stopped = choice.get("finish_reason") not in ("length", "content_filter")
    message = choice["message"] if is_chat else {"content": choice["text"]}
    content = message.get("content") or ""
    if isinstance(content, list):
        content = "".join(part["text"] for part in content if part["type"] == "text")
    thought = message.get("reasoning_content") or message.get("reasoning")
    functions = [call["function"] for call in message.get("tool_calls") or ()]
    calls = [call for call in map(_read_call, functions) if call]
    written = [
        thought and f"<think>{thought}</think>",
        content,
        *(f"{x['name']}({x['arguments']})" for x in functions),
    ]
    return Answer(
        "\n".join(filter(None, written)),
        without_inline_reasoning(content) if is_chat else content,
        length,
        stopped,
        calls,
        has_unreadable_call=len(calls) < len(functions),
    )


def _read_call(function: dict[str, Any]) -> dict[str, Any] | None:
    arguments = function["arguments"]
    with suppress(ValueError, RecursionError):
        arguments = json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
    if not isinstance(arguments, dict):
        return None
    return {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
