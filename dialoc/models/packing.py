"""Lays texts out in passes and rows, so that a beginning which they share is run once and few slots are padding."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from os.path import commonprefix
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor
from torch.nn.functional import pad

from dialoc.models.layout import Batch, Layout, Sentence, Sight

_ROW_WIDTHS = range(48, 400, 24)  # that are tried
_BUNDLE_SLOTS = 96  # wider bundles would fill the rows less evenly
_BUNDLE_FORKS = 256  # past this, attention among the forks costs more than running their text again
_FEW_BUNDLES, _MOST_TRADES = 256, 32  # so that trading bundles between rows stays quick, also in a large pass

_ByBundle: TypeAlias = Int[np.ndarray, " bundle"]


class Text(NamedTuple):
    ids: Sentence
    prompt: int  # how many of them hooks take for the text itself; the rest count as generated
    is_forked: bool = False


Job = Sequence[Text]  # texts that must lie in one pass


@dataclass(frozen=True)
class Packed:
    """Slots are numbered through all rows."""

    batch: Batch
    texts: Sequence[Text]
    slots: list[list[int]]  # of each text's tokens
    forks: Int[Tensor, "forked_text site"]  # where each fork begins


@dataclass
class _Bundle:
    """Texts that stay in one row."""

    members: list[int] = field(default_factory=list)
    width: int = 0
    forked: int = 0  # how many of them are


def _dealt(widths: _ByBundle, forked: _ByBundle, count: int) -> _ByBundle:
    """Each bundle's row: the narrowest, or if it has forks, the narrowest of those with the fewest."""
    row_of, (row_widths, row_forked) = np.zeros_like(widths), np.zeros((2, count))
    for bundle in range(len(widths)):
        row = row_of[bundle] = np.lexsort((row_widths, row_forked))[0] if forked[bundle] else row_widths.argmin()
        row_widths[row] += widths[bundle]
        row_forked[row] += forked[bundle]
    return row_of


def _even_out(row_of: _ByBundle, widths: _ByBundle, forked: _ByBundle) -> None:
    """All rows are padded to the widest. So it trades bundles for narrower ones with as many forks."""
    for _ in range(_MOST_TRADES):
        row_widths = np.bincount(row_of, widths)
        ours = np.flatnonzero(row_of == row_widths.argmax())
        shed, spare = widths[ours, None] - widths, row_widths.max() - row_widths[row_of]
        gains = np.minimum(shed, spare - shed) * (forked[ours, None] == forked)
        if gains.max() <= 0:
            return
        given, taken = np.unravel_index(gains.argmax(), gains.shape)
        row_of[[ours[given], taken]] = row_of[[taken, ours[given]]]


