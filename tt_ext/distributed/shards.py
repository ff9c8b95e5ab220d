"""Tensors that FSDP2 may have split by rows among the ranks."""

import math
from collections.abc import Iterable, Iterator

from torch import Tensor
from torch.distributed.tensor import DTensor
from torchao.dtypes.nf4tensor import NF4Tensor

from tt_ext.compat.tune import gather_nf4


def local(tensor: Tensor) -> Tensor:
    """This rank's rows, sharing their memory."""
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def local_rows(tensor: Tensor) -> slice:
    if not isinstance(tensor, DTensor):
        return slice(None)
    mesh = tensor.device_mesh
    each = math.ceil(tensor.shape[0] / mesh.size())
    return slice(mesh.get_local_rank() * each, (mesh.get_local_rank() + 1) * each)


def sharded_like(template: Tensor, rows: Tensor) -> Tensor:
    if not isinstance(template, DTensor):
        return rows
    spec = (template.device_mesh, template.placements)
    whole = DTensor.from_local(rows, *spec, shape=template.shape, stride=template.stride())
    return whole.to(rows.device)  # from_local moves it to the mesh's device, even when FSDP offloads it.


def whole(tensor: Tensor) -> Tensor:
    """All rows, in a plain tensor. Every rank must call it."""
    tensor = tensor.detach()
    if isinstance(tensor, DTensor):
        tensor = tensor.to(tensor.device_mesh.device_type)
        tensor = gather_nf4(tensor) if is_nf4(tensor) else tensor.full_tensor()  # type: ignore[attr-defined]
    return tensor.get_original_weight() if isinstance(tensor, NF4Tensor) else tensor


def is_nf4(tensor: Tensor) -> bool:
    return isinstance(local(tensor), NF4Tensor)


def in_batches(tensors: Iterable[tuple[str, Tensor]], most_bytes: int) -> Iterator[dict[str, Tensor]]:
    """On the CPU and ready to save, so that a writer never holds more than one file's worth."""
    batch: dict[str, Tensor] = {}
    for name, tensor in tensors:
        if batch and tensor.nbytes + sum(held.nbytes for held in batch.values()) > most_bytes:
            yield batch
            batch = {}
        batch[name] = tensor.cpu().contiguous()
    if batch:
        yield batch
