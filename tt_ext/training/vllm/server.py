"""The vLLM server that one rank samples from: is it fit for this student, and does it hold its base model?"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from tt_ext.config.schema import OnPolicyConfig
from tt_ext.errors import UserError
from tt_ext.generation.interface import Request, SamplingParams
from tt_ext.models.interface import CausalLM
from tt_ext.runtime.files import read_json
from tt_ext.teacher.served.endpoint import BadReply, Endpoint, Rejected, ServerError, Unreachable, WrongModel
from tt_ext.teacher.served.verification import has_same_weights, is_same_name
from tt_ext.training.vllm.client import ADAPTER, API_KEY_VARIABLE, AS_STARTED, Description, Sample, VllmClient
from tt_ext.training.vllm.launch import Launch
from tt_ext.training.vllm.process import VllmProcess

_SHAPE_KEYS = (
    *("model_type", "vocab_size", "hidden_size", "intermediate_size"),
    *("num_hidden_layers", "num_attention_heads", "num_key_value_heads"),
)


class AdapterRefused(ServerError):
    """It may still take the merged weights."""


class Server:
    """No method is a collective, and each failure is a `ServerError`."""

    description: Description  # from `connect` on

    def __init__(
        self, settings: OnPolicyConfig, launch: Launch, student: CausalLM, process: VllmProcess | None = None
    ) -> None:
        self.settings, self.launch, self.student, self.process = settings, launch, student, process
        self.endpoint = Endpoint(
            "http://localhost" if process else str(settings.url),
            settings.timeout_seconds,
            API_KEY_VARIABLE,
            "on_policy.url",
            socket=process.socket if process else None,
        )
        self.client = VllmClient(self.endpoint, settings.timeout_seconds)
        self.label = "vLLM" if process else f"The student's server {self.endpoint.url}"
        self.has_connected = self._is_asleep = False

    @property
    def advice(self) -> str:
        if self.process:
            return f"Its log is {self.process.log}. To sample without it, set on_policy.engine=local."
        return f"Check on_policy.url, or start the server like this:{self.command}"

    @property
    def command(self) -> str:
        return self.launch.command(self.endpoint.port, self.endpoint.is_local)

    @property
    def dtype(self) -> torch.dtype:
        return self.description.dtype or self.launch.dtype

    @property
    def unties_head(self) -> bool:
        """If so, it began with a head of no values, and needs that as a tensor of its own."""
        if (settings := self.description.model_config) is None:
            return self.launch.unties_head
        overrides = settings.get("hf_overrides")
        return isinstance(overrides, dict) and overrides.get("tie_word_embeddings") is False

    def connect(self) -> None:
        """At first, and after any failure, since another server may have taken its place. It changes nothing there."""
        if self.process:
            self.process.keep_running()
        with self._restarting_if_silent():
            self.description = self.client.describe()
            try:
                self.client.version()
            except Rejected as error:
                if error.status != 404:
                    raise
                raise Rejected(
                    "takes no weights: it needs VLLM_SERVER_DEV_MODE=1, and vLLM 0.32 or later"
                ) from None
        if self.process and not self.process.has_answered:
            self.process.has_answered, self._is_asleep = True, False
        self._check()
        self.has_connected = True

    def prepare_for_weights(self, is_sender: bool) -> str | None:
        """Returns why it cannot take the student's adapter, if that is so."""
        with self._restarting_if_silent():
            if (version := self.client.version()) == AS_STARTED:
                self.connect()  # It may have restarted unseen, and as another model.
            if is_sender:
                self.client.drop_requests_and_adapters()
        found, launch = self.description, self.launch
        if launch.lora_rank is None:
            return None
        if found.max_lora_rank is not None and found.max_lora_rank < launch.lora_rank:
            return f"the server takes no adapter of rank {launch.lora_rank}"
        if self.unties_head and self.student.backbone.is_tied():
            return "the server was started with an untied head"
        if version != AS_STARTED and not version.startswith(ADAPTER):
            return "the server's base model has been replaced since it started"
        return (
            None
            if self._has_our_checkpoint()
            else f"the server's base model is another, {self.endpoint.quote(found.root)}"
        )

    def load(self, folder: Path, version: str) -> None:
        with self._restarting_if_silent():
            self._wake_up()
            try:
                self.client.load(folder, version)
            except ServerError as error:
                if error.status not in (400, 404, 500):
                    raise
                self.client.check_health()  # An engine that has just died is not at odds with these files.
                if version.startswith(ADAPTER):
                    raise AdapterRefused(f"the server {error}") from None
                raise BadReply(
                    f"cannot load {folder}, which it must see under that path: it {error}"
                ) from None

    def sample(
        self,
        version: str,
        requests: Sequence[Request],
        params: SamplingParams,
        forbidden: frozenset[int],
        should_stop: Callable[[], bool],
    ) -> list[Sample]:
        with self._restarting_if_silent():
            self._wake_up()
            return self.client.sample(
                self.description, version, requests, params, forbidden, self.settings.batch_size, should_stop
            )

    def free_memory(self) -> None:
        """If it shares the GPU. One that does not go to sleep is stopped, and starts again when it is needed."""
        if self.process and self.process.can_sleep and self.process.has_answered and not self._is_asleep:
            try:
                self.client.sleep()
                self._is_asleep = True
            except ServerError:
                self.process.stop()

    def close(self, has_sent: bool) -> None:
        if self.process:
            self.process.close()
        elif has_sent:
            with suppress(ServerError):
                self.client.drop_requests_and_adapters()

    @contextmanager
    def _restarting_if_silent(self) -> Iterator[None]:
        """The next `connect` starts this rank's own server again. One that is still loading is left to go on."""
        try:
            yield
        except Unreachable:
            if self.process and self.process.has_answered:
                self.process.stop()
            raise

    def _wake_up(self) -> None:
        if self._is_asleep:
            torch.cuda.empty_cache()
            self.client.wake_up()
            self._is_asleep = False

    def _check(self) -> None:
        found, weights = self.description, self.student.weights
        settings = found.model_config or {}
        if found.context < self.launch.max_length:
            raise Rejected(
                f"has a context of {found.context:,} tokens, and a prompt with its sample may have "
                f"{self.launch.max_length:,} (tokenizer.max_seq_len)"
            )
        if scheme := settings.get("quantization"):
            raise Rejected(
                f"quantizes its weights ({self.endpoint.quote(scheme)}), which would undo small updates"
            )
        if settings.get("logprobs_mode", "raw_logprobs") != "raw_logprobs":
            raise Rejected("was started with --logprobs-mode, so its log-probabilities cannot be compared")
        if found.is_on_cpu and self.launch.unties_head and not self.unties_head:
            raise Rejected("runs on a CPU with a tied head, which it would keep when it loads new weights")
        # Weights of another shape would fail to load half way, and leave the server's own model broken.
        if found.root != self.launch.model and not self._has_our_shape():
            raise WrongModel(f"runs another model than {weights.label}: {self.endpoint.quote(found.root)}")

    def _has_our_shape(self) -> bool:
        """vLLM does not give its model's config. So a model that is not on this machine is known only by its name."""
        with suppress(UserError, OSError):
            if (root := Path(self.description.root)).is_absolute():
                ours, theirs = (read_json(x / "config.json") for x in (self.student.weights.folder, root))
                return all(ours.get(key) == theirs.get(key) for key in _SHAPE_KEYS)
        return is_same_name(self.description.root, self.launch.model)

    def _has_our_checkpoint(self) -> bool:
        found, launch = self.description, self.launch
        if found.root == launch.model:
            return (found.model_config or {}).get("revision") in (None, launch.revision)
        return self.endpoint.is_local and bool(has_same_weights(found.root, self.student.weights.folder))
