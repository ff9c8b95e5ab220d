"""The `loss` component for stock recipes. Keep the class name: they check it to enable chunked logits."""

import torch
from torch import Tensor
from torchtune.modules import loss as stock

from tt_ext.losses.components import Logits, in_chunks
from tt_ext.losses.reference import at_least_fp32


class CEWithChunkedOutputLoss(stock.CEWithChunkedOutputLoss):
    """Like torchtune's, but 0 for a batch with no labels, and unaffected by NaN logits at ignored positions."""

    is_plain_cross_entropy = True  # Lets tt_ext/kd_distributed replace it by the fused loss.

    def compute_cross_entropy(self, logits: Tensor, labels: Tensor, normalize: bool = True) -> Tensor:
        """The sum over tokens. It masks instead of indexing, so that shapes stay static under compile."""
        masked = at_least_fp32(logits.where((labels != self.ignore_index)[:, None], 0))
        return torch.nn.functional.cross_entropy(
            masked, labels, ignore_index=self.ignore_index, reduction="sum"
        )

    def forward(self, logits: Logits, labels: Tensor) -> Tensor:
        sums = [self.compute_cross_entropy(chunk, targets) for chunk, targets in in_chunks(labels, logits)]
        return torch.stack(sums).sum() / (labels != self.ignore_index).sum().clamp(min=1)
