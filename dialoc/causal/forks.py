"""Patches a target run from a source run, at many sites in one pass.

A patch at the last token changes nothing before it, so each site needs only a copy of that token: a fork.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from dialoc import fast_paths, work
from dialoc.causal.cases import Case
from dialoc.causal.metrics import Finals, Measure, Reading
from dialoc.causal.sites import Joint, Site, Sites, mixed
from dialoc.causal.splices import in_own_rows, in_shared_rows, longest_spliced, splice
from dialoc.errors import DialocError
from dialoc.models import HookedModel
from dialoc.models.checked import CheckedPath
from dialoc.models.layout import Batch, Sentence, padded
from dialoc.models.packing import Packer, Text
from dialoc.models.points import point

_METHODS = ("rerun", "splices", "forks")


def _texts(reading: Reading) -> list[Text]:
    target, source = reading.case.target, reading.case.source
    return [Text(target + reading.tail, len(target), is_forked=True), Text(source + reading.tail, len(source))]


class Patcher:
    """Sweeps that share one stop trying forks together, if the model fails their check."""

    def __init__(self, model: HookedModel) -> None:
        self._model = model
        self._path = CheckedPath(model, "patching", ("forks", "rerun"), model.refusals.of_forks)
        self._splicing = CheckedPath(model, "splicing", ("shared rows", "a row for each text"), model.refusals.of_masks)

    def _by_forks(self, packer: Packer, readings: Sequence[Reading], joints: Sequence[Joint]) -> Finals:
        packed = packer.lay_out([text for reading in readings for text in _texts(reading)])
        clean = torch.tensor([slots[-packer.chain :] for slots in packed.slots]).unflatten(0, (-1, 2))
        width = packed.batch.ids.shape[1]
        sources, forks = clean[:, 1, 0].to(self._model.device), packed.forks.to(self._model.device)
        joints = [joint.for_cases([reading.case for reading in readings]) for joint in joints]
        by_point = defaultdict(list)
        for number, joint in enumerate(joints):
            for name in joint.points:
                by_point[name].append(number)

        def patch(name: str, activation: Tensor) -> Tensor:
            # A model may be spread over several devices. Inside a block, a row lacks the forks that are not yet due.
            origins, places = sources.to(activation.device), forks[:, by_point[name]].to(activation.device)
            source, targets = activation[origins // width, origins % width], activation[places // width, places % width]
            patched = [joints[number].mix(name, targets[:, n], source) for n, number in enumerate(by_point[name])]
            activation[places // width, places % width] = torch.stack(patched, dim=1)
            return activation

        wanted = torch.cat([clean, packed.forks[..., None] + torch.arange(packer.chain)], dim=1)
        return self._path.run_packed(packed, wanted, edits=[(name, partial(patch, name)) for name in by_point])[0]

    def _by_reruns(self, reading: Reading, joints: Sequence[Joint]) -> Float[Tensor, "run chain d_model"]:
        """The same result from a row for each patch, which starts at the patched block."""
        model, case, chain, final = self._model, reading.case, 1 + len(reading.tail), point(self._model.n_layers - 1)

        def copies(context: Sentence, rows: int = 1) -> Batch:
            return padded([context + reading.tail] * rows, prompts=[len(context)] * rows)

        def patch(row: int, site: Site, activation: Tensor) -> Tensor:
            ours, theirs = case.positions(site.span)
            if len(ours) != len(theirs):
                raise DialocError(f"The span {site.span!r} has two lengths, so only its whole residual can be patched.")
            activation[row, ours] = mixed(site, activation[row, ours], source[site.point][0, theirs].to(activation))
            return activation

        patched_points = [name for joint in joints for name in joint.points]
        starts = [point(joint.layer - 1) for joint in joints if joint.layer]
        source = model.run(copies(case.source), dict.fromkeys([final, *patched_points], torch.clone))
        target = model.run(copies(case.target), dict.fromkeys([final, *starts], torch.clone))
        finals = [target[final][:, -chain:], source[final][:, -chain:]]
        for layer, together in groupby(joints, lambda joint: joint.layer):
            members = [joint.for_cases([case]).members for joint in together]
            for rows in model.plan([len(case.target + reading.tail)] * len(members)):
                start = (layer, target[point(layer - 1)].expand(len(rows), -1, -1)) if layer else None
                edits = [(site.point, partial(patch, row, site)) for row, n in enumerate(rows) for site in members[n]]
                batch = copies(case.target, len(rows))
                finals.append(model.final_residual(batch, lambda x: x[:, -chain:].clone(), edits=edits, start=start))
        return torch.cat(finals)

    def _sweep(self, readings: Sequence[Reading], joints: Sequence[Joint], measure: Measure, label: str) -> work.Step:
        """The readings' tails are equally long, and `joints` is in order of their first blocks."""
        model, jobs, budget = self._model, list(map(_texts, readings)), self._model.batch_tokens
        first_blocks, chain = [joint.first_block for joint in joints], 1 + len(readings[0].tail)
        packer, path = Packer(model.d_model, model.hooked, first_blocks, model.n_layers, chain), self._path
        longest, sites = max(len(text.ids) for job in jobs for text in job), [joint.members[0] for joint in joints]
        if all(joint.is_last for joint in joints):
            method = "forks"
        elif all(joint.can_splice for joint in joints):
            method, packer, path = "splices", replace(packer, first_blocks=()), self._splicing
            budget //= 2  # its clean pass keeps every layer's output
            longest = max(longest, longest_spliced(readings, {site.span for site in sites}))
            if not model.can_hold((0,) * longest):
                raise DialocError(f"A spliced run has {longest} tokens, which is more than the model holds.")
        else:
            method = "rerun"
            fast_paths.note("patching", "rerun", "a site lies before the last token")
        path.cause = path.cause or model.why_alone(longest)

        def finals_of(some: list[Reading]) -> Finals:
            def by_reruns() -> Finals:
                return torch.stack([self._by_reruns(reading, joints) for reading in some])

            if method == "forks":
                return path.run(partial(self._by_forks, packer, some, joints), by_reruns)
            if method == "splices":
                by_splices = partial(splice, model, some, sites)
                shared, alone = partial(in_shared_rows, model, path), partial(in_own_rows, model)
                return path.run(partial(by_splices, shared), partial(by_splices, alone))
            return by_reruns()

        def compute(numbers: list[int]) -> work.Step:
            some = [readings[number] for number in numbers]
            values = measure.values(model, some, finals_of(some)).cpu().double().numpy()
            return {"values": values, "method": np.full(len(some), 0 if path.cause else _METHODS.index(method))}

        plan = packer.passes(jobs, 1 if model.has_raw_hooks else budget)
        return work.in_batches(label, plan, compute, key=[readings, [joint.members for joint in joints]])

    def values(
        self, cases: Sequence[Case], sites: Sites, measure: Measure, label: str
    ) -> tuple[Float[np.ndarray, "case run"], str]:
        """`measure` of the clean target, the clean source and each patched site; and which way it was done."""
        joints, by_tail = list(map(Joint, sites)), defaultdict[int, dict[Reading, list[int]]](dict)
        for name in dict.fromkeys(name for joint in joints for name in joint.points):
            self._model.points.check(name)
        self._model.check_lengths([ids for case in cases for ids in (case.target, case.source)])
        for number, case in enumerate(cases):
            for reading in measure.readings(case):
                by_tail[len(reading.tail)].setdefault(reading, []).append(number)
        order = sorted(range(len(joints)), key=lambda number: (joints[number].first_block, joints[number].layer))
        values, slowest = np.zeros((len(cases), 2 + len(joints))), _METHODS.index("forks")
        for _, readers in sorted(by_tail.items()):
            found = self._sweep(list(readers), [joints[number] for number in order], measure, label)
            for row, numbers in zip(found["values"], readers.values(), strict=True):
                values[numbers] += row
            slowest = min(slowest, found["method"].min())
        return values[:, [0, 1, *2 + np.argsort(order)]], _METHODS[slowest]