@dataclass(frozen=True)
class Packer:
    """A forked text gets a fork for each site: a copy of its last `chain` tokens, which sees the earlier ones."""

    d_model: int
    is_hooked: bool = False
    first_blocks: Sequence[int] = ()  # ascending: for each site, the first block in which its fork differs
    n_layers: int = 0
    chain: int = 1
    row_cost: int = 0  # in slots: what each row holds besides its texts, as a copy of a cache

    @property
    def _fork_slots(self) -> int:
        return self.chain * len(self.first_blocks)

    def _key(self, text: Text) -> tuple[Sentence, Sentence]:
        """A hook that counts from the end treats a token differently in each prompt, so those share nothing."""
        return text.ids[: text.prompt] if self.is_hooked else (), text.ids

    def _shared(self, first: Text, second: Text) -> int:
        return len(commonprefix([first.ids, second.ids])) if self._key(first)[0] == self._key(second)[0] else 0

    def _common(self, texts: Sequence[Text]) -> int:
        return self._shared(min(texts, key=self._key), max(texts, key=self._key))

    def _in_one_row(self, texts: Iterable[Text]) -> dict[Text, list[int]]:
        """The slots of each text's tokens. Sorting puts those that begin alike next to each other."""
        slots: dict[Text, list[int]] = {}
        used, previous = 0, None
        for text in sorted(set(texts), key=self._key):
            shared: list[int] = slots[previous][: self._shared(previous, text)] if previous else []
            slots[text] = [*shared, *range(used, used + len(text.ids) - len(shared))]
            used, previous = max(used, slots[text][-1] + 1), text
        return slots

    def _neighbours_together(self, jobs: Sequence[Job], slots: dict[Text, list[int]]) -> list[int]:
        """A walk from the longest job on, to those that have the same texts, or else texts that begin alike."""
        telling = self._common(list(slots)) + 3

        def links(job: Job) -> list[tuple[str, int]]:
            """The strongest is last."""
            beginnings = [("begins", slots[text][:telling][-1]) for text in job]
            return [*beginnings, *(("has", slots[text][-1]) for text in job), ("leads", slots[job[0]][-1])]

        in_order = sorted(range(len(jobs)), key=lambda number: list(map(self._key, jobs[number])))
        linked = defaultdict(list)
        for number in in_order:
            for link in links(jobs[number]):
                linked[link].append(number)
        walked: dict[int, None] = {}
        waiting = sorted(in_order, key=lambda number: max(len(text.ids) for text in jobs[number]))
        while waiting:
            if (number := waiting.pop()) not in walked:
                walked[number] = None
                waiting += [other for link in links(jobs[number]) for other in linked.pop(link, [])]
        return list(walked)

    def passes(self, jobs: Sequence[Job], budget: int) -> list[list[int]]:
        """The numbers of the jobs in each pass. A pass holds one, or as many as fit in `budget` slots."""
        slots = self._in_one_row(text for job in jobs for text in job)
        order = self._neighbours_together(jobs, slots)
        needed = [{slot for text in job for slot in slots[text]} for job in jobs]
        forks = [self._fork_slots * sum(text.is_forked for text in job) for job in jobs]

        def cut(most: int) -> list[list[int]]:
            passes: list[list[int]] = []
            present, used = set[int](), 0
            for number in order:
                if not passes or used + len(needed[number] - present) + forks[number] > most:
                    passes.append([])
                    present, used = set(), 0
                used += len(needed[number] - present) + forks[number]
                present |= needed[number]
                passes[-1].append(number)
            return passes

        # The smallest budget that needs no more passes evens them out: a last pass of a few tokens is a slow one.
        fewest = len(cut(budget))
        return cut(bisect_left(range(budget), True, key=lambda most: len(cut(most)) <= fewest))

    def _bundles(self, texts: Sequence[Text], common: int) -> list[_Bundle]:
        """Runs of texts that begin alike. Their widths leave out the `common` tokens with which all begin."""
        bundles, previous = [_Bundle()], None
        for number in sorted(range(len(texts)), key=lambda number: self._key(texts[number])):
            text, bundle = texts[number], bundles[-1]
            shared = self._shared(previous, text) if previous else common
            new = len(text.ids) - shared
            fits = shared > common + 1 and bundle.width + new <= max(_BUNDLE_SLOTS, 2 * shared)
            has_room = not (text.is_forked and bundle.forked) or bundle.forked * self._fork_slots < _BUNDLE_FORKS
            if previous and not ((fits or not new) and has_room):
                bundles.append(bundle := _Bundle())
                new = len(text.ids) - common
            bundle.members.append(number)
            bundle.width += new
            bundle.forked += text.is_forked
            previous = text
        return sorted(bundles, key=lambda bundle: (-bundle.forked, -bundle.width))

    def _rows(self, texts: Sequence[Text]) -> list[list[int]]:
        """The numbers of the texts in each row, for the cheapest of several counts of rows."""
        common = self._common(texts)
        bundles = self._bundles(texts, common)
        widths, forked = np.array([(bundle.width, bundle.forked) for bundle in bundles]).T

        def cost(row_of: _ByBundle) -> float:
            # On average a block computes half of the forks. Attention costs more for each slot as a row widens.
            forks = np.bincount(row_of, forked).max() * self._fork_slots / 2
            width = common + np.bincount(row_of, widths).max() + forks + self.row_cost
            return len(set(row_of)) * width * (1 + width / (3 * self.d_model))

        counts = {widths.sum() // width for width in _ROW_WIDTHS}
        counts |= {-(-np.count_nonzero(forked) // each) for each in (1, 2, 3, 4, 6, 8)}
        ways = [_dealt(widths, forked, count) for count in np.unique(np.clip(list(counts), 1, len(bundles)))]
        for way in ways if len(bundles) <= _FEW_BUNDLES else ():
            _even_out(way, widths, forked)
        rows = defaultdict[int, list[int]](list)
        for row, bundle in zip(min(ways, key=cost), bundles, strict=True):
            rows[row] += bundle.members
        return list(rows.values())

    def lay_out(self, texts: Sequence[Text]) -> Packed:
        """Each row has its texts, then their forks site by site, and then a canary.

        The canary is a fork of the row's first text that is never patched. It lies as far from that text as any slot
        does, so it comes out different if the model cares where in a row a token lies. `ends` has what it copies.
        """
        rows, chain, sites = self._rows(texts), self.chain, len(self.first_blocks)
        paths = [self._in_one_row(texts[number] for number in row) for row in rows]
        forked = [[number for number in row if texts[number].is_forked] for row in rows]
        text_width, sets = 1 + max(path[-1] for row in paths for path in row.values()), max(map(len, forked))
        width = text_width + sets * self._fork_slots + 1
        ids, positions, lengths, seen_until = np.zeros((4, len(rows), width), dtype=np.int64)
        anchors, parents = np.full((len(rows), width), -1), np.zeros((len(rows), width - text_width), dtype=np.int64)
        slots, first_forks = dict[int, list[int]](), dict[int, int]()
        for row, path_of in enumerate(paths):
            for text, path in path_of.items():
                ids[row, path], positions[row, path], lengths[row, path] = text.ids, range(len(path)), text.prompt
                anchors[row, path], seen_until[row, path] = path, path[-1] + 1
            first = next(iter(path_of.values()))
            copied = [path_of[texts[number]] for number in forked[row]] + [first] * (sets - len(forked[row]))
            copied = copied * sites + [first]
            parents[row] = np.ravel([path[-chain:] for path in copied])[: width - text_width]
            before = [path[-chain - 1] if len(path) > chain else -1 for path in copied]
            anchors[row, text_width:] = np.repeat(before, chain)[: width - text_width]
            for values in (ids, positions, lengths):
                values[row, text_width:] = values[row, parents[row]]
            slots |= {number: [row * width + slot for slot in path_of[texts[number]]] for number in rows[row]}
            first_forks |= {number: row * width + text_width + chain * nth for nth, number in enumerate(forked[row])}
        is_fork = (torch.arange(width) >= text_width).expand(len(rows), -1)
        new_tokens = max(len(text.ids) - text.prompt for text in texts)
        prompts = torch.from_numpy(lengths)
        layout = Layout(torch.from_numpy(positions), prompts, prompts > 0, is_fork, new_tokens=new_tokens)
        chains = torch.arange(width) - pad(torch.arange(width - text_width) % chain, (text_width, 0))
        sight = Sight(torch.from_numpy(anchors), torch.from_numpy(seen_until), chains)
        begun = [sum(first <= layer for first in self.first_blocks) for layer in range(self.n_layers)]
        live = [text_width + chain * sets * count + 1 for count in begun] if sites else None
        copies = torch.from_numpy(parents)
        batch = Batch(torch.from_numpy(ids), layout, copies[:, -1:], sight, live, copies)
        starts = torch.tensor([first_forks[number] for number in sorted(first_forks)], dtype=torch.long)
        forks = starts[:, None] + chain * sets * torch.arange(sites)
        return Packed(batch, texts, [slots[number] for number in range(len(texts))], forks)
