"""Every config key, with its type, bounds, default and documentation.

docs/config.md is generated from this file, in this order. After changing a key, run `make config-docs`.
"""

import dataclasses
import math
import re
from collections.abc import Mapping
from dataclasses import InitVar
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import ConfigDict, Field
from pydantic.dataclasses import dataclass

# Strict mode coerces nothing: "2" and True are not integers.
_STRICT = ConfigDict(strict=True, extra="forbid", use_attribute_docstrings=True)

Number = int | float
"""Used in place of `float`, to which pydantic would convert an int: a stored config keeps what the user wrote."""

Component = dict[str, Any]
"""A block with a `_component_` path and that component's arguments."""

ValData = str | Number | dict[str, Any] | None
Tracker = Literal["wandb", "tensorboard", "none"]

DEFAULT_COMPONENTS: dict[str, Component] = {
    "model": {"_component_": "tt_ext.models.from_pretrained", "source": "${student}"},
    "teacher_model": {"_component_": "tt_ext.teacher.from_pretrained", "source": "${teacher}"},
    "tokenizer": {"_component_": "tt_ext.data.hf_tokenizer", "source": "${student}"},
    "dataset": {"_component_": "tt_ext.data.auto_dataset", "source": "${data}", "packed": True},
    "loss": {"_component_": "torch.nn.CrossEntropyLoss"},
    "kd_loss": {"_component_": "tt_ext.losses.DistillLoss"},
    "optimizer": {"_component_": "torch.optim.AdamW"},
    "profiler": {"_component_": "torchtune.training.setup_torch_profiler"},
}

DEFAULT_SCHEDULER = "tt_ext.training.cosine_with_warmup"
DEFAULT_LORA_ALPHA = 32

DEFAULT_TEACHER = "teacher"
"""The name of the teacher that the key `teacher` gives."""

InjectedFault = Literal[
    "teacher_nan",
    "student_nan",
    "backward_nan",
    "gradient_inf",
    "fast_attention",
    "one_off",
    "poisoned_document",
    "spike",
    "divergence",
    "no_labels",
    "slow_divergence",
    "out_of_memory",
    "hang",
    "signal",
]


@dataclass(frozen=True, kw_only=True, config=_STRICT)
class Injection:
    fault: InjectedFault | None = None
    """A fault to inject on purpose, by the name that `tt-ext drill` prints."""
    step: int = Field(default=1, ge=1)
    """The first step with the fault."""
    steps: int = Field(default=1, ge=1)
    """How many steps the fault lasts."""
    rank: int = Field(default=0, ge=0)
    """The rank on which to inject it."""


@dataclass(frozen=True, kw_only=True, config=_STRICT)
class GuardConfig:
    enabled: bool = True
    """Check each step for non-finite values and spikes before the optimizer applies it."""
    fatal: bool = False
    """Stop at the first fault."""
    retry: bool = True
    """Run a bad step again on the safe path."""
    switch_off_after: int = Field(default=3, ge=1)
    """How many faults one component may cause before it is disabled for the rest of the run."""
    spike_factor: Number | None = Field(default=10.0, ge=1.5)
    """How far above recent steps a step must be to count as a spike. `null` catches only non-finite steps."""
    spike_window: int = Field(default=128, ge=8)
    """How many recent healthy steps a step is compared with."""
    rollback_after: int = Field(default=5, ge=1)
    """After this many consecutive skipped steps, the weights are compared with earlier ones, and rolled back if
    they have diverged."""
    max_rollbacks: int = Field(default=3, ge=0)
    """The run stops if it needs more rollbacks than this."""
    max_skipped_steps: int | None = Field(default=None, ge=0)
    """A limit on the skipped steps of the whole run. It replaces `max_skipped_rate`."""
    max_skipped_rate: Number | None = Field(default=0.5, ge=0, le=1)
    """The fraction of the last `spike_window` steps that may be skipped."""
    max_incident_gb: Number = Field(default=10.0, ge=0)
    """The disk space for all incidents together."""
    inject: Injection = Injection()


