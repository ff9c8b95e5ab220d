"""Edits Python source at places that are found by name, and leaves every other character as it was."""

import ast
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path


class DoesNotApply(Exception):
    """A fix cannot be applied. The message says what the checkout lacks, or already has."""


class Source:
    """The text of one Python file. Each edit invalidates the AST nodes that were returned before it."""

    def __init__(self, root: Path, name: str) -> None:
        if not (root / name).is_file():
            raise DoesNotApply(f"it has no {name}")
        self.name, self.text = name, (root / name).read_text(encoding="utf-8")

    def definition(self, dotted_name: str) -> ast.stmt:
        """A class or function, such as `Class.method`; `*` is any class."""
        scopes: list[ast.AST] = [ast.parse(self.text)]
        for name in dotted_name.split("."):
            scopes = [
                node
                for scope in scopes
                for node in ast.walk(scope)
                if isinstance(node, ast.ClassDef | ast.FunctionDef)
                and (node.name == name or (name == "*" and isinstance(node, ast.ClassDef)))
            ]
        if len(scopes) != 1 or not isinstance(scopes[0], ast.stmt):
            raise DoesNotApply(f"{self.name} has no single {dotted_name}")
        return scopes[0]

    def find(self, scope: str | None, kind: type[ast.AST], name: str) -> ast.stmt:
        """The first statement of that kind that assigns to, calls, loops over or returns something of that name."""
        root = self.definition(scope) if scope else ast.parse(self.text)
        found = [node for node in ast.walk(root) if isinstance(node, kind) and name in _subjects(node)]
        statements = [node for node in found if isinstance(node, ast.stmt)]
        if not statements:
            raise DoesNotApply(f"{self.name} has no {name} in {scope or 'its body'}")
        return min(statements, key=lambda node: node.lineno)

    def replace(self, node: ast.stmt | ast.expr, new: str | Callable[[str], str]) -> None:
        data = self.text.encode()
        lines = data.splitlines(keepends=True)
        start = sum(map(len, lines[: node.lineno - 1])) + node.col_offset
        end = sum(map(len, lines[: (node.end_lineno or 0) - 1])) + (node.end_col_offset or 0)
        text = new if isinstance(new, str) else new(data[start:end].decode())
        self.text = (data[:start] + text.encode() + data[end:]).decode()

    def insert_before(self, node: ast.stmt, new: str) -> None:
        """Inserts above the statement, and above any comments directly before it."""
        lines, at = self.text.splitlines(keepends=True), node.lineno - 1
        while at and lines[at - 1].lstrip().startswith("#"):
            at -= 1
        lines.insert(at, textwrap.indent(new, " " * node.col_offset) + "\n")
        self.text = "".join(lines)

    def remove(self, node: ast.stmt) -> None:
        lines = self.text.splitlines(keepends=True)
        start, end = node.lineno - 1, node.end_lineno or 0
        if not lines[start - 1].strip() and not lines[end].strip():
            end += 1
        self.text = "".join(lines[:start] + lines[end:])

    def add_import(self, module: str, name: str) -> None:
        """Adds the import in sorted order among the other imports from that package."""
        package = module.partition(".")[0]
        imports = [
            node
            for node in ast.parse(self.text).body
            if isinstance(node, ast.ImportFrom) and (node.module or "").startswith(package)
        ]
        if not imports:
            raise DoesNotApply(f"{self.name} imports nothing from {package}")
        line = f"from {module} import {name}"
        if later := [node for node in imports if (node.module or "") > module]:
            self.insert_before(later[0], line)
        else:
            self.replace(imports[-1], lambda old: f"{old}\n{line}")


def _subjects(node: ast.AST) -> Iterator[str]:
    parts = getattr(node, "targets", None) or [getattr(node, "iter", None) or getattr(node, "value", None)]
    for inner in (inner for part in parts if isinstance(part, ast.AST) for inner in ast.walk(part)):
        if isinstance(inner, ast.Name | ast.Attribute):
            yield inner.id if isinstance(inner, ast.Name) else inner.attr
