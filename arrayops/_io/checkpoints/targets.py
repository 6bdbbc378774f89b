"""Which of compressed-tensors' config groups a module belongs to."""

import re
import warnings

from arrayops._io.checkpoints.parts import Parts
from arrayops._io.checkpoints.settings import Settings

_PATTERN = "re:"
_REPEATED_GROUP = re.compile(r"(?<!\\)\)[*+{]")  # Matching one can take exponential time.
_CHOICE = re.compile(r"(?<!\\)[*+?{(]")  # Each multiplies the ways in which a name may match.
_MOST_CHOICES = 8


class Targets:
    """A target is a module's name, a pattern for it, or its class, and they take precedence in that order."""

    def __init__(self, config_groups: Settings) -> None:
        groups = map(config_groups.section, config_groups.values)
        self._groups = [group for group in groups if group.get("weights")]
        self._named: dict[str, Settings] = {}
        if len(self._groups) > 1:
            for group in self._groups:
                targets = group.get("targets")
                if not isinstance(targets, list) or not all(isinstance(target, str) for target in targets):
                    raise group.unsupported("targets", "a list of strings")
                self._named |= dict.fromkeys(targets, group)
        self._patterns = [
            (_compiled(target, group), group)
            for target, group in sorted(self._named.items(), key=lambda item: item[0])
            if target.startswith(_PATTERN)
        ]

    def group_of(self, parts: Parts) -> Settings:
        if len(self._groups) == 1:
            return self._groups[0]
        name = parts.name
        # A file does not record classes. Only these two have their weights quantized.
        classes = ("Embedding", "Linear") if "embed" in name.rpartition(".")[2] else ("Linear",)
        matches = [
            self._named.get(name),
            *(group for pattern, group in self._patterns if pattern.match(name)),
            *map(self._named.get, classes),
        ]
        if (group := next(filter(None, matches), None)) is None:
            raise parts.refusal("is quantized, but no group in the config's 'config_groups' targets it")
        return group


def _compiled(target: str, group: Settings) -> re.Pattern[str]:
    if _REPEATED_GROUP.search(target):
        raise group.unsupported("targets", "patterns that repeat no parenthesized group")
    if len(_CHOICE.findall(target.replace("(?", "("))) > _MOST_CHOICES:
        raise group.unsupported("targets", f"patterns with at most {_MOST_CHOICES} repeats and groups")
    try:
        with warnings.catch_warnings(action="ignore"):
            return re.compile(target.removeprefix(_PATTERN))
    except (re.error, OverflowError, RecursionError, ValueError):
        raise group.unsupported("targets", "valid patterns") from None