@dataclass(frozen=True, kw_only=True, config=_STRICT)
class OnPolicyConfig:
    fraction: Number = Field(default=0.0, ge=0, le=1)
    """The fraction of steps that train on the student's own samples, from `start` on."""
    start: Number = Field(default=0.0, ge=0, lt=1)
    """The share of the run that is off-policy, before `fraction` applies: see [stages](generation.md#two-stages)."""
    divergence: Literal["forward_kl", "reverse_kl", "jsd", "tvd"] | None = None
    """The divergence of on-policy steps. `null` is `kd_loss`, as in other steps."""
    lr_factor: Number = Field(default=1.0, gt=0, le=10_000)
    """On-policy steps take this multiple of the scheduled learning rate."""
    temperature: Number = Field(default=1.0, ge=0)
    """The sampling temperature. 0 is greedy decoding."""
    max_new_tokens: int = Field(default=512, ge=1)
    """The longest completion to sample. The default is a quarter of `tokenizer.max_seq_len`, from 256 to 4,096."""
    batch_size: int = Field(default=64, ge=1)
    """How many prompts each rank samples from at once."""
    engine: Literal["local", "vllm"] = "local"
    """`local` is tt_ext's own sampler. `vllm` [starts vLLM on each training GPU](generation.md#sampling-in-vllm),
    and frees its memory during the step."""
    url: str | None = None
    """A [vLLM server on other GPUs](generation.md#sampling-in-vllm), which samples in place of `engine`. The run
    replaces its weights."""
    overlap: bool = True
    """With `url`: sample the next step while this one trains, so one update behind."""
    vllm_path: str | None = None
    """For `engine=vllm`: the `vllm` program, which may be in another environment. `null` looks in this one, and
    then on `PATH`."""
    vllm_args: str = ""
    """Further arguments of `vllm serve`, such as `--enforce-eager`."""
    timeout_seconds: Number = Field(default=300, gt=0, allow_inf_nan=False)
    """A server has stalled if it takes this long to load weights, or to sample one more token."""
    retry_minutes: Number = Field(default=15, ge=0, allow_inf_nan=False)
    """How long to wait for vLLM to start or to come back, before the run saves and stops."""

    @property
    def uses_vllm(self) -> bool:
        return bool(self.fraction and (self.url or self.engine == "vllm"))

    @property
    def starts_vllm(self) -> bool:
        """Whether vLLM shares the training GPUs."""
        return self.uses_vllm and not self.url

    @property
    def is_every_step(self) -> bool:
        return self.fraction == 1 and not self.start

    @property
    def has_own_objective(self) -> bool:
        """Whether on-policy steps are a stage or a loss of their own, and so are compared only with one another."""
        return bool(self.fraction and (self.start or self.divergence))

    def first_stage(self, total_steps: int) -> int:
        """How many off-policy steps the run begins with."""
        return math.floor(total_steps * self.start + 1e-9) if self.fraction else 0

    def num_due(self, steps: int, total_steps: int) -> int:
        """How many of the first `steps` steps are on-policy."""
        return math.floor(max(0, steps - self.first_stage(total_steps)) * self.fraction + 1e-9)

    def is_due(self, step: int, total_steps: int) -> bool:
        """Evenly spread, and a function of these numbers alone, so that all ranks and a resume agree."""
        return self.num_due(step, total_steps) > self.num_due(step - 1, total_steps)


@dataclass(frozen=True, kw_only=True, config=_STRICT)
class QatConfig:
    scheme: Literal["q4_0", "q8_0", "w4a16", "nvfp4"] | None = None
    """Train the student through the rounding of this format: `q4_0` or `q8_0` for llama.cpp and Ollama, and `w4a16`
    or `nvfp4` for vLLM."""
    group_size: Literal[32, 64, 128] | None = None
    """How many weights share a scale in `w4a16`. `null` is the largest that fits the student's layers."""
    calibration_tokens: int = Field(default=0, ge=0)
    """For `q4_0` and `w4a16` without LoRA: start from codes and scales that are fitted on this many tokens of the data,
    and train the scales too. 0 starts from plain rounding."""


