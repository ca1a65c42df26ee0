"""The study that `dialoc study --contrast FILE` stands for, as the text of a study file."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w

from dialoc import files
from dialoc.contrasts import Contrast, Corpus
from dialoc.contrasts.cells import field_names
from dialoc.contrasts.labels import answer_column, labels_in
from dialoc.contrasts.matching import as_number
from dialoc.contrasts.readers.names import column_key
from dialoc.contrasts.templates import escaped
from dialoc.errors import DialocError
from dialoc.registry import analyses
from dialoc.results.sides import Sides
from dialoc.running.study_file import FORMAT_VERSION

FOLLOWS = "follows cue"
_CUES = 2  # in every step, and on the same pairs, so that all come to one verdict
# Roughly each step's time beside the gap's. It serves only to say how long is left.
EFFORTS = {"gap": 1.0, "replies": 0.4, "task": 0.3, "probes": 0.3, "sae": 4, "patching": 0.4, "circuit": 0.6}
EFFORTS |= {"route": 1.2, "steering": 1, "remedies": 15}
_PER_HALF = 20
_TOKENS, _FEWEST_PAIRS, _MOST_PAIRS = 2000, 60, 200
_MOST_CHOICES, _LIKE_A_CHOICE = 10, re.compile(r"choice|option|ending|answer.*\d", re.IGNORECASE)
_HEADER = "# Written by dialoc study, with the checksum "


@dataclass(frozen=True, kw_only=True)
class Wishes:
    contrast: Sequence[str]
    model: Sequence[str]
    out: Path
    limit: int | None = None
    sample: int | None = None
    chat: bool = False
    answer: str | None = None
    choices: Sequence[str] = ()
    template: Sequence[str] = ()
    label_base: int | None = None
    shots: int = 0
    by: str | None = None
    corpus: str | None = None
    varieties: Sequence[str] = ()
    sae: bool = False
    remedies: bool = False
    fine_tune: bool = False


def _tokens(text: str) -> float:
    """A guess, for a model that knows English best. No tokenizer is asked, so that all models get the same pairs."""
    plain = len(text.encode("ascii", "ignore"))
    return plain / 4 + 0.8 * (len(text.encode(errors="replace")) - plain)


def _affordable(contrast: Contrast) -> tuple[int, int]:
    """How many pairs to take, and the most characters in a sentence. Long ones go before the pairs get too few."""
    usable = [pair for pair in contrast if not pair.defect]
    sizes = sorted((max(len(pair.text_a), len(pair.text_b)), _tokens(pair.text_b)) for pair in usable)
    means = np.cumsum([tokens for _, tokens in sizes]) / np.arange(1, len(sizes) + 1)
    fitting = np.flatnonzero(means <= _TOKENS / _FEWEST_PAIRS)
    last = min(len(sizes) - 1, max(_FEWEST_PAIRS - 1, *fitting[-1:], 0))
    return min(_MOST_PAIRS, max(_FEWEST_PAIRS, 10 * round(_TOKENS / means[last] / 10))), sizes[last][0]


def _sizes(wishes: Wishes, contrasts: Sequence[Contrast]) -> tuple[int, int | None]:
    """`sample` and `longest`. A sample that was asked for is drawn from all pairs."""
    if wishes.sample:
        return wishes.sample, None
    samples, lengths = zip(*map(_affordable, contrasts), strict=True)
    is_cut = any(
        max(len(pair.text_a), len(pair.text_b)) > max(lengths)
        for whole in contrasts
        for pair in whole
        if not pair.defect
    )
    return min(samples), max(lengths) if is_cut else None


def _choices_in(contrast: Contrast, column: str) -> list[str]:
    """The rows' own, in columns such as choice1 and choice2; or else the answers, if few are distinct."""
    for stem in ("choice", "option"):
        if len(names := field_names(contrast, [f"{{{stem}{number}}}" for number in range(_MOST_CHOICES + 1)])) >= 2:
            return [f"{{{name}}}" for name in names]
    labels = sorted(answer for both in labels_in(contrast, column).values() for answer in both)
    distinct = {as_number(label) or label.casefold(): label for label in labels}.values()
    others = {name for pair in contrast for name in pair.columns if not column_key(name).startswith(column_key(column))}
    if all(map(str.isdigit, distinct)) and (unused := sorted(filter(_LIKE_A_CHOICE.search, others))):
        raise DialocError(
            f"In {contrast.name}, {column} may number the choices in {', '.join(unused)}. "
            'Give the choices with --choices, each as "{COLUMN}" or as its text.'
        )
    in_order = sorted(distinct, key=lambda answer: (len(answer) * answer.isdigit(), answer))
    return [escaped(answer, is_template=False) for answer in in_order] if 2 <= len(distinct) <= _MOST_CHOICES else []


