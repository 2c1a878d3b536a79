import pytest
import torch

from mfnet.export.backend_configs import OPENVINO
from mfnet.export.graph import convs
from mfnet.export.slim.bias_correction import LogitCorrection, conv_means, restore_means
from mfnet.export.slim.slimmer import Slimmer
from mfnet.export.slim.subspaces import ChannelRemoval, Covariances, LowRank
from mfnet.export.slim.surrogates import Surrogates
from mfnet.models.predictor import Predictor
from mfnet.parity.answers import mask_of
from mfnet.parity.measures import drift
from mfnet.parity.reference import EagerReference, generated_samples
from tests.support.graphs import captured
from tests.support.models import lively_model, scenes

SAMPLES = scenes(48, 64)


def covariances_of(rows, gradients):
    return Covariances(rows.mean(0), rows.T.cov(), gradients)


def test_low_rank_keeps_what_matters_not_what_is_loud():
    rows = torch.randn(4000, 32) * torch.tensor([10.0] * 16 + [1.0] * 16)
    matters = torch.tensor([0.0] * 16 + [1.0] * 16).diag()
    up, down, mean = LowRank(covariances_of(rows, matters), 16).factors(16)
    errors = (rows - mean) @ (up @ down).T + mean - rows
    assert errors[:, 16:].std() < 0.3 and errors[:, :16].std() > 8


def test_removed_channels_are_rebuilt_and_their_error_is_predicted():
    rows = torch.randn(4000, 16) @ torch.randn(16, 64) + 0.1 * torch.randn(4000, 64) + 3
    removal = ChannelRemoval([covariances_of(rows, torch.eye(64))])
    matrix, offset = removal.rebuilding(32, 0)
    error = (rows[:, removal.kept(32)] @ matrix.T + offset - rows).square().sum(1).mean()
    assert error < 0.002 * rows.var(0).sum()
    assert removal.error[32] == pytest.approx(float(error), rel=0.25)


def with_raised_bias(graph, conv, gain=1.0):
    raised = graph.copy()
    node = raised.by_name()[conv.name]
    kernel, bias = convs.weights(node.layer)
    node.layer = convs.like(node.layer, gain * kernel, bias + 0.3)
    return raised


def test_a_bias_is_taken_out_where_it_arises_and_at_the_logits():
    graph = captured(lively_model(), 64)
    first, *_, head = (node for node in graph.nodes() if convs.is_dense(node.layer))
    fitting, others = SAMPLES[:8], SAMPLES[8:16]

    def error(candidate):
        return (candidate(others) - graph(others)).abs().mean()

    biased = with_raised_bias(graph, first)
    assert error(biased) > 0.01
    restore_means(biased, fitting, conv_means(graph, fitting))
    assert error(biased) < 1e-3

    biased = with_raised_bias(graph, head, gain=0.9)
    assert error(LogitCorrection(graph, fitting)(biased)) < 0.01 < error(biased)


def gated_model(strength):
    model = lively_model(gate_kernel=3)
    for level in model.levels:
        level.gate.excite.weight *= strength
    return model


def test_gates_that_matter_are_kept():
    def remaining(strength):
        surrogates = Surrogates(captured(gated_model(strength), 64), SAMPLES, OPENVINO.costs)
        graph = surrogates.apply(surrogates.choose(1e-5))
        return sum(node.channels for node in graph.nodes() if node.name.endswith("look.conv"))

    assert remaining(0) == 0 < remaining(10)


def test_a_lower_aim_slims_less_and_holds_on_unseen_images():
    model = lively_model("mfnet", widths=(64, 64, 128, 128))
    graph, unseen = captured(model, 64), scenes(12, 64, first=500)
    tuning = EagerReference(Predictor(model, (64, 64), output=0).mask, generated_samples(6))
    slimmer = Slimmer(graph, SAMPLES[:32], SAMPLES[32:], tuning, OPENVINO.costs)
    sizes, drifts = [], []
    for aim in (0.04, 0.004):
        slimmed = slimmer.within(aim).graph
        masks = (mask_of(g(unseen).flatten(0, 2).numpy()) for g in (graph, slimmed))
        sizes.append(slimmed.gmacs)
        drifts.append(drift(*masks))
    assert sizes[0] < sizes[1] < graph.gmacs
    assert drifts[1] < 2 * 0.004 and drifts[1] < drifts[0] < 2 * 0.04
