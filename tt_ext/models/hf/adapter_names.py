"""Matches a PEFT adapter's names to the model's, where a multimodal checkpoint has more than one naming."""

from collections.abc import Callable, Collection

from tt_ext.models.adapters import PeftAdapter

# Where the text model is, and its head: in a text-only class, a multimodal one, and that before transformers 4.52.
_HEADS_BY_PREFIX = {
    "model.": "lm_head",
    "model.language_model.": "lm_head",
    "language_model.model.": "language_model.lm_head",
    "model.text_model.": "lm_head",  # Idefics and SmolVLM
    "thinker.model.": "thinker.lm_head",  # Qwen's Omni models
}


def adapter_renaming(adapter: PeftAdapter, block_names: Collection[str]) -> Callable[[str], str]:
    """Returns a function from a name in the model to the name that the adapter uses for it."""
    in_model, in_adapter = _text_prefix(block_names), _text_prefix(adapter.layers)

    def rename(name: str) -> str:
        if in_model is None or in_adapter is None:
            return name
        if name.startswith(in_model):
            return in_adapter + name.removeprefix(in_model)
        head = _HEADS_BY_PREFIX[in_model]
        return _HEADS_BY_PREFIX[in_adapter] + name.removeprefix(head) if name.startswith(head) else name

    return rename


def names_outside_text_model(adapter: PeftAdapter) -> set[str]:
    """For a multimodal base: the adapter's tensors in the vision and audio towers, and in their projectors."""
    if (prefix := _text_prefix(adapter.layers)) is None:
        return set()
    return {name for name in adapter.keys if not name.startswith((prefix, f"{_HEADS_BY_PREFIX[prefix]}."))}


def _text_prefix(names: Collection[str]) -> str | None:
    found = (prefix for prefix in _HEADS_BY_PREFIX for name in names if name.startswith(f"{prefix}layers."))
    return next(found, None)
