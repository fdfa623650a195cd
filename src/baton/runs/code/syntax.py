"""What a Python file means, apart from its comments and formatting, and what it imports."""

import ast
import copy
import functools
import re
import warnings
from collections.abc import Collection, Iterable, Iterator
from importlib.util import resolve_name
from typing import Any

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
# The tests of an `if` whose body does not run when the file is imported.
_NEVER_ON_IMPORT = ("TYPE_CHECKING", "typing.TYPE_CHECKING", "__name__ == '__main__'")
# The names of Lightning's callbacks and loggers end in these words.
_OBSERVER = re.compile(r".*(Callback|Logger|Checkpoint|Monitor|Bar)")

_WRITING_MODE = re.compile(r"[wax][bt+]*")
_SAVES = re.compile(r"save\w*|to_(csv|json|parquet)|FileHandler")

Statements = list[ast.stmt]


@functools.cache
def statements(source: bytes) -> Statements:
    """Return what runs when the file is imported, without docstrings. Callers must not alter it."""
    try:
        with warnings.catch_warnings(action="ignore"):  # importing the file gives the same ones
            tree = ast.parse(source)
    except (SyntaxError, ValueError):  # importing the file will report the error
        return [ast.Expr(ast.Constant(source))]
    body: Statements = _WithoutProse().visit(tree).body
    return body


class _WithoutProse(ast.NodeTransformer):
    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        if isinstance(node.value, ast.Constant):  # a docstring, or `...`
            return None
        return self.generic_visit(node)

    def visit_Pass(self, node: ast.Pass) -> None:
        return None

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        return ast.Constant(node.value)  # without the prefix `u`

    def visit_If(self, node: ast.If) -> ast.AST | Statements:
        self.generic_visit(node)
        if ast.unparse(node.test) in _NEVER_ON_IMPORT:
            return node.orelse
        return node


def meaning(body: Statements) -> str:
    """Return a text that two versions of a file share if they differ only in formatting.

    A formatter also sorts and splits imports, so each run of those is put in one order.
    """
    lines: list[str] = []
    pending_imports: list[str] = []
    for statement in body:
        if isinstance(statement, ast.Import | ast.ImportFrom):
            origin = ast.unparse(statement).partition("import ")[0]
            pending_imports += [f"{origin}import {ast.unparse(each)}" for each in statement.names]
        else:
            lines += [*sorted(pending_imports), ast.unparse(statement)]
            pending_imports = []
    return "\n".join(lines + sorted(pending_imports))


def imported_modules(body: Statements, package: str) -> Iterator[str]:
    """Yield each dotted name that may be imported, in a function too. Some name no module."""
    for node in _nodes(body):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level <= len(package.split(".")):
            if node.level and not package:
                continue
            base = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{alias.name}" for alias in node.names)


def strings(body: Statements) -> set[str]:
    constants = (node.value for node in _nodes(body) if isinstance(node, ast.Constant))
    return {value for value in constants if isinstance(value, str)}


def strings_written_to(body: Statements) -> set[str]:
    """Return the strings that may be part of the path of a file that the code writes."""
    assignments = [node for node in _nodes(body) if isinstance(node, ast.Assign | ast.AnnAssign)]
    parts: list[Any] = [node for node in _nodes(body) if isinstance(node, ast.Call)]
    parts = [part for call in parts for part in _written_path(call)]
    for part in parts:  # which grows by what each name in a path was assigned
        for assignment in assignments:
            targets = getattr(assignment, "targets", None) or [getattr(assignment, "target", None)]
            is_used = {ast.unparse(each) for each in targets if each} & _references(part)
            if is_used and assignment.value and assignment.value not in parts:
                parts.append(assignment.value)
    return strings(parts)


def _written_path(call: ast.Call) -> list[ast.expr]:
    """Return the expressions that hold the path, if the call writes a file."""
    name = getattr(call.func, "attr", None) or getattr(call.func, "id", "")
    if name in ("write_text", "write_bytes"):
        return [call.func]
    if name == "open":
        is_writing = any(_WRITING_MODE.fullmatch(each) for each in strings([ast.Expr(call)]))
        return [call] if is_writing else []
    return list(call.args) if _SAVES.fullmatch(name) else []


def _references(expression: ast.expr) -> set[str]:
    nodes = ast.walk(expression)
    return {ast.unparse(node) for node in nodes if isinstance(node, ast.Name | ast.Attribute)}


def names_used(body: Iterable[ast.stmt]) -> set[str]:
    """Return every word by which the statements may refer to a definition."""
    names = set()
    for node in _nodes(body):
        if isinstance(node, ast.Name):
            names.add(node.id)
        elif isinstance(node, ast.Attribute):
            names.add(node.attr)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            names.add(node.value.rpartition(".")[2])
    return names


def is_observer(statement: ast.stmt) -> bool:
    """Return whether the statement defines a subclass of a callback or of a logger."""
    if not isinstance(statement, ast.ClassDef):
        return False
    return any(_OBSERVER.fullmatch(ast.unparse(base)) for base in statement.bases)


def without_observers(body: Statements, needed: Collection[str]) -> Statements:
    """Drop each callback or logger that is not `needed`, and the imports that only those use."""
    dropped = [each for each in body if is_observer(each) and not _names_bound(each) & {*needed}]
    unused = names_used(dropped) - {*needed}
    kept: Statements = []
    for statement in body:
        if isinstance(statement, ast.Import | ast.ImportFrom):
            aliases = [alias for alias in statement.names if _name_of(alias) not in unused]
            if aliases:
                narrowed = copy.copy(statement)
                narrowed.names = aliases
                kept.append(narrowed)
        elif statement not in dropped:
            kept.append(statement)
    return kept


def reachable(body: Statements, names: Iterable[str]) -> Statements:
    """Return the statements that define `names`, and those that define what these use."""
    wanted = set(names)
    while True:
        found = [statement for statement in body if _names_bound(statement) & wanted]
        more = {node.id for node in _nodes(found) if isinstance(node, ast.Name)} - wanted
        if not more:
            return found
        wanted |= more


def _names_bound(statement: ast.stmt) -> set[str]:
    if isinstance(statement, _DEFINITIONS):
        return {statement.name}
    names = set()
    for node in ast.walk(statement):
        if isinstance(node, ast.alias):
            names.add(_name_of(node))
        elif isinstance(node, _DEFINITIONS):
            names.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
    return names


def _name_of(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


def _nodes(body: Iterable[ast.stmt]) -> Iterator[ast.AST]:
    for statement in body:
        yield from ast.walk(statement)
