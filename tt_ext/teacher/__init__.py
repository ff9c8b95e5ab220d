"""The teacher: checked against the student, then run live, quantized or from a cache."""

from tt_ext.teacher.checkpointer import VocabCheckedCheckpointer
from tt_ext.teacher.live import from_pretrained

__all__ = ["VocabCheckedCheckpointer", "from_pretrained"]
