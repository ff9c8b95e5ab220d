"""Stochastic rounding of the sampler's merged weights, as one compiled kernel in place of dozens for each weight."""

from collections.abc import Callable

import torch
from torch import Tensor

from tt_ext.errors import first_line
from tt_ext.models import parallelize
from tt_ext.models.rounding import dithered, round_stochastically, seed_of
from tt_ext.runtime.logging import logger


class CompiledRounding:
    """Its first result must equal that of `round_stochastically`. After any failure it warns once, and calls that."""

    def __init__(self) -> None:
        self.failure: str | None = None
        self._compiled: Callable[..., Tensor] | None = None

    def __call__(self, values: Tensor, dtype: torch.dtype, name: str) -> Tensor:
        if self.failure is not None or dtype == torch.float32:
            return round_stochastically(values, dtype, name)
        # As a tensor, since the compiler would make a number a constant.
        seed = torch.tensor(seed_of(name), dtype=torch.int32).to(values.device, non_blocking=True)
        try:
            compiled = self._compiled or parallelize.compiled(_rounded)
            found = compiled(values.flatten().detach(), dtype, seed).view(values.shape)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Dynamo, Inductor and Triton each have errors of their own.
            self.failure = f"compiling it failed ({first_line(error)})"
        else:
            if self._compiled is not None or _same_bits(found, round_stochastically(values, dtype, name)):
                self._compiled = compiled
                return found
            self.failure = "compiled, it gave other values"
        logger.warning(
            f"the sampler rounds its merged weights eagerly, because {self.failure}. That is exact, but slower."
        )
        return round_stochastically(values, dtype, name)


def _rounded(flat: Tensor, dtype: torch.dtype, seed: Tensor) -> Tensor:
    return dithered(flat, dtype, seed).to(dtype)


def _same_bits(found: Tensor, expected: Tensor) -> bool:
    return bool(((found == expected) | (found.isnan() & expected.isnan())).all())
