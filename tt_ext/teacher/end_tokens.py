"""What the loss does where the student and the teacher end a turn with different tokens."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from tt_ext.data.chat.tokenizer import HFTokenizer, configured_eos_ids
from tt_ext.losses.objective import AnyEndToken, HiddenStates, LabelledEnds, TeacherOutput, TopK


@dataclass(frozen=True)
class EndTokens:
    """An incident stores these fields, since a replay has no tokenizer."""

    own: list[int] = field(default_factory=list)  # on which the student ends an answer
    others: list[int] = field(default_factory=list)  # on which only the teacher does
    unknown: int | None = None  # the student's end of a turn, if one of the two has never learned it

    @classmethod
    def of(cls, student: HFTokenizer, teacher: Path, vocab_size: int, is_swapped: bool) -> "EndTokens":
        """`is_swapped` says that the teacher's own end of a turn takes the place of the student's."""
        own, others = (
            {n for n in ids if n < vocab_size and n != student.call_end_id}
            for ids in (student.stop_tokens, configured_eos_ids(teacher))
        )
        end = student.end_of_turn_id
        is_unknown = others and end in own - others and not is_swapped
        return cls(sorted(own), sorted(others - own), end if is_unknown else None)

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> "EndTokens":
        own, others, unknown = record["own"], record["others"], record["unknown"]
        return cls(list(map(int, own)), list(map(int, others)), None if unknown is None else int(unknown))

    @property
    def ids(self) -> list[int]:
        return self.own + self.others + ([] if self.unknown is None else [self.unknown])

    def on_samples(self, output: TeacherOutput, temperature: float) -> TeacherOutput:
        """Reverse KL would push a student away from its own end token, and so teach it not to stop."""
        if not self.own or len(self.own + self.others) < 2 or not isinstance(output, HiddenStates | TopK):
            return output
        return AnyEndToken(output, self.own, self.others, temperature)

    def on_answers(self, output: TeacherOutput, targets: Tensor, temperature: float) -> TeacherOutput:
        """A teacher that never ends a turn as the student does would teach it not to stop."""
        if self.unknown is None or not isinstance(output, HiddenStates | TopK):
            return output
        return LabelledEnds(output, self.unknown, targets, temperature)
