import itertools
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from mfnet.bundle import Bundle
from mfnet.engines import openvino
from mfnet.export.backend_configs import OPENVINO
from mfnet.export.builder import BundleBuilder
from mfnet.export.graph import convs
from mfnet.export.slim.bias_correction import LogitCorrection
from mfnet.export.slim.factoring import ColumnsThenRows, NarrowInput, NarrowOutput
from mfnet.export.slim.recovery import Recovery
from mfnet.export.slim.refit import refit
from mfnet.export.slim.slimmer import Slimmer
from mfnet.export.slim.subspaces import ChannelRemoval, Covariances, LowRank
from mfnet.export.slim.surrogates import Surrogates
from mfnet.models.predictor import Predictor
from mfnet.parity.answers import mask_of
from mfnet.parity.measures import drift
from mfnet.parity.reference import EagerReference, generated_samples
from tests.support import toy
from tests.support.graphs import Calls, captured, chain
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


@pytest.mark.parametrize("kind", [NarrowOutput, NarrowInput, ColumnsThenRows])
def test_a_factoring_loses_what_it_predicts_and_nothing_where_the_rank_allows(kind):
    node = chain(nn.Conv2d(3, 48, 1), nn.Conv2d(48, 64, (3, 5), 1, (2, 2), (2, 1)), size=16).output
    x, mixing = torch.randn(32, 48, 16, 16), torch.randn(64, 64, 1, 1) * torch.rand(64, 1, 1, 1)
    gradient = torch.conv2d(torch.randn(32, 64, 16, 16), mixing)

    def fitted():
        factoring = kind(node)
        factoring.see(x, node.layer(x))
        factoring.weigh(gradient)
        factoring.weigh_input(torch.func.vjp(node.layer, x)[1](gradient)[0])
        factoring.fit()
        return factoring, *factoring.convs(16)

    factoring, first, second = fitted()
    found = second(first(x))
    torch.testing.assert_close(factoring.merged(16)(x), found, atol=1e-4, rtol=0)
    lost = torch.conv2d(found - node.layer(x), mixing.transpose(0, 1)).square().sum() / len(x)
    assert factoring.error[16] == pytest.approx(float(lost), rel=0.2)

    node.layer = factoring.merged(16)
    _, first, second = fitted()
    assert (second(first(x)) - found).std() < 0.02 * found.std()


def changed(graph, conv, gain, shift):
    other = graph.copy()
    node = other.by_name()[conv.name]
    kernel, bias = convs.weights(node.layer)
    node.layer = convs.like(node.layer, gain * kernel, bias + shift)
    return other


def error(candidate, graph):
    return (candidate(SAMPLES[32:]) - graph(SAMPLES[32:])).abs().mean()


def test_refitting_later_convs_makes_up_for_an_earlier_error():
    steps = nn.Conv2d(3, 8, 1), nn.Conv2d(8, 8, 3, 2, 1), nn.ReLU(), nn.Conv2d(8, 1, 3)
    graph = chain(*steps)
    _, first, *later = graph.nodes()
    kept = {n.name: torch.arange(n.channels) for n in later if convs.is_dense(n.layer)}
    damaged = changed(graph, first, torch.rand(8, 1, 1, 1) + 0.5, 3)
    before = error(damaged, graph)
    refit(damaged, graph, SAMPLES[:32], kept)
    assert error(damaged, graph) < 0.15 * before


def test_a_bias_is_taken_out_at_the_logits():
    graph = captured(lively_model("cinet", interactions=1), 64)
    head = [node for node in graph.nodes() if convs.is_dense(node.layer)][-1]
    biased = changed(graph, head, 0.9, 0.3)
    assert error(LogitCorrection(graph, SAMPLES[:8])(biased), graph) < 0.01 < error(biased, graph)


def recovery_of(graph, steps):
    """Its clock ticks once a step."""
    return Recovery(graph, lambda n: SAMPLES[n % 32], steps / 60, itertools.count().__next__)


def test_recovery_wins_back_what_was_lost():
    steps = nn.Conv2d(3, 8, 4, 4), nn.ReLU(), nn.ConvTranspose2d(8, 8, 2, 2), nn.Conv2d(8, 1, 3)
    graph = captured(nn.Sequential(*steps, nn.Upsample(64)), 64, rewritten=False)
    first = next(node for node in graph.nodes() if convs.is_dense(node.layer))
    damaged = changed(graph, first, 1 + 0.1 * torch.randn(8, 1, 1, 1), 0.02)
    before = error(damaged, graph)
    assert error(recovery_of(graph, 150).train(damaged, 1), graph) < 0.6 * before
    assert error(damaged, graph) == before


def test_recovery_is_kept_only_where_it_helps():
    steps = nn.Conv2d(3, 64, 3, 1, 1), nn.ReLU(), nn.Conv2d(64, 1, 1)
    model = Calls(lambda x, a, act, b: 5 * b(act(a(x))), *steps)
    graph = captured(model, 64)
    tuning = EagerReference(Predictor(model, (64, 64), output=0).mask, generated_samples(4))
    head = [node for node in graph.nodes() if convs.is_dense(node.layer)][-1]

    def slimmed(train):
        recovery = train and SimpleNamespace(train=train, minutes=1)
        slimmer = Slimmer(graph, SAMPLES[:8], SAMPLES[:1], tuning, OPENVINO.costs, recovery)
        return slimmer.within(0.02)

    plain = slimmed(None)
    assert 0 < plain.drift <= 0.02
    for train in (lambda given, _: changed(given, head, -1, 3), lambda *_: None):
        assert slimmed(train).drift <= 0.02
    better = slimmed(lambda given, _: graph)
    assert better.drift < plain.drift / 2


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


def test_the_trial_networks_run_in_int8_on_a_processor_without_vnni(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(openvino, "int8_saturates", lambda: True)
    bundle = Bundle.open(toy.write_bundle(tmp_path / "bundle", "cpu"))
    with BundleBuilder(bundle, None).scratch("int8") as trial:
        trial.build_from(bundle)
        assert trial.seconds() > 0
    assert "floating point" not in caplog.text
