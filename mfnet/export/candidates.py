"""From the captured graph to one that a backend is given: slimmed, lowered and quantised."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mfnet.bundle import Precision
from mfnet.export.backend_configs import BackendConfig
from mfnet.export.data import INT8_SAMPLES, fitting_samples
from mfnet.export.graph.convs import is_dense
from mfnet.export.graph.nodes import Graph
from mfnet.export.graph.operators import MatMul
from mfnet.export.passes.lowering import lower, with_run_time_weights
from mfnet.export.quantise.qdq import Quantise, QuantisedConv
from mfnet.export.quantise.quantiser import Quantiser
from mfnet.export.search import Attempt
from mfnet.export.slim.slimmer import Slimmed, Slimmer


@dataclass(frozen=True, eq=False)
class Candidate:
    label: str
    graph: Graph
    unquantised: Graph
    gmacs: float  # before padding
    slimming_drift: float
    slimming: dict[str, Any] | None  # these two go into the manifest
    quantisation: dict[str, Any] | None


class Candidates:
    """Keeps its last slimming and calibration, since an attempt often changes only the fallback."""

    def __init__(
        self,
        graph: Graph,
        config: BackendConfig,
        precision: Precision,
        images: list[Path],
        slimmer: Slimmer | None,
    ) -> None:
        self._original, self._config, self._precision = graph, config, precision
        self._images, self._slimmer = images, slimmer
        self._aim: float | None = None

    def _prepare(self, aim: float) -> None:
        self._aim, self._quantiser = aim, None
        whole = Slimmed(self._original, 0.0)
        self._slimmed = self._slimmer.within(aim) if self._slimmer and aim else whole
        self._lowered = lower(self._slimmed.graph, self._config, self._precision)
        if self._precision == "int8":
            samples = fitting_samples(self._images, self._original.size, INT8_SAMPLES)
            self._quantiser = Quantiser(self._lowered, samples, self._config)

    def _quantisation(self, graph: Graph) -> dict[str, Any]:
        nodes = graph.nodes()
        products = [node for node in nodes if isinstance(node.layer, MatMul)]
        return {
            "rules": self._config.name,
            "weight_limit": self._config.weight_limit,
            "int8_convs": sum(isinstance(node.layer, QuantisedConv) for node in nodes),
            "float_convs": sum(is_dense(node.layer) and node.pixels > 1 for node in nodes),
            "int8_matmuls": sum(isinstance(node.inputs[0].layer, Quantise) for node in products),
            "calibration_images": min(INT8_SAMPLES, len(self._images)),
        }

    def make(self, attempt: Attempt) -> Candidate:
        if attempt.slimming_aim != self._aim:
            self._prepare(attempt.slimming_aim)
        slimmed, graph, quantisation = self._slimmed, self._lowered, None
        label = f"{self._precision} at {slimmed.graph.gmacs:.1f} GMACs"
        if self._quantiser:
            graph = self._quantiser.build(attempt.fallback, slimmed.trade_off)
            quantisation = self._quantisation(graph)
            label += f" with {quantisation['float_convs']} convs in float"
        if self._slimmer and slimmed.changes:  # rounding has a bias of its own
            as_run = with_run_time_weights(graph, self._config, self._precision)
            graph = self._slimmer.corrected(as_run)
        gmacs = round(slimmed.graph.gmacs, 2)
        return Candidate(
            label, graph, self._lowered, gmacs, slimmed.drift, slimmed.changes, quantisation
        )