@dataclass(frozen=True, kw_only=True, config=_STRICT)
class PruneConfig:
    output: str | None = None
    """The folder that the [pruned model](pruning.md) is written to. `null` is `OUTPUT_DIR/pruned`."""
    params: str | Number | None = None
    """The size to reach, such as `3B` or `300M`, or a share of the teacher's, such as `0.5` or `50%`."""
    intermediate_size: int | None = Field(default=None, ge=1)
    """The MLP's width. This key and the next four give an exact shape. With `params`, the others are searched."""
    num_hidden_layers: int | None = Field(default=None, ge=1)
    """How many layers to keep."""
    num_attention_heads: int | None = Field(default=None, ge=1)
    """How many query heads to keep."""
    num_key_value_heads: int | None = Field(default=None, ge=1)
    """`null` keeps them all if that fits `num_attention_heads`, and otherwise drops whole groups."""
    hidden_size: int | None = Field(default=None, ge=1)
    """The width of the embedding and of each layer's input and output."""
    drop_layers: list[int] | None = None
    """Which layers to remove, numbered from 0, in place of `num_hidden_layers`. `null` ranks them on the data."""
    samples: int = Field(default=512, ge=2)
    """How many documents of the data to use. An eighth of them, and at most 32, are held out to choose by."""
    max_length: int = Field(default=1024, ge=8)
    """How many tokens of each document are read."""
    candidates: int = Field(default=6, ge=1)
    """How many shapes of the size `params` are tried."""
    refit: bool = True
    """Refit the layers that lost inputs by least squares, where that helps on the held-out documents."""

    @property
    def exact_shape(self) -> dict[str, int]:
        return {key: getattr(self, key) for key in SHAPE_KEYS if getattr(self, key) is not None}

    @property
    def is_asked_for(self) -> bool:
        return self.params is not None or bool(self.exact_shape or self.drop_layers)


SHAPE_KEYS = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
)


@dataclass(frozen=True, kw_only=True, config=_STRICT)
class CompressConfig:
    distill: dict[str, Any] = Field(default_factory=dict)
    """Keys that hold only for the distillation stage of [`tt_ext/compress`](compress.md), such as `max_steps`."""
    qat: dict[str, Any] = Field(default_factory=dict)
    """The same, for the stage that trains through the quantization."""


@dataclass(frozen=True, kw_only=True, config=_STRICT)
class GenerateConfig:
    output: str | None = None
    """The JSONL file that `tune run tt_ext/generate` writes the teacher's answers to."""
    temperature: Number = Field(default=1.0, ge=0, allow_inf_nan=False)
    """The sampling temperature. 0 is greedy decoding."""
    top_p: Number = Field(default=1.0, gt=0, le=1)
    """Sample only from the likeliest tokens whose probabilities add up to this."""
    max_new_tokens: int = Field(default=1024, ge=1)
    """The longest answer to generate."""
    samples: int = Field(default=1, ge=1)
    """How many answers to generate for each prompt."""
    keep_unfinished: bool = False
    """Also write the answers that reach `max_new_tokens` without stopping."""
    only_correct: bool = False
    """Write only the answers that match their row's reference answer, by `answer_pattern`."""
    batch_size: int = Field(default=64, ge=1)
    """How many prompts each rank answers at once."""


