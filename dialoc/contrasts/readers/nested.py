"""Columns named by dotted paths into nested JSON."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from os.path import commonprefix
from string import ascii_lowercase
from typing import Any

from dialoc.contrasts.readers.names import column_key

_LISTED_PATHS, _SEARCHED_ITEMS = 40, 200


@dataclass(frozen=True, slots=True)
class Reached:
    position: tuple[int, ...]  # its index in each list on the way
    value: Any  # None where the path breaks off
    beside: dict[str, Any]  # the other fields of the records that hold it


def _step(record: dict[str, Any], steps: Sequence[str]) -> tuple[str, Sequence[str]] | None:
    """The key that the path goes on by, and the steps that are left. A key may itself hold dots."""
    heads = {".".join(steps[:count]): steps[count:] for count in range(len(steps), 0, -1)}
    for head, rest in heads.items():
        if head in record:
            return head, rest
    loosely = {column_key(key): key for key in record}
    return next(
        ((loosely[column_key(head)], rest) for head, rest in heads.items() if column_key(head) in loosely), None
    )


def follow(
    node: Any, steps: Sequence[str], position: tuple[int, ...] = (), beside: dict[str, Any] | None = None
) -> Iterator[Reached]:
    """Every value at the path. A list on the way gives each of its items, unless a number picks one, from 0."""
    beside = beside or {}
    if isinstance(node, list) and steps and steps[0].isdecimal():
        picked = node[int(steps[0])] if int(steps[0]) < len(node) else None
        yield from follow(picked, steps[1:], position, beside)
    elif isinstance(node, list):
        # All items inherit these, so an id among them is no item's own.
        outer = {key: value for key, value in beside.items() if not isinstance(value, list | dict)}
        outer = {"outer_id" if column_key(key) == "id" else key: value for key, value in outer.items()}
        for number, item in enumerate(node):
            yield from follow(item, steps, (*position, number), outer)
    elif not steps:
        yield Reached(position, "" if node is None else node, beside)
    elif isinstance(node, dict) and (step := _step(node, steps)):
        key, rest = step
        # Above the first list, fields describe the file and not a row.
        others = {other: value for other, value in node.items() if other != key} if position else {}
        # An inner field hides an outer one of its name, but an inner branch must not.
        others = {other: value for other, value in others.items() if not (other in beside and isinstance(value, dict))}
        if isinstance(node[key], list) and not rest:  # a list for each column
            yield from _parallel(node, key, position, beside | others)
        else:
            yield from follow(node[key], rest, position, beside | others)
    else:
        yield Reached(position, None, beside)


def _parallel(node: dict[str, Any], key: str, position: tuple[int, ...], beside: dict[str, Any]) -> Iterator[Reached]:
    """The items of one list, each with those that stand at its place in the equally long lists beside it."""
    lists = {name: items for name, items in node.items() if isinstance(items, list) and len(items) == len(node[key])}
    for reached in follow(node[key], (), position, beside):
        number = reached.position[len(position)]
        others = {name: items[number] for name, items in lists.items() if name != key}
        yield Reached(reached.position, reached.value, reached.beside | others)


def other_fields(sides: Sequence[Sequence[Reached]], paths: Sequence[str]) -> list[dict[str, Any]]:
    """Each row's other fields. One that ever differs between the sides is kept for each, as NAME_a and NAME_b."""
    on_the_way = {column_key(step) for path in paths for step in path.split(".")}
    rows = [[reached.beside for reached in row] for row in zip(*sides, strict=True)]
    texts = {column_key(name) for path in paths for name in (path, path.rpartition(".")[2])}
    keys = {key: column_key(key) for key in {key for row in rows for fields in row for key in fields}}

    def is_other(key: str, value: Any) -> bool:
        """Not one of the texts, nor a branch that leads to one."""
        return keys[key] not in (on_the_way if isinstance(value, list | dict) else texts)

    rows = [[{key: value for key, value in fields.items() if is_other(key, value)} for fields in row] for row in rows]
    differing = {
        key for row in rows for fields in row for key, value in fields.items() if row[0].get(key, value) != value
    }
    return [
        {
            f"{key}_{letter}" if key in differing else key: value
            for letter, fields in zip(ascii_lowercase, row, strict=False)
            for key, value in fields.items()
        }
        for row in rows
    ]


def short_names(paths: Sequence[str]) -> list[str]:
    """What sets each path apart: `original` and `aave`, of `all.original.prompt` and `all.aave.prompt`."""
    steps: list[Any] = [path.split(".") for path in paths]
    before, after = len(commonprefix(steps)), len(commonprefix([route[::-1] for route in steps]))
    return [".".join(route[before : len(route) - after]) or path for route, path in zip(steps, paths, strict=True)]


def _paths(node: Any, path: str) -> Iterator[str]:
    if isinstance(node, str):
        yield path
    elif isinstance(node, list):
        for item in node[:_SEARCHED_ITEMS]:
            yield from _paths(item, path)
    elif isinstance(node, dict):
        for key, value in islice(node.items(), _SEARCHED_ITEMS):
            yield from _paths(value, f"{path}.{key}" if path else key)


def paths_to_text(document: Any) -> list[str]:
    paths = list(filter(None, dict.fromkeys(_paths(document, ""))))
    return paths[:_LISTED_PATHS] + [f"and {len(paths) - _LISTED_PATHS} more"] * (len(paths) > _LISTED_PATHS)
