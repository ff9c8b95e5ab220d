"""The `vllm serve` command for a student, and the settings that vLLM cannot sample with."""

import os
import re
import shlex
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import torch

from tt_ext.config.schema import OnPolicyConfig
from tt_ext.data.samples import Tokenizer
from tt_ext.errors import UserError
from tt_ext.models.export import exports_hf_folder
from tt_ext.training.run import Models
from tt_ext.training.vllm.weights import LORA_RANKS, adapter_rank, why_merged

_MAX_TEMPERATURE = 2
_CREDENTIAL = re.compile(r"(--\S*(?:key|token)[= ])(?!--)(?:'[^']*'|\S)+")
_OWN_OPTIONS = ("--host", "--port", "--uds", "--model", "--api-key", "--config")
_PARALLEL_OPTIONS = ("-tp", "-pp", "-dp", *(f"--{x}-parallel-size" for x in ("tensor", "pipeline", "data")))


@dataclass(frozen=True)
class Launch:
    model: str  # a hub id, or the absolute path of a folder
    revision: str | None
    dtype: torch.dtype
    max_length: int  # of a prompt with its sample
    context: int
    lora_rank: int | None  # None if the weights are sent merged
    # vLLM's CPU build packs a copy of a tied head, which it keeps when it loads new embeddings.
    unties_head: bool
    further_arguments: tuple[str, ...]

    @property
    def environment(self) -> dict[str, str]:
        """Without these, the server has no route that takes weights."""
        lora = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"} if self.lora_rank else {}
        return {"VLLM_SERVER_DEV_MODE": "1", **lora}

    @property
    def arguments(self) -> list[str]:
        """All but `further_arguments`, which must come last to override any other."""
        arguments = ["serve", self.model, *(["--revision", self.revision] if self.revision else [])]
        arguments += ["--dtype", str(self.dtype).removeprefix("torch."), "--max-model-len", str(self.context)]
        # Only token ids are exchanged, and the run's tokenizer need not be the checkpoint's.
        arguments.append("--skip-tokenizer-init")
        if self.lora_rank:
            most = next(rank for rank in LORA_RANKS if rank >= self.lora_rank)
            arguments += ["--enable-lora", "--max-lora-rank", str(most)]
        if self.unties_head:
            arguments += ["--hf-overrides", '{"tie_word_embeddings": false}']
        return arguments

    def command(self, port: int | None, is_local: bool) -> str:
        """An indented line of its own. The routes that take weights need no API key, hence the loopback address."""
        variables = [f"{name}={value}" for name, value in self.environment.items()]
        address = ["--host", "127.0.0.1", *(["--port", str(port)] if port else [])]
        line = shlex.join([*variables, "vllm", *self.arguments, *address, *self.further_arguments])
        line = _CREDENTIAL.sub(r"\1YOURS", line)
        return f"\n  {line}" + (
            "" if is_local else "  # From another machine, reach it through an SSH tunnel."
        )


def launch_for(settings: OnPolicyConfig, models: Models, tokenizer: Tokenizer) -> Launch:
    """It needs no weight. Raises a `UserError` if vLLM cannot sample for this run."""
    student = models.student
    weights, positions = student.weights, student.spec.max_positions
    if not exports_hf_folder(student.backbone):
        raise UserError(
            f"vLLM cannot load {weights.label}, which is in a format that only torchtune's checkpointer reads. Use a "
            "Hugging Face checkpoint, or set on_policy.engine=local on_policy.url=null."
        )
    if settings.temperature > _MAX_TEMPERATURE:
        raise UserError(
            f"on_policy.temperature is {settings.temperature}, but vLLM takes at most {_MAX_TEMPERATURE}. Lower it."
        )
    max_length = tokenizer.max_seq_len or min(model.spec.max_positions for model in models.models.values())
    if max_length > positions:
        raise UserError(
            f"tokenizer.max_seq_len is {max_length:,}, but vLLM runs {weights.label} only up to its {positions:,} "
            "positions. Lower tokenizer.max_seq_len."
        )
    further = tuple(shlex.split(settings.vllm_args))
    if settings.starts_vllm:
        _check_arguments(further)
    folder, rank = Path(weights.label).expanduser(), None if why_merged(student) else adapter_rank(student)
    return Launch(
        str(folder.resolve()) if folder.is_dir() else weights.label,
        getattr(weights, "revision", None),
        models.compute_dtype,
        max_length,
        min(max_length + 1, positions),  # A prompt of `max_length` tokens still gets one more.
        rank,
        rank is None and models.gpu is None and student.backbone.is_tied(),
        further,
    )


def _check_arguments(arguments: tuple[str, ...]) -> None:
    for option in (argument.partition("=")[0].replace("_", "-") for argument in arguments):
        if option in (*_OWN_OPTIONS, *_PARALLEL_OPTIONS):
            raise UserError(
                f"on_policy.vllm_args has {option}, but on_policy.engine=vllm starts a private server for each "
                "rank, on that rank's GPU. Remove it, or start a server yourself and set on_policy.url."
            )


def find_program(path: str | None) -> str:
    """The `vllm` of `on_policy.vllm_path`."""
    if path is not None:
        if found := shutil.which(Path(path).expanduser()):
            return str(Path(found).absolute())
        raise UserError(
            f"on_policy.vllm_path is {path}, which is no program. Name a file such as VENV/bin/vllm."
        )
    folders = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    if found := shutil.which("vllm", path=folders):
        return str(Path(found).absolute())
    raise UserError(
        "on_policy.engine is vllm, but vLLM is not installed. Run `pip install 'tt_ext[vllm]'`, or name the `vllm` "
        "of another environment in on_policy.vllm_path. To sample without it, set on_policy.engine=local."
    )
