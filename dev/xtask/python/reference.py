"""Prints `docs/python-api.md`, from the signatures and docstrings of the imported package."""

import inspect
from collections.abc import Iterator
from typing import Any

import ray_ascend

HEAD = """# Python reference

This page is made from the package's docstrings. [Use it from Python](from-python.md) is the guide.
"""


def signature(function: Any) -> str:
    """Without annotations, or the parameters that only the package gives."""
    shown = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name not in ("self", "outline")
    ]
    return str(inspect.Signature(shown))


def entry(title: str, item: Any) -> str:
    if not item.__doc__:
        raise SystemExit(f"{title} has no docstring")
    return f"{title}\n\n{inspect.cleandoc(item.__doc__)}\n"


def entries_of_class(name: str, item: Any) -> Iterator[str]:
    yield entry(f"## {name}", item)
    if name != "RustRef":  # Only calls make one.
        title, constructor = f"### `{name}{signature(item)}`", vars(item).get("__init__")
        yield entry(title, constructor) if constructor and constructor.__doc__ else f"{title}\n"
    for member in (one for one in vars(item) if not one.startswith("_")):
        found = getattr(item, member)
        parameters = signature(found) if callable(found) else ""
        yield entry(f"### `{name}.{member}{parameters}`", found)


def entries() -> Iterator[str]:
    items = {name: getattr(ray_ascend, name) for name in ray_ascend.__all__ if name[0] != "_"}
    classes = {name: item for name, item in items.items() if inspect.isclass(item)}
    errors = {name: item for name, item in classes.items() if issubclass(item, Exception)}
    yield HEAD
    yield "## Functions\n"
    for name, item in items.items():
        if name not in classes:
            yield entry(f"### `{name}{signature(item)}`", item)
    for name, item in classes.items():
        if name not in errors:
            yield from entries_of_class(name, item)
    yield "## Errors\n\n| Class | Bases | Meaning |\n|---|---|---|"
    for name, item in errors.items():
        bases = ", ".join(f"`{base.__name__}`" for base in item.__bases__)
        yield f"| `{name}` | {bases} | {item.__doc__} |"


if __name__ == "__main__":
    print("\n".join(entries()))
