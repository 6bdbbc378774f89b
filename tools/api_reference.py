"""Writes docs/api.md from the docstrings: `python tools/api_reference.py`."""

import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from textwrap import dedent
from typing import Any

import arrayops as ao

PAGE = Path(__file__).parents[1] / "docs" / "api.md"


def _signature(name: str, thing: Any) -> str:
    """With no annotations, most of which say only that any library's array will do."""
    if isinstance(thing, property) or (inspect.isclass(thing) and thing not in (ao.Scheme, ao.Spec)):
        return name
    parameters = [p for p in inspect.signature(thing).parameters.values() if p.name != "self"]
    return f"{name}{inspect.Signature([p.replace(annotation=p.empty) for p in parameters])}"


def _markdown(docstring: str) -> str:
    def section(match: re.Match[str]) -> str:
        title, body = match[1], dedent(match[2]).strip()
        if title == "Example":
            return f"```pycon\n{body}\n```\n"
        items = (re.sub(r"\n +", " ", item) for item in re.split(r"\n(?! )", body))
        listed = (re.sub(r"^([\w, ]+):", r"`\1`:", item) for item in items)
        return "" if title == "Invariants" else f"{title}:\n\n" + "".join(f"- {item}\n" for item in listed)

    text = re.sub(r"^(\w[^\n]*):\n((?: {4}[^\n]*\n)+)", section, docstring + "\n", flags=re.MULTILINE)
    return re.sub(r"\n{3,}", "\n\n", text).strip()


def _entries() -> Iterator[str]:
    for name in ao.__all__:
        thing = getattr(ao, name)
        yield f"## {name}\n\n`ao.{_signature(name, thing)}`\n\n{_markdown(inspect.getdoc(thing) or '')}"
        members = vars(thing).items() if thing is ao.QuantizedArray else ()
        if rows := [(key, member) for key, member in members if not key.startswith("_")]:
            lines = ((_signature(key, m), (inspect.getdoc(m) or "").split("\n\n")[0]) for key, m in rows)
            yield "\n".join(f"- `{key}`" + (f": {text}" if text else "") for key, text in lines)


def page() -> str:
    heading = "# API reference\n\nThis page is made from the docstrings by `tools/api_reference.py`."
    return "\n\n".join([heading, *_entries()]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