@dataclass(frozen=True, kw_only=True, config=_STRICT)
class EvaluateConfig:
    checkpoint: Literal["last", "best"] | Annotated[int, Field(ge=1)] | None = None
    """`last`, `best` or a step. `null` is the step that the run exported, or else its newest."""
    models: dict[str, str] = Field(default_factory=dict)
    """Other models to score on the same prompts, by name: a folder, a hub id, a GGUF file or a server's URL."""
    metrics: list[str] = Field(default_factory=list)
    """Names of [built-in metrics](evaluation.md#metrics), or dotted paths of your own functions. The first
    decides the verdict."""
    judge_url: str | None = None
    """An OpenAI-compatible server whose model [compares answers](judge_and_tasks.md#a-judge)."""
    tasks: list[str] = Field(default_factory=list)
    """[Tasks of lm-evaluation-harness](judge_and_tasks.md#what-the-student-forgot), to show what the student forgot."""
    tasks_limit: int | None = Field(default=None, ge=1)
    """Score only the first so many documents of each task. `null` scores all."""


@dataclass(frozen=True, kw_only=True, config=_STRICT)
class TeacherServerConfig:
    model: str | None = None
    """The server's name for the teacher. Set it if the server has several models, or names this one differently."""
    top_k: int | None = Field(default=None, ge=1)
    """Use the server's top k log-probabilities. `null` uses hidden states, or the top 20 if there are none."""
    lookahead: int = Field(default=4, ge=1)
    """How many later steps are requested while one trains."""
    concurrency: int = Field(default=8, ge=1)
    """How many requests each rank has in flight for each URL, besides one probe."""
    timeout_seconds: Number = Field(default=300, gt=0, allow_inf_nan=False)
    """How long to wait for the whole of one reply."""
    retry_minutes: Number = Field(default=10, ge=0, allow_inf_nan=False)
    """How long to wait for a server that is loading, and to retry a failed request before the run saves and stops."""


@dataclass(frozen=True, kw_only=True, config=_STRICT)
class NamedTeacher:
    source: str
    """A folder or a hub id, as for `teacher`. `teachers.NAME=SOURCE` is short for it."""
    revision: str | None = None
    """As `teacher_model.revision`."""
    base_revision: str | None = None
    """As `teacher_model.base_revision`."""
    quantize: Literal["nf4", "int8", "fp8"] | None = None
    """As `teacher_model.quantize`."""
    url: str | list[str] | None = None
    """As `teacher_url`."""
    server: TeacherServerConfig = TeacherServerConfig()
    """The keys of `teacher_server`."""
    cache: str | None = None
    """As `teacher_cache`. Each teacher needs its own folder."""
    cache_top_k: int | None = Field(default=None, ge=1)
    """As `teacher_cache_top_k`."""
    alignment: Literal["bytes"] | None = None
    """As `teacher_alignment`."""
    prompt: str | None = None
    """As `teacher_prompt`."""

    @property
    def component(self) -> Component:
        return DEFAULT_COMPONENTS["teacher_model"] | {key: getattr(self, key) for key in _MODEL_KEYS}


_MODEL_KEYS = ("source", "revision", "base_revision", "quantize")


def as_default_teachers_key(key: str) -> str:
    """`teacher_url` for `teachers.NAME.url`, and so on, so that a rule for one teacher's key holds for all."""
    if (found := re.fullmatch(r"teachers\.[^.]+\.(.+)", key)) is None:
        return key
    return f"teacher_model.{found[1]}" if found[1] in _MODEL_KEYS else f"teacher_{found[1]}"


AttentionBackend = Literal[
    "auto", "flex", "flex_autotune", "varlen", "flash_attention_3", "flash_attention_4", "sdpa"
]


@dataclass(frozen=True, kw_only=True, config=_STRICT)
class AttentionConfig:
    backend: AttentionBackend = "auto"
    """`auto` takes the fastest back end that works on the device. See [attention](attention.md)."""
    kernel_options: dict[str, Any] | None = None
    """`kernel_options` for flex attention, such as tile sizes. They are tried before the built-in ones."""


@dataclass(frozen=True, kw_only=True, config=_STRICT)
class SizedFor:
    gpu: str | None = None
    """The GPU that `tt-ext plan` assumes on a machine that has none."""
    ranks: int = Field(default=1, ge=1)
    """The number of ranks that `tt-ext plan` assumes."""


