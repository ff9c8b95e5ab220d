"""torch's private count of a process group's collectives."""

import torch.distributed as dist


def collectives_started(group: dist.ProcessGroup) -> int:
    """How many collectives this rank has begun in the group. Any thread may ask."""
    try:
        return int(group._get_sequence_number_for_group())  # type: ignore[attr-defined]
    except RuntimeError:  # Not every back end counts.
        return 0
