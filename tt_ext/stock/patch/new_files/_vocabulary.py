import json
from pathlib import Path
from typing import Optional


def _read(folder: str, name: str) -> dict:
    file = Path(folder) / name
    return json.loads(file.read_text(encoding="utf-8")) if file.is_file() else {}


def _ordinary_tokens(folder: str) -> Optional[dict[str, int]]:
    tokenizer = _read(folder, "tokenizer.json")
    tokens = tokenizer.get("model", {}).get("vocab") or _read(folder, "vocab.json")
    if not tokens or not isinstance(tokens, dict):
        return None
    added = {token["content"] for token in tokenizer.get("added_tokens", ())}
    return {token: index for token, index in tokens.items() if token not in added}


def check_teacher_vocabulary(student_dir: str, teacher_dir: str) -> None:
    """
    Check that token ids mean the same to a teacher as to its student, as far as
    the config and tokenizer files in their folders show.

    Args:
        student_dir (str): the student's checkpoint folder.
        teacher_dir (str): the teacher's checkpoint folder.

    Raises:
        ValueError: If the output sizes differ, or the ids of ordinary tokens do.
    """
    folders = (student_dir, teacher_dir)
    sizes = [_read(folder, "config.json").get("vocab_size") for folder in folders]
    if all(sizes) and sizes[0] != sizes[1]:
        raise ValueError(
            f"The student in {student_dir} has a vocabulary of {sizes[0]}, but the "
            f"teacher in {teacher_dir} has {sizes[1]}. Use models of equal vocab_size."
        )
    student, teacher = map(_ordinary_tokens, folders)
    if student and teacher and student != teacher:
        differing = sorted({token for token, _ in student.items() ^ teacher.items()})
        raise ValueError(
            f"{student_dir} and {teacher_dir} differ in {len(differing)} tokens of "
            f"their vocabulary, such as {differing[:5]}. Use models with one tokenizer."
        )
