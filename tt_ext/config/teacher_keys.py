"""The teachers' keys as users write them: `teachers.NAME` in short, prompts in files, and what goes together."""

import dataclasses
import os
import re
from collections import Counter
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from tt_ext.config.blocks import teacher_configs, teacher_key
from tt_ext.config.schema import DEFAULT_TEACHER, Config
from tt_ext.errors import UserError, first_line
from tt_ext.runtime.text_files import detect_encoding, open_text

_LONGEST_FILE = 2**22  # characters, as for a chat
_TEXT_SUFFIX = re.compile(
    r"[^\s.]\.(txt|text|md|markdown|rst|prompt|jinja2?|j2|json|ya?ml|xml)\Z", re.IGNORECASE
)
# One slash is not enough: "/no_think" is a prompt for Qwen3.
_PATH_START = re.compile(r"(\.\.?|~|/[^/\s]+)/|[A-Za-z]:\\")
_BARE_NAME = re.compile(r"[\w.-]+((/[\w.-]+)+|\.[a-z]{2,8})", re.ASCII)  # as prompts/system or prompt.tmpl
_AS_TEXT = "To give the teacher this very text, write it in a file and name that."


def expand(tree: DictConfig) -> None:
    """Makes each entry of `teachers` a block, and drops those that are null."""
    given: Any = OmegaConf.to_container(tree, resolve=False)
    if "teachers" not in given:
        return
    if not isinstance(entries := given["teachers"] or {}, dict):
        raise UserError("teachers must give each teacher a name, as in teachers.math=PATH_OR_HUB_ID")
    for name in map(str, entries):
        if not re.fullmatch(r"[\w-]+", name, re.ASCII) or name == DEFAULT_TEACHER:
            raise UserError(
                f"A teacher cannot be called {name!r}. Use letters, digits, _ and -, and not '{DEFAULT_TEACHER}', "
                "which is the name of the one in `teacher`."
            )
    tree.teachers = {
        str(name): x if isinstance(x, dict) else {"source": x} for name, x in entries.items() if x
    }


def without_removed(values: dict[str, Any]) -> dict[str, Any]:
    """For a resume. Of a teacher that the user has taken out of the file, only the recorded defaults are left."""
    return values | {"teachers": {name: x for name, x in values.get("teachers", {}).items() if "source" in x}}


def check(config: Config) -> None:
    teachers = teacher_configs(config)
    if not teachers:
        _check_needs_no_teacher(config)
    elif not config.has_default_teacher:
        for key in ("teacher_url", "teacher_cache", "teacher_alignment", "teacher_prompt"):
            if getattr(config, key):
                raise UserError(
                    f"{key} is only for `teacher`, which is null. Remove it, and give each teacher that needs it its "
                    f"own, as in {teachers[next(iter(teachers))].key(key.removeprefix('teacher_'))}."
                )
    variables = Counter(one.api_key_variable for one in teachers.values())
    if alike := [name for name, one in teachers.items() if variables[one.api_key_variable] > 1]:
        raise UserError(f"The teachers {' and '.join(alike)} differ only in case, or in - and _. Rename one.")
    folders: dict[Path, str] = {}
    for teacher in (one for one in teachers.values() if one.cache):
        key = teacher.key("cache")
        if config.on_policy.fraction:
            raise UserError(
                f"on_policy needs a live teacher: a {key} cannot hold samples that the student has yet to "
                f"generate. Set {key}=null or on_policy.fraction=0."
            )
        if (first := folders.setdefault(Path(str(teacher.cache)).expanduser().resolve(), key)) != key:
            raise UserError(f"{first} and {key} are the same folder. Give each teacher its own.")
    if config.on_policy.fraction and config.kd_ratio == 0:
        raise UserError("on_policy steps learn only from the teacher, but kd_ratio is 0. Raise kd_ratio.")


def _check_needs_no_teacher(config: Config) -> None:
    needs_teacher = {
        "kd_ratio=0": config.kd_ratio != 0,
        "on_policy.fraction=0": config.on_policy.fraction != 0,
        "teacher_cache=null": config.teacher_cache is not None,
        "teacher_url=null": bool(config.teacher_url),
    }
    if changes := [change for change, is_needed in needs_teacher.items() if is_needed]:
        raise UserError(
            f"teacher is null, so there is nothing to distil from. For plain fine-tuning, add {' '.join(changes)}. "
            "To distil, pass teacher=PATH_OR_HUB_ID, even with a teacher_cache."
        )


def with_prompts_read(config: Config) -> Config:
    """A prompt is its text, or the name of a file that holds it.

    Call it once, on what the user has written. The result holds the text, which is what runs and caches store.
    """
    teachers = {
        name: dataclasses.replace(one, prompt=_prompt(one.prompt, teacher_key(name, "prompt")))
        for name, one in config.teachers.items()
    }
    return dataclasses.replace(
        config, teacher_prompt=_prompt(config.teacher_prompt, "teacher_prompt"), teachers=teachers
    )


def _prompt(value: str | None, key: str) -> str | None:
    if not value or "\n" in value:
        return value
    # `os.path`, because `Path` raises for a long text, and for a "~" that is no user's home.
    path = os.path.expanduser(value)  # noqa: PTH111
    if os.path.isfile(path):  # noqa: PTH113
        return _read(Path(path), key)
    if _is_file_name(value, path):
        raise UserError(
            f"{key} is {value}, but there is no such file, looking from {Path.cwd()}. Check the path. {_AS_TEXT}"
        )
    return value


def _is_file_name(name: str, path: str) -> bool:
    has_folder = bool(_PATH_START.match(name)) or os.path.isdir(path.rpartition("/")[0])  # noqa: PTH112
    has_suffix = bool(_TEXT_SUFFIX.search(name))
    says_prompt = "prompt" in name.lower() and name.count(" ") <= 1
    # With spaces it is more likely a sentence, such as "Follow the style of notes.md".
    if " " in name:
        return has_suffix and (has_folder or says_prompt)
    return has_folder or has_suffix or (says_prompt and bool(_BARE_NAME.fullmatch(name)))


def _read(path: Path, key: str) -> str:
    try:
        with open_text(path, detect_encoding(path)) as file:
            text = file.read(_LONGEST_FILE + 1)
    except (OSError, UnicodeError, EOFError) as error:
        raise UserError(f"Cannot read {key} from {path}: {first_line(error)}.") from error
    if len(text) > _LONGEST_FILE:
        raise UserError(f"{key} is {path}, which has over {_LONGEST_FILE:,} characters. Shorten it.")
    if not text.strip() or "\0" in text:
        raise UserError(f"{key} is {path}, which holds no text. Write the prompt in it, or remove the key.")
    return text.rstrip("\n")  # An editor ends the last line.
