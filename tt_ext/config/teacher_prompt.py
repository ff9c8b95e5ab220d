"""`teacher_prompt` is the prompt's text, or the name of a file that holds it."""

import dataclasses
import os
import re
from pathlib import Path

from tt_ext.config.schema import Config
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


def with_teacher_prompt_read(config: Config) -> Config:
    """Call it once, on what the user has written. The result holds the text, which is what runs and caches store."""
    name = config.teacher_prompt
    if not name or "\n" in name:
        return config
    # `os.path`, because `Path` raises for a long text, and for a "~" that is no user's home.
    path = os.path.expanduser(name)  # noqa: PTH111
    if os.path.isfile(path):  # noqa: PTH113
        return dataclasses.replace(config, teacher_prompt=_read(Path(path)))
    if _is_file_name(name, path):
        raise UserError(
            f"teacher_prompt is {name}, but there is no such file, looking from {Path.cwd()}. "
            f"Check the path. {_AS_TEXT}"
        )
    return config


def _is_file_name(name: str, path: str) -> bool:
    has_folder = bool(_PATH_START.match(name)) or os.path.isdir(path.rpartition("/")[0])  # noqa: PTH112
    has_suffix = bool(_TEXT_SUFFIX.search(name))
    says_prompt = "prompt" in name.lower() and name.count(" ") <= 1
    # With spaces it is more likely a sentence, such as "Follow the style of notes.md".
    if " " in name:
        return has_suffix and (has_folder or says_prompt)
    return has_folder or has_suffix or (says_prompt and bool(_BARE_NAME.fullmatch(name)))


def _read(path: Path) -> str:
    try:
        with open_text(path, detect_encoding(path)) as file:
            text = file.read(_LONGEST_FILE + 1)
    except (OSError, UnicodeError, EOFError) as error:
        raise UserError(f"Cannot read teacher_prompt from {path}: {first_line(error)}.") from error
    if len(text) > _LONGEST_FILE:
        raise UserError(f"teacher_prompt is {path}, which has over {_LONGEST_FILE:,} characters. Shorten it.")
    if not text.strip() or "\0" in text:
        raise UserError(
            f"teacher_prompt is {path}, which holds no text. Write the prompt in it, or remove the key."
        )
    return text.rstrip("\n")  # An editor ends the last line.