class EnvironmentValue(NamedTuple):
    """A setting that came from `${oc.env:...}` or another external resolver, directly or through other keys."""

    path: tuple[Any, ...]
    written: Any  # as the user wrote it, with the interpolation unresolved
    value: Any


class Origin(NamedTuple):
    """Where the settings come from. The keys are dotted."""

    shipped: str | None = None  # the config's name, unless it is the user's own
    file: Mapping[str, str] = {}  # a checksum of each value in the user's own file
    override_keys: frozenset[str] = frozenset()
    kept: tuple[str, ...] = ()  # `key=value` for each that is the resumed run's, and not today's


@dataclass(frozen=True, kw_only=True, config=_STRICT)
class Config:
    output_dir: str
    """Where the run writes. All nodes must share it. See [checkpoints](checkpoints.md)."""
    student: str | None = None
    """A folder or a hub id, of a model or a PEFT adapter. The default `model` and `tokenizer` blocks read it."""
    teacher: str | None = None
    """Like `student`. The default `teacher_model` block reads it. `teacher=null` is
    [plain fine-tuning](teacher.md#fine-tuning-with-no-teacher)."""
    data: str | None = None
    """A file, folder or hub id, or [from Python](python.md) the rows themselves. The default `dataset` block reads
    it. See [data](data.md)."""
    val_data: ValData = None
    """Validation data, given like `data`, or the fraction of `data` to hold out. It may also be a block with a
    `source`, and those options of `dataset`, such as `columns`, in which it differs."""

    model: Component
    """The student: any transformers causal LM. A torchtune builder also works, with a
    `checkpointer`. See [the student](student.md)."""
    teacher_model: Component
    """The teacher. A torchtune builder also works, with a `teacher_checkpointer`. See [the teacher](teacher.md)."""
    checkpointer: Component | None = None
    """A torchtune checkpointer block. With it, each rank reads the whole checkpoint."""
    teacher_checkpointer: Component | None = None
    """Like `checkpointer`, for the teacher."""
    tokenizer: Component
    """One of torchtune's tokenizers also works. A tokenizer from the student's repository follows `model.revision`.
    See [chat templates](chat_templates.md)."""
    dataset: Component | list[Component]
    """One of torchtune's data sets, or a list of blocks, also works. A block that names no `_component_` gets
    `packed: True`."""

    loss: Component
    """The class loss, on the labels."""
    kd_loss: Component
    """The distillation loss, between teacher and student."""
    kd_ratio: Number = Field(default=1.0, ge=0, le=1)
    """The weight of `kd_loss`. The default is 0 with no teacher, and 0.5 with `teacher_alignment`."""

    optimizer: Component
    """For any kind of Adam, `lr` defaults to 5e-4 with `model.lora_rank`, and otherwise to 5e-5. It is a fifth of
    that with `qat.scheme`, and falls in proportion as `model.lora_alpha` rises above 32."""
    lr_scheduler: Component | None = None
    """`null` keeps the learning rate constant. A warm-up that would fill the run is cut to a tenth of it."""
    clip_grad_norm: Annotated[Number, Field(ge=1e-12)] | Literal["inf"] | None = 1.0
    """The largest gradient norm. `null` and `inf` do not clip."""
    batch_size: int = Field(default=1, ge=1)
    """Packs in each rank's micro-batch, or examples if the data is not packed."""
    gradient_accumulation_steps: int = Field(default=1, ge=1)
    """Micro-batches for each optimizer step."""
    epochs: int | None = Field(default=None, ge=1)
    """`null` is one epoch, or as many as `max_steps` takes."""
    max_steps: int | None = Field(default=None, ge=1)
    """A limit on the optimizer steps of the whole run."""
    max_steps_per_epoch: int | None = Field(default=None, ge=1)
    """A limit on the optimizer steps of each epoch."""
    shuffle: bool = True
    """Shuffle the data in each epoch."""
    seed: int | None = Field(default=None, ge=0, le=2**32 - 1)
    """`null` picks a random seed, which a resumed run keeps."""

    device: str | None = None
    """`cuda`, `cuda:N` or `cpu`. `null` takes a GPU if there is one."""
    dtype: Literal["fp32", "bf16", "fp16"] | None = None
    """`null` is bf16 on a GPU that supports it, fp16 on other GPUs, and fp32 on the CPU. Trained tensors
    [stay in fp32](student.md#precision)."""
    compile: bool = False
    """Compile each layer with `torch.compile`."""
    fp8_matmul: Literal["teacher", "both"] | None = None
    """Multiply the frozen weights of the teacher, or of both models, in [fp8](fp8.md)."""
    cudnn_deterministic_mode: Literal["default", "warn", "error", 0, 1, 2] | None = None
    """As in torchtune."""
    enable_activation_checkpointing: bool = False
    """Recompute each layer's activations in the backward pass."""
    enable_activation_offloading: bool = False
    """Activation checkpointing, with each layer's input kept on the CPU."""
    fsdp_cpu_offload: bool = False
    """FSDP's CPU offload, as in torchtune."""
    fsdp_reshard_after_forward: bool = True
    """`False` keeps each layer unsharded after its forward pass: fewer all-gathers, more memory."""
    frozen_weights: Literal["auto", "replicate", "shard"] = "auto"
    """Whether each rank keeps all frozen weights, or only its shard. `auto` [replicates them if they
    fit](speed.md#where-the-weights-live)."""
    fsdp_shard_size: int | None = Field(default=None, ge=1)
    """How many ranks share one copy of a model (HSDP). `null` is the ranks of one node if that fits, or else all."""
    custom_sharded_layers: list[str] | None = None
    """Accepted so that stock configs load. It has no effect."""
    low_cpu_ram: bool = False
    """Accepted so that stock configs load. It has no effect."""
    sized_for: SizedFor = SizedFor()

    guard: GuardConfig = GuardConfig()
    attention: AttentionConfig = AttentionConfig()
    on_policy: OnPolicyConfig = OnPolicyConfig()
    qat: QatConfig = QatConfig()
    prune: PruneConfig = PruneConfig()
    compress: CompressConfig = CompressConfig()
    generate: GenerateConfig = GenerateConfig()
    evaluate: EvaluateConfig = EvaluateConfig()
    answer_pattern: str | None = None
    """`math`, or a regular expression that extracts the final answer from a text, for [exact match](answers.md)."""
    teacher_url: str | list[str] | None = None
    """A llama.cpp, vLLM or SGLang server that runs `teacher`, or a list of them. See
    [served teachers](served_teachers.md)."""
    teacher_server: TeacherServerConfig = TeacherServerConfig()
    teacher_alignment: Literal["bytes"] | None = None
    """`null` refuses a teacher with another tokenizer. `bytes` [distils across tokenizers](cross_tokenizer.md)."""
    teacher_prompt: str | None = None
    """System text that [only the teacher sees](teacher_prompt.md), or a file that holds it. A column of that name
    overrides it for a row."""
    teacher_cache: str | None = None
    """The folder of a [teacher cache](teacher.md#the-cache)."""
    teacher_cache_top_k: int | None = Field(default=None, ge=1)
    """Build a smaller cache that holds only the teacher's top k tokens for each position."""
    teachers: dict[str, NamedTeacher] = Field(default_factory=dict)
    """[Further teachers](several_teachers.md), by name. A row's `teacher_id` chooses one."""

    resume_from_checkpoint: bool = False
    """Continue from the last checkpoint in `output_dir`, [with its settings](checkpoints.md#resuming), or start
    afresh if there is none."""
    save_every_n_steps: int | None = Field(default=500, ge=1)
    """The last step is always saved."""
    save_every_n_minutes: Number | None = Field(default=30, gt=0, allow_inf_nan=False)
    """Also save when this much time has passed since the last save."""
    keep_last_n_checkpoints: int | None = Field(default=2, ge=1)
    """`null` keeps all. The best checkpoint and the last good one are always kept."""
    save_adapter_weights_only: bool = False
    """Write `adapter/` but no `final/`."""
    export_dtype: Literal["fp32", "bf16", "fp16"] | None = None
    """The dtype of `final/`. `null` is bf16 for a bf16 run, and otherwise that of the student's checkpoint. See
    [exports](export.md#precision)."""
    hang_timeout_minutes: Number | None = Field(default=30, gt=0, allow_inf_nan=False)
    """End a job that [hangs](clusters.md) for this long. `null` waits."""

    run_val_every_n_steps: int | None = Field(default=None, ge=1)
    """Validation also runs at step 0 and at the end."""
    metric_for_best_model: str | None = None
    """What [chooses the step to export](checkpoints.md#choosing-by-a-metric): a term of the validation loss, a
    [built-in metric](evaluation.md#metrics) of the student's answers, or the dotted path of your own function."""
    greater_is_better: bool | None = None
    """`null` is false for a loss and for `repetition`, and true for other metrics."""
    early_stopping_patience: int | None = Field(default=None, ge=1)
    """End the run after this many validations in a row with no better `metric_for_best_model`, by default `loss`."""
    report_to: Tracker | list[Tracker] | None = None
    """`wandb`, `tensorboard`, a list of them, or `none`. See [logging](python.md#log-to-wandb-or-tensorboard)."""
    metric_logger: Component | None = None
    """One of torchtune's metric loggers. `metrics.jsonl` is written with or without it."""
    log_every_n_steps: int = Field(default=1, ge=1)
    """How often a step goes to `report_to` and `metric_logger`."""
    log_peak_memory_stats: bool = False
    """Accepted so that stock configs load. Peak memory is always logged."""
    profiler: Component
    """A torchtune profiler block. It is off until `profiler.enabled=True`."""

    # An InitVar is not a config key and `asdict` leaves it out, but `dataclasses.replace` still copies it.
    from_environment: InitVar[tuple[EnvironmentValue, ...]] = ()
    origin: InitVar[Origin] = Origin()

    def __post_init__(self, from_environment: tuple[EnvironmentValue, ...], origin: Origin) -> None:
        object.__setattr__(self, "from_environment", from_environment)
        object.__setattr__(self, "origin", origin)

    @property
    def has_teacher(self) -> bool:
        return self.has_default_teacher or bool(self.teachers)

    @property
    def has_default_teacher(self) -> bool:
        """False for `teacher=null`. A torchtune builder's block has no `source` at all."""
        return self.teacher_model.get("source", "") is not None

    @property
    def dataset_blocks(self) -> list[Component]:
        return self.dataset if isinstance(self.dataset, list) else [self.dataset]

    @property
    def pretrained_blocks(self) -> dict[str, Component]:
        """The blocks that may name a folder or a hub id as their `source`, by dotted key."""
        named = {f"teachers.{name}": teacher.component for name, teacher in self.teachers.items()}
        return {key: getattr(self, key) for key in ("model", "teacher_model", "tokenizer")} | named

    def with_pretrained_blocks(self, blocks: Mapping[str, Any]) -> "Config":
        own, teachers = dict(blocks), dict(self.teachers)
        for name, teacher in teachers.items():
            if block := own.pop(f"teachers.{name}", None):
                teachers[name] = dataclasses.replace(teacher, **{key: block[key] for key in _MODEL_KEYS})
        return dataclasses.replace(self, **own, teachers=teachers)

    def environment_values(self) -> tuple[EnvironmentValue, ...]:
        return self.from_environment  # type: ignore[attr-defined]

    def origin_of_values(self) -> Origin:
        return self.origin  # type: ignore[attr-defined]
