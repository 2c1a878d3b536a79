"""The fastest floating-point graph whose measured drift is within an aim."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mfnet.export.costs import seconds
from mfnet.export.graph import Graph
from mfnet.export.judge import Judge
from mfnet.export.layers import Offset
from mfnet.export.profiles import Costs
from mfnet.export.slim.centring import Centring
from mfnet.export.slim.narrowing import Narrowing
from mfnet.export.slim.shortcuts import Shortcut, Shortcuts
from mfnet.media.images import resize_like_authors
from mfnet.parity.measures import drift
from mfnet.progress import log, progress
from mfnet.runtime.host import mask_from_logits

_MOST_CASES, _MOST_TRIALS, _QUICK_CENTRING = 64, 6, 48
# Shortcuts may cause this share of the aim's drift. It is small because a gate's regression
# travels worse to other kinds of picture than narrowing does.
_SHORTCUT_SHARE = 0.35
_DRIFT_PER_ROOT_HARM = 0.17  # a first guess, corrected by every measurement


class Slimmer:
    def __init__(self, graph: Graph, images: Tensor, judge: Judge, costs: Costs) -> None:
        images, unfitted = images.tensor_split([2 * len(images) // 3])
        self._images, self._judge, self._costs = images, judge, costs
        cases = judge.cases[:_MOST_CASES]
        self._inputs = [resize_like_authors(case.read()[0], graph.size).copy() for case in cases]
        self._shortcuts = Shortcuts(graph, images, costs)
        self.centred = Centring(graph, unfitted)
        self._chosen: tuple[Shortcut, ...] = ()
        self._base, self._base_drift = graph, math.inf
        self._narrowing: Narrowing | None = None

    def _drift(self, graph: Graph) -> float:
        drifts = []
        for index, image in enumerate(progress(self._inputs, "measuring drift")):
            reference, logits = self._judge.reference(index), graph(torch.from_numpy(image[None]))
            height, width = reference.shape
            drifts.append(drift(reference, mask_from_logits(logits[0, 0].numpy(), (height, width))))
        return float(np.mean(drifts))

    def _take_shortcuts(self, aim: float) -> None:
        harm = (aim / _DRIFT_PER_ROOT_HARM) ** 2
        while True:
            self._chosen = self._shortcuts.choose(harm)
            self._base = self._shortcuts.apply(self._chosen)
            self._base_drift = self._drift(self._base) if self._chosen else 0.0
            log.info(
                "%d shortcuts: %.1f GMACs, drift %.4f",
                len(self._chosen),
                self._base.gmacs,
                self._base_drift,
            )
            if self._base_drift <= 1.25 * aim:
                return
            harm = 0.8 * sum(s.harm for s in self._chosen) * (aim / self._base_drift) ** 2 - 1e-12

    def _price(self, narrowing: Narrowing, harm: float) -> float:
        low, high = np.log([1e-6, 10]) - math.log(seconds(self._base, self._costs))
        for _ in range(14):
            middle = (low + high) / 2
            low, high = (
                (middle, high) if narrowing.harm(math.exp(middle)) <= harm else (low, middle)
            )
        return math.exp(low)

    def within(self, aim: float) -> tuple[Graph, float, dict[str, Any]]:
        """The graph, its drift, and what was done to it. A later call must have a lower aim."""
        if self._narrowing is None or self._base_drift > 0.85 * aim:
            self._narrowing = None
            self._take_shortcuts(_SHORTCUT_SHARE * aim)
            self._narrowing = Narrowing(self._base, self._images, self._costs)
        best, room = (self._base, self._base_drift), aim**2 - self._base_drift**2
        # Leave room for dropped branches, whose harm is not predicted.
        price = self._price(self._narrowing, 0.45 * room / _DRIFT_PER_ROOT_HARM**2)
        safe, unsafe = 0.0, math.inf
        for trial in range(_MOST_TRIALS):
            graph = self.centred(self._narrowing.at(price), _QUICK_CENTRING)
            found = self._drift(graph)
            log.info("narrowed: %.1f GMACs, drift %.4f (aim %.4f)", graph.gmacs, found, aim)
            if found > aim:
                unsafe = price
            else:
                best, safe = (graph, found), price
            if 0.9 * aim <= found <= aim or unsafe < 1.3 * safe:
                break
            # Harm grows about as the price does.
            price *= np.clip(0.9 * room / max(found**2 - self._base_drift**2, 1e-12), 0.1, 4)
            if not safe:  # a dropped branch can hold the drift just above the aim for a long way
                price = min(price, unsafe / 3**trial)
            price = price if safe < price < unsafe else math.sqrt(safe * unsafe)
        before, after = self._base.by_name(), best[0].by_name()
        facts = {
            "shortcuts": {shortcut.site: shortcut.label for shortcut in self._chosen},
            "low_rank_convs": sum(name.endswith(".narrow") for name in after),
            "narrowed_tensors": sum(
                node.channels < before[name].channels
                for name, node in after.items()
                if name in before
            ),
            "dropped_branches": sum(isinstance(node.layer, Offset) for node in after.values()),
            "drift_before_rounding": best[1],
        }
        return *best, facts
