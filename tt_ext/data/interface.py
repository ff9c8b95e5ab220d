"""What the recipe needs of a tokenizer. `HFTokenizer` and torchtune's own tokenizers all provide it."""

from collections.abc import Mapping
from typing import Any, Protocol


class Tokenizer(Protocol):
    max_seq_len: int | None
    pad_id: int

    def encode(self, text: str, add_bos: bool = True, add_eos: bool = True) -> list[int]: ...

    def decode(self, token_ids: list[int]) -> str: ...

    def __call__(self, sample: Mapping[str, Any], inference: bool = False) -> dict[str, Any]:
        """Turns `sample["messages"]`, a list of torchtune's `Message`, into `tokens` and `mask`."""
