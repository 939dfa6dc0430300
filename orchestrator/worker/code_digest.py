"""Digests of a loaded environment's own code. Comments, docstrings and layout are no part of them."""

import ast
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from hashlib import blake2b
from importlib.machinery import PathFinder
from pathlib import Path
from types import CodeType, FunctionType, MethodType
from typing import Any

from orchestrator.protocol import env_ids
from orchestrator.worker.envs import handed_over

_OURS = ("contracts", "orchestrator", "inflight_rl", "inflight_common", "__main__")
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))
_DEEPEST = 10  # references between an environment and its functions
_WIDEST = 64  # a longer collection is data


def code_digests(env: object, env_id: str) -> dict[str, str]:
    """By module: the loader's package, and whatever else is loaded from outside the installed packages."""
    loader = env_ids.locate(env_id).module
    package = loader if loader.partition(".")[0] in _OURS else loader.partition(".")[0]
    pending = {
        name: Path(file)
        for name, module in list(sys.modules.items())
        if isinstance(file := getattr(module, "__dict__", {}).get("__file__"), str)
        and (f"{name}.".startswith(f"{package}.") or _is_users(name, Path(file)))
    }
    digests: dict[str, str] = {}
    while pending:
        name, path = pending.popitem()
        with suppress(OSError, SyntaxError, ValueError):  # it has no source
            tree = ast.parse(path.read_bytes())
            digests[name] = _digest(_without_docstrings(tree))
            pending |= {late: file for late, file in _imported_later(tree) if late not in digests}
    if env_id == handed_over.ID:
        digests["__main__"] = _digest(repr(sorted(_functions_without_file(env))))
    return dict(sorted(digests.items()))


def _digest(text: str) -> str:
    return blake2b(ascii(text).encode(), digest_size=4).hexdigest()


def _is_users(name: str, path: Path) -> bool:
    if name.partition(".")[0] in _OURS or name in ("sitecustomize", "usercustomize", "__mp_main__"):
        return False
    installed = {"site-packages", "dist-packages"}.intersection(path.parts) or path.is_relative_to(_STANDARD_LIBRARY)
    return path.suffix == ".py" and not installed


def _without_docstrings(tree: ast.Module) -> str:
    for node in ast.walk(tree):
        holds_one = isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef)
        if holds_one and ast.get_docstring(node) is not None:  # type: ignore[arg-type]
            del node.body[0]  # type: ignore[attr-defined]
    return ast.unparse(tree)


def _imported_later(tree: ast.Module) -> Iterator[tuple[str, Path]]:
    """The user's top-level modules that a function imports only once it runs."""
    for node in ast.walk(tree):
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        if isinstance(node, ast.ImportFrom) and node.module and not node.level:
            names = [node.module]
        for name in {name.partition(".")[0] for name in names}.difference(sys.modules):
            if (spec := PathFinder.find_spec(name)) and spec.origin and _is_users(name, Path(spec.origin)):
                yield name, Path(spec.origin)


def _functions_without_file(env: object) -> Iterator[str]:
    """Those of a script or a notebook, which came pickled. Each stands with the plain values that it refers to."""
    seen, level = set[int](), [env]
    for _ in range(_DEEPEST):
        level = [each for each in level if id(each) not in seen and not seen.add(id(each))]  # type: ignore[func-returns-value]
        for function in level:
            if isinstance(function, FunctionType) and function.__module__ == "__main__":
                values = [each for each in _referents(function) if isinstance(each, str | int | float)]
                yield repr([_instructions(function.__code__), values])
        level = [inner for each in level for inner in _referents(each)]


def _referents(value: Any) -> list[Any]:
    if isinstance(value, FunctionType):
        found = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # an empty one
                found.append(cell.cell_contents)
        names = _names(value.__code__) if value.__module__ == "__main__" else []
        return found + [value.__globals__[name] for name in names if name in value.__globals__]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, list | tuple | dict):
        return list(value.values() if isinstance(value, dict) else value) if len(value) <= _WIDEST else []
    if isinstance(value, type):
        return [*vars(value).values(), *value.__bases__] if value.__module__ == "__main__" else []
    is_module = isinstance(value, type(sys))
    return [] if is_module else [type(value), *getattr(value, "__dict__", {}).values()]


def _names(code: CodeType) -> list[str]:
    return [*code.co_names, *(name for each in code.co_consts if isinstance(each, CodeType) for name in _names(each))]


def _instructions(code: Any) -> object:
    if isinstance(code, CodeType):
        return code.co_code, code.co_names, [_instructions(each) for each in code.co_consts]
    return sorted(map(repr, code)) if isinstance(code, frozenset) else code
