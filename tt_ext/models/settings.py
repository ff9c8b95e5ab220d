"""The arguments of the two `from_pretrained` components, validated, for either backbone."""

from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

from tt_ext.config.schema import DEFAULT_COMPONENTS, DEFAULT_LORA_ALPHA, Component
from tt_ext.errors import UserError
from tt_ext.models.adapters import AdaptedWeights, PeftAdapter, open_weights
from tt_ext.models.lora import LoraSettings
from tt_ext.models.quantize import Scheme
from tt_ext.models.token_rows import TrainTokens
from tt_ext.models.weights import Weights
from tt_ext.runtime.logging import logger

AttentionTarget = Literal["q_proj", "k_proj", "v_proj", "output_proj"]
ATTENTION_TARGETS: list[AttentionTarget] = list(get_args(AttentionTarget))


@dataclass(frozen=True)
class ModelSettings:
    weights: Weights  # of the base model, if `source` is an adapter
    frozen: bool = False
    quantize: Scheme | None = None
    lora: LoraSettings | None = None  # for new adapters, so None if `source` is an adapter
    lora_targets: frozenset[str] = frozenset()  # of q_proj, k_proj, v_proj, output_proj, mlp and output
    train_tokens: TrainTokens = None
    adapter_dropout: float | None = None  # replaces the dropout of `adapter`

    @property
    def adapter(self) -> PeftAdapter | None:
        return self.weights.adapter if isinstance(self.weights, AdaptedWeights) else None

    def with_untied_head(self) -> "ModelSettings":
        """For an adapter that unties the base model's head. PEFT cannot combine that with trainable token rows."""
        assert self.adapter is not None
        if self.adapter.token_ids or isinstance(self.train_tokens, list):
            raise self.adapter.refusal(
                "changes only one of a tied head and embedding, and trainable_token_indices or model.train_tokens "
                "is set too"
            )
        return replace(self, train_tokens=None)

    def identity(self) -> dict[str, Any]:
        """This object's part of `CausalLM.identity`."""
        identity: dict[str, Any] = {"model.quantize": self.quantize}
        if self.lora is not None:
            identity |= {"model.lora_rank": self.lora.rank, "model.lora_alpha": self.lora.alpha}
            identity["model.use_dora"] = self.lora.use_dora
        if self.adapter is not None and not self.frozen:
            identity["the adapter that the student began from"] = self.adapter.fingerprint
        return identity


def model_settings(block: Component) -> ModelSettings | None:
    """None if the block names another component than `from_pretrained`, such as a torchtune builder."""
    arguments = dict(block)
    component = arguments.pop("_component_")
    if component == DEFAULT_COMPONENTS["model"]["_component_"]:
        return student_settings(**arguments)
    if component == DEFAULT_COMPONENTS["teacher_model"]["_component_"]:
        return teacher_settings(**arguments)
    return None


def teacher_settings(
    source: str, quantize: Scheme | None = None, revision: str | None = None, base_revision: str | None = None
) -> ModelSettings:
    return ModelSettings(open_weights(source, revision, base_revision), frozen=True, quantize=quantize)


def student_settings(
    source: str,
    lora_rank: int | None = None,
    lora_alpha: float | None = DEFAULT_LORA_ALPHA,
    lora_dropout: float = 0.0,
    lora_attn_modules: list[AttentionTarget] | None = ATTENTION_TARGETS,
    apply_lora_to_mlp: bool = True,
    apply_lora_to_output: bool = False,
    train_tokens: TrainTokens = "auto",
    revision: str | None = None,
    quantize: Scheme | None = None,
    use_dora: bool = False,
    base_revision: str | None = None,
) -> ModelSettings:
    """The arguments are documented on `tt_ext.models.from_pretrained`."""
    weights = open_weights(source, revision, base_revision)
    if not 0 <= lora_dropout < 1:
        raise UserError(f"model.lora_dropout is {lora_dropout}, but it must be from 0 to below 1.")
    if isinstance(weights, AdaptedWeights):
        adapter = weights.adapter.config
        if quantize and any(map(weights.adapter.trains_in_full, weights.adapter.keys)):
            raise UserError(
                f"model.quantize cannot be combined with the modules_to_save of the adapter {source}. "
                "Remove model.quantize, or start from the merged model."
            )
        conflicts = {
            f"lora_rank={lora_rank or 'null'}": lora_rank != adapter.get("r"),
            f"lora_alpha={lora_alpha}": lora_alpha not in (None, adapter.get("lora_alpha")),
            "use_dora=True": use_dora and not adapter.get("use_dora"),
            f"lora_attn_modules={lora_attn_modules}": lora_attn_modules not in (None, ATTENTION_TARGETS),
            "apply_lora_to_mlp=False": not apply_lora_to_mlp,
            "apply_lora_to_output=True": apply_lora_to_output,
        }
        if unused := [f"model.{setting}" for setting, differs in conflicts.items() if differs]:
            logger.info(
                f"{source} is an adapter, so training continues it with its own rank ({adapter.get('r')}), alpha "
                f"({adapter.get('lora_alpha')}) and target modules. Not used: {', '.join(unused)}. To train new "
                "adapters or all weights, start from the merged model."
            )
        return ModelSettings(
            weights, quantize=quantize, train_tokens=train_tokens, adapter_dropout=lora_dropout or None
        )
    if lora_rank is None:
        if quantize or use_dora:
            name = "quantize" if quantize else "use_dora"
            raise UserError(
                f"model.{name} works only with LoRA, but model.lora_rank is null, which trains all weights. "
                f"Set model.lora_rank=16, or remove model.{name}."
            )
        return ModelSettings(weights)  # All embedding rows are trained, so `train_tokens` has nothing to add.

    lora = LoraSettings(
        lora_rank, 2 * lora_rank if lora_alpha is None else lora_alpha, lora_dropout, use_dora
    )
    targets = set[str](
        ("q_proj", "v_proj", "output_proj") if lora_attn_modules is None else lora_attn_modules
    )
    if apply_lora_to_mlp:
        targets.add("mlp")
    if apply_lora_to_output:
        targets.add("output")
    if lora.rank < 1:
        raise UserError(f"model.lora_rank is {lora.rank}. Make it at least 1, or null to train all weights.")
    if not lora.alpha > 0:
        raise UserError(f"model.lora_alpha is {lora.alpha}, but it must be above 0.")
    if not targets:
        raise UserError("LoRA has nothing to adapt. Set model.lora_attn_modules or model.apply_lora_to_mlp.")
    return ModelSettings(
        weights, quantize=quantize, lora=lora, lora_targets=frozenset(targets), train_tokens=train_tokens
    )
