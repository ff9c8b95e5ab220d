"""The `loss` component for stock recipes. They choose their chunked path by this class's name."""

import torch
from torch import Tensor
from torchtune.modules import loss as stock

from tt_ext.losses.distill_loss import Logits, in_chunks
from tt_ext.losses.reference import at_least_fp32


class CEWithChunkedOutputLoss(stock.CEWithChunkedOutputLoss):
    """As torchtune's, but 0 for a batch with no labels, and blind to what ignored positions hold."""

    is_plain_cross_entropy = True  # so our recipe replaces it by the fused loss

    def compute_cross_entropy(self, logits: Tensor, labels: Tensor, normalize: bool = True) -> Tensor:
        """The sum over [rows]. torchtune compiles this method, so its shapes do not depend on the labels."""
        kept = at_least_fp32(logits.where((labels != self.ignore_index)[:, None], 0))
        return torch.nn.functional.cross_entropy(
            kept, labels, ignore_index=self.ignore_index, reduction="sum"
        )

    def forward(self, logits: Logits, labels: Tensor) -> Tensor:
        sums = [self.compute_cross_entropy(rows, targets) for rows, targets in in_chunks(labels, logits)]
        return torch.stack(sums).sum() / (labels != self.ignore_index).sum().clamp(min=1)
