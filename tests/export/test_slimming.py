import pytest
import torch

from mfnet.export import convs
from mfnet.export.judge import Judge
from mfnet.export.pictures import generated_cases
from mfnet.export.profiles import OPENVINO
from mfnet.export.rewrites import rewrite
from mfnet.export.slim.centring import Centring, conv_means, restore_means
from mfnet.export.slim.shortcuts import Shortcuts
from mfnet.export.slim.slimmer import Slimmer
from mfnet.export.slim.subspaces import LowRank, Removal, Spread
from mfnet.export.tracing import trace
from tests.support.models import lively_model, scenes

VIEWS = scenes(48, 64)


@pytest.fixture(autouse=True)
def seeded_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def spread_of(rows, gradients):
    return Spread(rows.mean(0), rows.T.cov(), gradients)


def test_low_rank_keeps_what_matters_not_what_is_loud():
    rows = torch.randn(4000, 32) * torch.tensor([10.0] * 16 + [1.0] * 16)
    matters = torch.tensor([0.0] * 16 + [1.0] * 16).diag()
    up, down, mean = LowRank(spread_of(rows, matters), 16).factors(16)
    errors = (rows - mean) @ (up @ down).T + mean - rows
    assert errors[:, 16:].std() < 0.3 and errors[:, :16].std() > 8


def test_removed_channels_are_rebuilt_and_their_harm_is_predicted():
    rows = torch.randn(4000, 16) @ torch.randn(16, 64) + 0.1 * torch.randn(4000, 64) + 3
    removal = Removal([spread_of(rows, torch.eye(64))])
    matrix, offset = removal.rebuilding(32, 0)
    harm = (rows[:, removal.kept(32)] @ matrix.T + offset - rows).square().sum(1).mean()
    assert harm < 0.002 * rows.var(0).sum()
    assert removal.harm[32] == pytest.approx(float(harm), rel=0.25)


def with_raised_bias(graph, conv, gain=1.0):
    raised = graph.copy()
    node = raised.by_name()[conv.name]
    kernel, bias = convs.weights(node.layer)
    node.layer = convs.like(node.layer, gain * kernel, bias + 0.3)
    return raised


def test_a_bias_is_taken_out_where_it_arises_and_at_the_logits():
    graph = rewrite(trace(lively_model(), (64, 64)))
    first, *_, head = (node for node in graph.nodes() if convs.is_dense(node.layer))
    fitting, others = VIEWS[:8], VIEWS[8:16]

    def error(candidate):
        return (candidate(others) - graph(others)).abs().mean()

    biased = with_raised_bias(graph, first)
    assert error(biased) > 0.01
    restore_means(biased, fitting, conv_means(graph, fitting))
    assert error(biased) < 1e-3

    biased = with_raised_bias(graph, head, gain=0.9)
    assert error(Centring(graph, fitting)(biased)) < 0.01 < error(biased)


def gated_model(strength):
    model = lively_model(gate_kernel=3)
    for level in model.levels:
        level.gate.excite.weight *= strength
    return model


def test_gates_that_matter_are_kept():
    def remaining(strength):
        shortcuts = Shortcuts(
            rewrite(trace(gated_model(strength), (64, 64))), VIEWS, OPENVINO.costs
        )
        graph = shortcuts.apply(shortcuts.choose(1e-5))
        return sum(node.channels for node in graph.nodes() if node.name.endswith("look.conv"))

    assert remaining(0) == 0 < remaining(10)


def test_a_lower_aim_backs_off_step_by_step():
    model = lively_model("mfnet", widths=(64, 64, 128, 128))
    graph = rewrite(trace(model, (64, 64)))
    slimmer = Slimmer(graph, VIEWS, Judge(model, generated_cases(6), (64, 64)), OPENVINO.costs)
    sizes = []
    for aim in (0.04, 0.004):
        slimmed, drift, _ = slimmer.within(aim)
        assert drift <= aim
        sizes.append(slimmed.gmacs)
    assert sizes[0] < sizes[1] <= graph.gmacs