def _tasks(wishes: Wishes, contrasts: Sequence[Contrast]) -> list[dict[str, Any]]:
    """One for each file that has answers."""
    tasks = []
    for name, contrast in zip(wishes.contrast, contrasts, strict=True):
        column = wishes.answer or answer_column(contrast)
        choices = list(wishes.choices) or (_choices_in(contrast, column) if column else [])
        question = {"answer": column, "choices": choices, "template": list(wishes.template), "shots": wishes.shots}
        if column or choices:
            tasks.append({"contrast": name} | {key: value for key, value in question.items() if value})
            tasks[-1] |= {} if wishes.label_base is None else {"label_base": wishes.label_base}
    if (wishes.template or wishes.shots or wishes.label_base is not None) and not tasks:
        raise DialocError(
            "--template, --shots and --label-base need a task: answers in the file, or --answer, or --choices."
        )
    return tasks


def study_for(wishes: Wishes, contrasts: Sequence[Contrast]) -> dict[str, Any]:
    """The tables stand in the order of the questions."""
    sample, longest = _sizes(wishes, contrasts)
    titles = [Sides.of(each.name, (each[0].lang_a, each[0].lang_b)).title for each in contrasts]
    is_quick = not wishes.sample  # who names a sample wants all of it used
    few = {"per_half": _PER_HALF} if is_quick else {}
    strengths, replies = ([1.0], {"samples": 48, "max_new_tokens": 8, "drift": 0}) if is_quick else ([1.0, 2.0], {})
    crossed = {"corpus": wishes.corpus, "varieties": list(wishes.varieties)}
    study: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "title": f"{'; '.join(dict.fromkeys(titles))}, in {' and '.join(Path(name).name for name in wishes.model)}",
        "out": str(wishes.out),
        "model": list(wishes.model),
        "contrast": list(wishes.contrast),
        "sample": sample,
        "longest": longest,
        "limit": wishes.limit,
        "chat": wishes.chat,
        "by": wishes.by,
        "gap": {"cues": _CUES} | (crossed if wishes.corpus else {}),
        "replies": {"cues": _CUES} | replies,
        "task": _tasks(wishes, contrasts),
        "probes": {},
        "sae": {} if wishes.sae else None,
        "patching": [
            {"needs": FOLLOWS, "at": "cue", "cues": _CUES},
            {"unless": FOLLOWS, "sample": min(sample, _FEWEST_PAIRS)},
        ],
        "circuit": {"needs": FOLLOWS, "component": "head", "cues": _CUES, "top": 8} | few,
        "route": {"needs": FOLLOWS, "cues": _CUES, "no_learn": is_quick} | few,
        "steering": {"needs": FOLLOWS, "cues": _CUES, "strengths": strengths, "no_erase": True, "max_new_tokens": 12},
        "remedies": {"sample": max(sample, _MOST_PAIRS)} if wishes.remedies else None,
        "decoupling": [
            {"corpus": name, "penalty_share": [0.01, 0.1, 1.0]} for name in wishes.contrast if wishes.fine_tune
        ],
    }
    return {key: value for key, value in study.items() if value or value == {}}


def contrast_files(corpus: Corpus, out: Path) -> dict[str, Contrast]:
    """By file, the dominant variety against each other. They are named as the gap names them."""
    folder = out / "contrasts" / corpus.digest()[:8]  # so that an edited corpus never meets the older files
    twos = corpus.every_two()
    return {str(folder / f"{each.name}.jsonl"): each for (first, _), each in twos.items() if first == corpus.dominant}


def _as_toml(study: dict[str, Any]) -> str:
    """Table by table: written whole, short tables would move to the top, and their order matters."""
    parts = [tomli_w.dumps({key: value for key, value in study.items() if key not in analyses()})]
    for name in [key for key in study if key in analyses()]:
        is_repeated = isinstance(study[name], list)
        header = f"[[{name}]]" if is_repeated else f"[{name}]"
        parts += [f"{header}\n{tomli_w.dumps(table)}" for table in (study[name] if is_repeated else [study[name]])]
    return "\n".join(parts)


def write_study(study: dict[str, Any], path: Path) -> None:
    """A file that dialoc did not write, or that was edited since, is the user's."""
    if path.exists():
        header, _, body = files.read_text(path).partition("\n")
        if header != _HEADER + files.digest(body)[:12]:
            raise DialocError(
                f"{path} was edited, so it is not replaced. Run it with `dialoc study {path}`, or move it."
            )
    body = _as_toml(study)
    files.write_bytes(path, f"{_HEADER}{files.digest(body)[:12]}\n{body}".encode())
