"""Gives a tool's arguments their types, where a call's syntax writes the string "7" and the number 7 alike."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from tt_ext.data.io.json_rows import nested
from tt_ext.data.samples import BadRow

_TYPE_OF = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
# Data sets such as xLAM and BFCL use Python's names.
_NAMES = {kind.__name__: name for kind, name in _TYPE_OF.items()} | {name: name for name in _TYPE_OF.values()}
_PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}  # as Jinja prints them


class Parameters:
    """A function's `parameters`: a JSON schema, or as in xLAM, a schema for each name."""

    def __init__(self, schema: Any) -> None:
        self._root = schema if isinstance(schema, dict) else {}

    @classmethod
    def of(cls, tools: list[Any], name: str) -> "Parameters":
        function: dict[str, Any] = next((each for each in _functions(tools) if each.get("name") == name), {})
        return cls(function.get("parameters") or function.get("input_schema"))

    def value_of(self, key: str, text: str) -> Any:
        """The text itself, unless it spells a value of another type that the schema allows."""
        schemas = self.schemas_by_key().get(key)
        if schemas is None:
            schemas = [each.get("additionalProperties") for each in self._branches([self._root])]
            if not (schemas := [each for each in schemas if isinstance(each, dict)]):
                return text
        members = [member for branch in self._branches(schemas) for member in _members(branch)]
        if text in members:
            return text
        value, types = _decoded(text), self.types_of(schemas)
        is_number = type(value) in (int, float)
        fits = _type_of(value) in types or (is_number and ({"integer", "number"} & types or value in members))
        return value if (fits or not types) and not isinstance(value, str) else text

    def schemas_by_key(self) -> dict[str, list[Any]]:
        found: dict[str, list[Any]] = {}
        listed = [each["properties"] for each in self._branches([self._root]) if "properties" in each]
        for properties in listed or [self._root]:
            for key, schema in properties.items() if isinstance(properties, dict) else ():
                if isinstance(schema, dict):
                    found.setdefault(key, []).append(schema)
        return found

    def types_of(self, schemas: list[Any]) -> set[str]:
        """Empty if they name none. Where a string is allowed, digits stay one, which keeps a leading zero."""
        types, is_nullable = set(), False
        for branch in self._branches(schemas):
            declared = branch.get("type")
            # Data sets also write "str, optional", "List[int]" and "STRING".
            names = re.findall(r"\w+", re.sub(r"(?<=list|dict)\[.*\]", "", str(declared or "").lower()))
            types |= {_NAMES[name] for name in names if name in _NAMES} | set(map(_type_of, _members(branch)))
            is_nullable |= bool({"null", "none", "optional"} & set(names)) or branch.get("nullable") is True
        types |= {"null"} if types and is_nullable else set()
        return types - {"integer", "number"} if "string" in types else types

    def _branches(self, schemas: list[Any]) -> Iterator[dict[str, Any]]:
        """The schemas, and all that they refer to or combine. Each comes once, so a cycle ends."""
        waiting, seen = list(schemas), set()
        while waiting:
            if isinstance(schema := waiting.pop(), dict) and id(schema) not in seen:
                seen.add(id(schema))
                yield schema
                waiting.append(self._referred_to(schema.get("$ref")))
                for keyword in ("anyOf", "oneOf", "allOf"):
                    waiting += schema[keyword] if isinstance(schema.get(keyword), list) else []

    def _referred_to(self, reference: Any) -> Any:
        """Only a pointer into this schema is followed, never a URL."""
        if not (isinstance(reference, str) and reference.startswith("#")):
            return None
        target: Any = self._root
        for part in reference.split("/")[1:]:
            children = {str(n): x for n, x in enumerate(target)} if isinstance(target, list) else target
            key = part.replace("~1", "/").replace("~0", "~")
            target = children.get(key) if isinstance(children, dict) else None
        return target


def with_plain_types(tools: list[Any]) -> list[dict[str, Any]]:
    """For transformers' `parse_response`, which reads lists of types, but neither `$ref` nor `enum`."""
    plain = []
    for name in (function.get("name") for function in _functions(tools)):
        parameters = Parameters.of(tools, name)
        properties = {
            key: {"type": sorted(parameters.types_of(schemas))}
            for key, schemas in parameters.schemas_by_key().items()
        }
        function = {"name": name, "parameters": {"type": "object", "properties": properties}}
        plain.append({"type": "function", "function": function})
    return plain


def _functions(tools: list[Any]) -> list[Any]:
    functions = [tool.get("function") or tool for tool in tools if isinstance(tool, dict)]
    return [each for each in functions if isinstance(each, dict)]


def _members(schema: dict[str, Any]) -> list[Any]:
    listed = schema["enum"] if isinstance(schema.get("enum"), list) else []
    return [schema["const"]] if "const" in schema else listed


def _type_of(value: Any) -> str:
    return next((name for kind, name in _TYPE_OF.items() if isinstance(value, kind)), "null")


def _decoded(text: str) -> Any:
    """The JSON or Python value that the text spells, or else the text."""
    with suppress(ValueError, RecursionError, BadRow):
        bare = text.strip()
        is_nested = bare.startswith(("[", "{"))
        value = nested(bare, "an argument") if is_nested else json.loads(_PYTHON_CONSTANTS.get(bare, bare))
        json.dumps(value, allow_nan=False)  # It raises for NaN and 1e999, which a row cannot hold.
        return value
    return text
