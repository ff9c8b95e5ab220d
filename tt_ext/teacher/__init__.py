"""The teacher: checked against the student, then run live, quantized or from a cache."""

from tt_ext.models.build import frozen_from_pretrained as from_pretrained
from tt_ext.runtime.lazy_exports import lazy_exports

__getattr__, __dir__ = lazy_exports(__name__, VocabCheckedCheckpointer="tt_ext.stock.checkpointer")
__all__ = ["VocabCheckedCheckpointer", "from_pretrained"]
