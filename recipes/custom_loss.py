"""Distil with a loss of your own. Copy this file and change the loss.

python recipes/custom_loss.py [key=value ...]
torchrun --nproc_per_node 2 recipes/custom_loss.py [key=value ...]
"""

import sys

import torch
from torch import Tensor, nn

from tt_ext.api import distill
from tt_ext.errors import UserError


class SkewedKL(nn.Module):
    """KL(teacher || a mixture of the two), which stays bounded where the student gives almost nothing."""

    def __init__(self, skew: float = 0.1) -> None:
        super().__init__()
        self.skew = skew

    def forward(self, student_logits: Tensor, teacher_logits: Tensor, labels: Tensor) -> Tensor:
        """Gets the supervised tokens' logits, as [tokens, vocab_size]. Returns the mean loss per token."""
        teacher = teacher_logits.softmax(-1)
        mixture = self.skew * teacher + (1 - self.skew) * student_logits.softmax(-1)
        return (torch.xlogy(teacher, teacher) - teacher * mixture.clamp(min=1e-30).log()).sum(-1).mean()


if __name__ == "__main__":
    own_loss = ["~kd_loss", "kd_loss=__main__.SkewedKL", "kd_loss.skew=0.1", "output_dir=outputs/custom_loss"]
    try:
        distill("cpu_360M_to_135M", [*own_loss, *sys.argv[1:]])
    except UserError as error:
        sys.exit(f"Error: {error}")
