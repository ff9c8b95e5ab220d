"""A teacher that runs beside the student."""

import torch
from torchtune.modules import TransformerDecoder

from tt_ext.config.schema import Config
from tt_ext.data.batch import Batch
from tt_ext.distributed.world import World
from tt_ext.losses.objective import HiddenStates
from tt_ext.models.quantize import Scheme
from tt_ext.models.torchtune.architecture import read_architecture
from tt_ext.models.torchtune.causal_lm import Model
from tt_ext.models.torchtune.pretrained import build_pretrained
from tt_ext.models.weights import HFWeights
from tt_ext.teacher.interface import profile_of
from tt_ext.utils.execution_mode import ExecutionMode


def from_pretrained(
    source: str, quantize: Scheme | None = None, revision: str | None = None
) -> TransformerDecoder:
    """As `tt_ext.models.from_pretrained`, but frozen and in eval mode.

    Args:
        source: a folder or a hub id.
        quantize: store the layers' weights as `nf4`, `int8` or `fp8`, a tensor at a time as they load.
        revision: a branch, tag or commit of a hub model.
    """
    weights = HFWeights(source, revision)
    decoder = build_pretrained(read_architecture(weights.folder, source), weights, quantize=quantize)
    return decoder.requires_grad_(False).eval()


class LiveTeacher:
    def __init__(self, config: Config, dtype: torch.dtype) -> None:
        self.body = Model(config, "teacher_model", dtype, frozen=True)
        self.model: Model | None = self.body
        self.profile = profile_of(self.body)

    def load(self, world: World) -> None:
        self.body.load(world, seed=0)

    @torch.no_grad()
    def readout(self, batch: Batch, mode: ExecutionMode) -> HiddenStates:
        return self.body.readout(batch, mode)
