"""From a row in any of the usual layouts to a chat, a text or token ids."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from tt_ext.data.chat.messages import (
    Findings,
    Turn,
    as_list,
    is_blank,
    is_empty,
    is_message,
    is_text_parts,
    normalise_keys,
    quote,
    text_of,
    turn_of,
    turns_of,
)
from tt_ext.data.io.values import Cell, JsonText, from_json, nested
from tt_ext.data.samples import BadRow, Chat, Document, UnknownTeacher, from_token_ids
from tt_ext.errors import UserError, suggest

Row = Mapping[str, Any]

# A layout maps each role, such as `prompt`, to the column that holds it. Earlier layouts take precedence.
_CHATS = ("messages", "conversations", "conversation")
_ANSWERED: list[dict[str, str]] = [
    *({"messages": name} for name in _CHATS),
    {"prompt": "instruction", "completion": "output"},
    {"prompt": "instruction", "completion": "response"},
    {"prompt": "prompt", "completion": "completion"},
    {"prompt": "prompt", "completion": "response"},
    {"prompt": "question", "completion": "answer"},
    {"prompt": "question", "completion": "response"},
    {"prompt": "input", "completion": "output"},
]
_PREFERENCES: list[dict[str, str]] = [
    {"prompt": name, "completion": "chosen"}
    for name in (*_CHATS, "prompt", "instruction", "question", "input")
]
_UNLABELLED = [{"text": "text"}, {"input_ids": "input_ids"}]
_LAYOUTS = [*_ANSWERED, *_PREFERENCES, *_UNLABELLED, {"completion": "chosen"}]
# Rows with no answer. These are tried only where no other layout has any content.
_PROMPTS = [{"prompt": name} for name in ("prompt", "instruction", "question", "input")]

# The default names of the other roles' columns. Of several that a row has, the last is read.
_OPTIONAL = {
    "system": ("system", "system_prompt"),
    "input": ("input", "context"),
    "history": ("history",),
    "tools": ("functions", "tools"),
    "chat_template_kwargs": ("chat_template_kwargs",),
    "label": ("kto_tag", "label"),
    "labels": ("labels",),
    "teacher_prompt": ("teacher_prompt",),
    "teacher_id": ("teacher_id",),
    "reference": ("reward_model.ground_truth", "ground_truth", "reference", "solution", "answer"),
}
COLUMNS = ("messages", "prompt", "completion", "text", "input_ids", *_OPTIONAL)
REFERENCES = _OPTIONAL["reference"]
# A column with one of these names may change what is trained on. A reference and a context beside a chat do not.
RESERVED = {
    "rejected",
    *(name for layout in _LAYOUTS for name in layout.values()),
    *(name for role, names in _OPTIONAL.items() if role not in ("reference", "input") for name in names),
}
# These columns are read under their default names even when `dataset.columns` is set.
_ALWAYS_DETECTED = ("chat_template_kwargs", "label", "teacher_prompt", "teacher_id", "reference")
_SYNONYMS = {
    "conversations": "messages",
    "instruction": "prompt",
    "question": "prompt",
    "output": "completion",
    "answer": "completion",
    "response": "completion",
    "chosen": "completion",
}
_TRUTH = {"0": False, "0.0": False, "1": True, "1.0": True}
_STARTS_NESTED = re.compile(r"""\s*\[?\s*\{\s*["']""")

LABEL_ZERO = (
    "have the label 0, which may be a class, so they are trained on. If 0 marks a bad answer, set "
    "dataset.columns.label=label, which leaves them out."
)
EMPTY_PROMPT = "have an empty prompt, and are trained as answers to nothing. Fill it in, or remove the row."
TWO_PROMPTS = (
    "have a completion that starts with a prompt of its own, which differs from the row's prompt, so both are "
    "kept. Remove one of them."
)
MESSAGES_AS_TEXT = (
    "hold a list of messages inside a string, which is trained as that text. "
    "Store it as a list to train it as a chat."
)


class Parsed(NamedTuple):
    sample: Chat | str | Document | None  # None if the row's `label` is false
    findings: Findings
    is_text_pair: bool = False  # The chat is one prompt and one answer, which may be rendered already.
    is_text_prompt: bool = False  # The same, with no answer.
    teacher_prompt: str | None = None
    teacher_id: str | None = None
    reference: str | None = None  # the right answer to a prompt. It is compared with, and never trained on.


def explicit_columns(columns: Mapping[str, str]) -> dict[str, str]:
    """Validates `dataset.columns`, and replaces synonyms such as `question` by the roles in `COLUMNS`."""
    by_role = {_SYNONYMS.get(role, role): str(column).strip().lower() for role, column in columns.items()}
    for role in by_role:
        if role not in COLUMNS:
            raise UserError(f"Unknown config key 'dataset.columns.{role}'. {suggest(role, COLUMNS)}")
    if "completion" in by_role and not by_role.keys() & {"messages", "text", "input_ids", "prompt"}:
        raise UserError("dataset.columns names a completion, so it must name the prompt too.")
    return by_role


def is_detected(columns: Mapping[str, str] | None) -> bool:
    """Whether each row's layout is detected. It is if `columns` names only roles such as `reference`."""
    return not columns or columns.keys() <= _OPTIONAL.keys()


def is_header(cells: list[str], columns: Mapping[str, str] | None) -> bool:
    names = {cell.strip().lower() for cell in cells}
    return any(
        all(not names.isdisjoint((column, *_parents(column))) for column in layout.values())
        for layout in ([columns] if columns and not is_detected(columns) else _LAYOUTS)
    )


def is_prompt_header(cells: list[str]) -> bool:
    return any(is_header(cells, layout) for layout in _PROMPTS)


def plain_row(value: Any) -> Mapping[str, Any]:
    """A row as a reader gives it, by the names that its source has."""
    if isinstance(value, BadRow):
        raise value
    if isinstance(value, JsonText):
        value = from_json(value, "the row")
    if not isinstance(value, Mapping):
        raise BadRow(f"it is {quote(value)}, but a row must be an object with named columns")
    return value


def parse(value: Any, columns: Mapping[str, str] | None) -> Parsed:
    """Unless `columns` gives the layout, it is detected for each row, so one data set may mix layouts."""
    row = normalise_keys(plain_row(value))
    columns = dict(columns or {})
    opened = {
        parent for path in (*columns.values(), _OPTIONAL["reference"][0]) for parent in _open(row, path)
    }
    if "prompt" in columns and row.get(columns.get("completion", ""), "") is None:
        del columns["completion"]
    for role, column in columns.items():
        if row.get(column) is None and role not in _OPTIONAL:
            raise BadRow(f"it has no value in the column {column!r}. Its columns are: {', '.join(row)}")
    if (named := columns.get("teacher_id", "none")) not in (*row, "none"):
        # A file that `generate` wrote has the usual name. Otherwise a typo would send every row to one teacher.
        if "teacher_id" not in row:
            raise UnknownTeacher(
                f"it has no column {named!r}, which dataset.columns.teacher_id names. Its columns are: "
                f"{', '.join(row)}. Correct that, or give the row that column, which may be empty"
            )
        del columns["teacher_id"]
    layout = columns
    if is_detected(columns):
        layout = _detect({name: cell for name, cell in row.items() if name not in columns.values()}) | columns
    other_columns = {name for name in row.keys() - layout.values() if not is_blank(row[name])}
    optional = _OPTIONAL if is_detected(columns) else _ALWAYS_DETECTED
    layout = {role: name for role in optional for name in _OPTIONAL[role] if name in other_columns} | layout
    # Each step below removes the cells that it reads, so those that remain are the unread ones.
    cells = {
        role: row[name]
        for role, name in layout.items()
        if role not in _OPTIONAL or not is_blank(row.get(name))
    }
    if "label" in columns or layout.get("label") == "kto_tag":
        # Here a number can be no class.
        cells |= {"label": _TRUTH[text]} if (text := str(cells.get("label")).strip()) in _TRUTH else {}
    findings, read = Findings(), set(layout.values())
    if "messages" in cells or "completion" in cells or not cells.keys() & {"text", "input_ids"}:
        parsed = _chat(cells, layout, findings)
    elif "text" in cells:
        parsed = Parsed(text_of(cells.pop("text"), "its text"), findings)
    else:
        lists = (cells.pop("input_ids") or [], cells.pop("labels", None), row.get("attention_mask") or None)
        parsed = Parsed(from_token_ids(*(nested(each, "its token ids") for each in lists)), findings)
        read.add("attention_mask")
    parsed = _with_teacher_and_reference(parsed, cells)
    read -= {layout[role] for role in cells}
    # Of a column that a path leads into, the keys that are not read are named, unless all of it is read.
    read |= {name for name in row if not read.isdisjoint(_parents(name))} | opened if opened else set()
    # pandas writes its index as a column with no name.
    findings.unread_columns += [
        name or "(no name)" for name in row if name not in read and not is_blank(row[name])
    ]
    return parsed


def _parents(path: str) -> list[str]:
    """`a` and `a.b`, for `a.b.c`."""
    return [path[: dot.start()] for dot in re.finditer(r"\.", path)]


def _open(row: dict[str, Any], path: str) -> list[str]:
    """Makes a column of each key or item of the values that a dotted path leads through. Returns their names.

    A column whose own name is the path, as pandas' `json_normalize` writes it, is taken as it is.
    """
    opened = []
    for parent in () if path in row else _parents(path):
        value = row.get(parent)
        if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
            with suppress(BadRow):
                value = nested(value, "a cell")
        if isinstance(value, Mapping | list):
            inner = normalise_keys(dict(enumerate(value)) if isinstance(value, list) else value)
            row |= {name: x for key, x in inner.items() if (name := f"{parent}.{key}") not in row}
            opened.append(parent)
    return opened


def _with_teacher_and_reference(parsed: Parsed, cells: dict[str, Any]) -> Parsed:
    if "teacher_prompt" in cells:
        text = text_of(cells.pop("teacher_prompt"), "its teacher_prompt")
        parsed = parsed._replace(teacher_prompt=text if text.strip() else None)
    if "teacher_id" in cells:
        # A table with empty cells holds the id 1 as 1.0. No teacher's name has a dot.
        name = text_of(cells.pop("teacher_id"), "its teacher_id").strip().removesuffix(".0")
        parsed = parsed._replace(teacher_id=name or None)
    is_prompt = isinstance(parsed.sample, Chat) and parsed.sample.is_prompt
    if is_prompt and "reference" in cells:
        with suppress(BadRow):  # A list or an object is no reference.
            parsed = parsed._replace(reference=text_of(cells["reference"], "its reference"))
            del cells["reference"]
    return parsed


def _detect(row: Row) -> dict[str, str]:
    # Beside `rejected`, a `messages` or `response` column is the prompt or one candidate, not the answer.
    layouts = [*_PREFERENCES, *_LAYOUTS] if not is_blank(row.get("rejected")) else _LAYOUTS
    present = [layout for layout in layouts if row.keys() >= set(layout.values())]
    complete = [layout for layout in present if all(row[name] is not None for name in layout.values())]
    if all(is_blank(row[name]) for layout in complete for name in layout.values()):
        complete += [layout for layout in _PROMPTS if row.get(layout["prompt"]) is not None]
    if complete:
        # A table that mixes layouts has empty cells under the columns of the others.
        return min(complete, key=lambda layout: _emptiness([row[name] for name in layout.values()]))
    if present:
        raise BadRow(f"'{next(name for name in present[0].values() if row[name] is None)}' has no value")
    raise BadRow(
        f"its columns ({', '.join(row)}) match no known layout. Name them, for example "
        "dataset.columns.prompt=MY_QUESTION dataset.columns.completion=MY_ANSWER"
    )


def _emptiness(values: list[Any]) -> tuple[bool, bool]:
    """Sorts layouts whose cells are all filled first, and those whose cells are all empty last."""
    return all(map(is_blank, values)), any(map(is_blank, values))


def _chat(cells: dict[str, Any], layout: Mapping[str, str], findings: Findings) -> Parsed:
    is_text = False
    if "messages" in cells:
        turns = turns_of(cells.pop("messages") or [], findings)
    elif "prompt" not in cells and not isinstance(_decoded(cells["completion"]), list):
        return Parsed(text_of(cells.pop("completion"), "its text"), findings)
    else:
        turns, is_text = _prompt_and_completion(cells, layout.get("prompt") in _CHATS, findings)
    if _is_marked_bad(cells, findings):
        return Parsed(None, Findings())
    opening = turns[:1] if turns and turns[0].message["role"] == "system" else []
    turns = turns[len(opening) :]
    if "system" in cells:
        system = turn_of({"role": "system", "content": cells["system"]}, "its system prompt", findings)
        if opening in ([], [system]):
            opening = [system]
            del cells["system"]
    history = _history(cells, findings)
    turns = [*opening, *history, *turns]
    while turns and turns[-1].message["role"] == "assistant" and is_empty(turns[-1].message):
        turns.pop()
    if not layout.keys() & {"messages", "completion"} and turns and turns[-1].message["role"] == "assistant":
        raise BadRow("its prompt ends with an assistant turn. Give that turn as the completion, or remove it")
    tools = [nested(tool, "its tools") for tool in as_list(nested(cells.pop("tools", []), "its tools") or [])]
    if layout.get("tools") == "functions" or "conversations" in layout.values():
        # ShareGPT and OpenAI's older layout list bare functions. Templates take them as tools.
        tools = [
            {"type": "function", "function": t} if isinstance(t, Mapping) and "name" in t else t
            for t in tools
        ]
    kwargs = nested(cells.pop("chat_template_kwargs", None), "its chat_template_kwargs")
    if kwargs is not None and not isinstance(kwargs, dict):
        raise BadRow(f"its chat_template_kwargs are {quote(kwargs)}, but they must be an object")
    chat = Chat(
        [turn.message for turn in turns], [turn.trained for turn in turns], tools or None, kwargs or None
    )
    is_text = is_text and not history
    return Parsed(chat, findings, is_text and any(chat.trained), is_text and chat.is_prompt)


def _prompt_and_completion(
    cells: dict[str, Any], is_chat_column: bool, findings: Findings
) -> tuple[list[Turn], bool]:
    """The turns of a prompt and its completion, and whether both are plain text."""
    given = cells.pop("prompt", []), cells.pop("completion", [])
    prompt, completion = decoded = [_decoded(value) for value in given]
    if not all(isinstance(value, list) for value in decoded):
        # JSON and Parquet can store real lists, so there a string that looks like one may be meant as text.
        prompt, completion = (
            new if isinstance(old, Cell) else old for old, new in zip(given, decoded, strict=True)
        )
        if [prompt, completion] != decoded and not is_chat_column:
            findings.warnings.append(MESSAGES_AS_TEXT)
    prompt_is_text = not (is_chat_column or _holds_messages(prompt))
    if prompt_is_text:
        parts = [text_of(prompt, "its prompt"), text_of(cells.pop("input", ""), "its input")]
        before = [{"role": "user", "content": "\n\n".join(filter(None, parts))}]
    else:
        before = [turn.message for turn in turns_of(prompt, findings)]
    if _holds_messages(completion):
        after = turns_of(completion, findings)
    else:
        after = [turn_of({"role": "assistant", "content": completion}, "its answer", findings)]
    if is_chat_column and before and before[-1]["role"] == "assistant":
        before.pop()  # `chosen` takes the place of the chat's own last answer.
    # In preference data the completion is often the whole chat, prompt included.
    messages = [turn.message for turn in after]
    starts = range(len(after)) if prompt_is_text else [0, 1] if _starts_with(messages, "system") else [0]
    if (
        before
        and (start := next((n for n in starts if messages[n : n + len(before)] == before), None)) is not None
    ):
        before, after = messages[: start + len(before)], after[start + len(before) :]
    elif prompt_is_text and _starts_with(messages, "system", "user"):
        findings.unread_columns.append("the prompt, where the completion is a whole chat")
        before = []
    elif _starts_with(messages, "system", "user"):
        # The completion may repeat only the end of the prompt, such as its question without the system text.
        repeated = next((n for n in range(len(before), 0, -1) if before[-n:] == messages[:n]), 0)
        after = after[repeated:]
        if not repeated and before and before[-1]["role"] == "user":
            findings.warnings.append(TWO_PROMPTS)
    if prompt_is_text and before and not before[-1]["content"].strip():
        findings.warnings.append(EMPTY_PROMPT)
    is_text = prompt_is_text and not (completion and _holds_messages(completion))
    return [*(Turn(message, False) for message in before), *after], is_text


def _starts_with(messages: list[dict[str, Any]], *roles: str) -> bool:
    return bool(messages) and messages[0]["role"] in roles


def _decoded(value: Any) -> Any:
    """Parses a string that holds messages or text parts. Returns any other value unchanged."""
    if isinstance(value, str) and _STARTS_NESTED.match(value):
        try:
            items = as_list(nested(value, "a cell"))
        except BadRow:
            return value
        has_content = all(is_message(i) and i.keys() & {"content", "value", "tool_calls"} for i in items)
        return items if has_content or (is_text_parts(items) and value.lstrip().startswith("[")) else value
    return value


def _holds_messages(value: Any) -> bool:
    return is_message(value) or (isinstance(value, list) and not is_text_parts(value))


def _history(cells: dict[str, Any], findings: Findings) -> list[Turn]:
    """Alpaca's earlier exchanges. Their answers are trained, as those of any chat are."""
    history = cells.get("history", [])
    if isinstance(history, str) and history.lstrip().startswith("["):
        history = nested(history, "its history")
    if not isinstance(history, list):
        return []  # A `history` column of plain text is not read, and the log says so.
    cells.pop("history", None)
    messages = []
    for item in history:
        if isinstance(item, list) and len(item) == 2:
            messages += [{"role": "user", "content": item[0]}, {"role": "assistant", "content": item[1]}]
        elif is_message(item):
            messages.append(item)
        else:
            raise BadRow(
                f"its history holds {quote(item)}, but it must list [prompt, answer] pairs or messages"
            )
    return turns_of(messages, findings)


def _is_marked_bad(cells: dict[str, Any], findings: Findings) -> bool:
    label = str(cells.get("label")).strip().lower()
    if label in ("true", "false"):
        del cells["label"]
    elif label in ("0", "0.0"):
        findings.warnings.append(LABEL_ZERO)
    return label == "false"
