"""Whatever a network does, its graph gives the same logits, after every exact pass too."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from mfnet import InputError
from mfnet.export.backend_configs import OPENVINO
from mfnet.export.graph import layers
from mfnet.export.graph.capture import capture
from mfnet.export.graph.operators import Operator
from mfnet.export.passes.linear_layers import with_linear_layers
from mfnet.export.passes.lowering import lower
from mfnet.models.predictor import Predictor
from tests.support.graphs import Calls, equalised
from tests.support.models import scenes

IMAGES = scenes(5, 48)[:, :38, :46]
SIZE = (38, 46)


def in_place(x):
    y = x.clone()
    y[:, :4] += x[:, 8:]
    return y.mul_(2)


def warped(x):
    return F.grid_sample(x, x[:, :2].permute(0, 2, 3, 1).tanh(), align_corners=False)


# Each takes and gives 12 channels.
BODIES = {
    "arithmetic": lambda: Calls(lambda x: torch.add(1 - x, x / 3, alpha=2) * -2 - x.flip(3)),
    "ceil mode": lambda: nn.Sequential(
        nn.MaxPool2d(3, 2, ceil_mode=True),
        nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False),
    ),
    "scale factors": lambda: nn.Sequential(
        nn.Upsample(scale_factor=0.37, mode="bilinear"),
        nn.Upsample(scale_factor=2),
        nn.Upsample(scale_factor=1.5, mode="bicubic"),
    ),
    "unusual convs": lambda: nn.Sequential(
        nn.Conv2d(12, 12, 3, padding=1, padding_mode="reflect", groups=3),
        nn.Conv2d(12, 12, (2, 3), padding="same"),
        nn.Conv2d(12, 12, 1, stride=2, groups=12),
        nn.ConvTranspose2d(12, 12, 3, 2, 1, output_padding=1),
        nn.ConvTranspose2d(12, 24, 2, 2, groups=2),
        nn.BatchNorm2d(24, affine=False),
        nn.Conv2d(24, 12, 3, padding="same", dilation=2),
    ),
    "in place": lambda: Calls(in_place),
    "three inputs": lambda: Calls(lambda x: torch.where(x > 0, warped(x), x.softmax(1))),
    "a part twice": lambda: Calls(
        lambda x, a, b: b(torch.cat([x, a(x).relu(), x], 1)),
        nn.Conv2d(12, 12, 1),
        nn.Conv2d(36, 12, 1),
    ),
    "slices of a PReLU": lambda: Calls(
        lambda x, act: torch.cat(act(x).split([5, 7], 1)[::-1], 1), nn.PReLU(12)
    ),
    "norms": lambda: nn.Sequential(nn.GroupNorm(3, 12), nn.InstanceNorm2d(12), nn.Mish()),
    "indices": lambda: Calls(
        lambda x: (
            F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2) * x.max(1, keepdim=True)[0]
        )
    ),
    "batch last": lambda: Calls(
        lambda x, layer: (
            layer(x[..., :6, :6].flatten(2).permute(2, 0, 1)).permute(1, 2, 0).unflatten(2, (6, 6))
        ),
        nn.TransformerEncoderLayer(12, 2, 16),
    ),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Conv2d(12, 12, 3)),
}


def predictor_around(body):
    network = nn.Sequential(nn.Conv2d(3, 12, 3, padding=1), body, nn.Conv2d(12, 1, 1))
    for module in network.modules():
        if isinstance(module, nn.PReLU):
            module.weight.uniform_(-1, 1)
        if isinstance(module, nn.BatchNorm2d):
            module.running_mean.uniform_(-1, 1)
    return Predictor(network.eval(), SIZE)


@pytest.mark.parametrize("name", BODIES)
def test_unfamiliar_operators_pass_through(name):
    predictor = predictor_around(BODIES[name]())
    graph = capture(predictor)
    assert graph.any_batch
    passed = with_linear_layers(equalised(lower(graph, OPENVINO, "fp32")))
    torch.testing.assert_close(passed(IMAGES), predictor(IMAGES), atol=2e-4, rtol=0)


def test_equalisation_leaves_logits_that_a_conv_also_reads():
    def guided(x, first, second):
        guess = first(x)
        return guess + second(torch.cat([x, guess], 1))

    predictor = Predictor(Calls(guided, nn.Conv2d(3, 1, 1), nn.Conv2d(4, 1, 1)), SIZE)
    torch.testing.assert_close(equalised(capture(predictor))(IMAGES), predictor(IMAGES))


def attention(x, query, key, value, norm, over=-1):
    """Channel attention and a channel norm, spelt otherwise than our models spell them."""
    n, c, h, w = x.shape
    x = norm(x.reshape(n, c, h * w).transpose(1, 2)).transpose(1, 2).reshape(n, c, h, w)
    k, q, v = (layer(x).reshape(n, 2, c // 2, h * w) for layer in (key, query, value))
    cosines = F.normalize(q, dim=-1) @ F.normalize(k, dim=-1).transpose(-2, -1)
    return ((cosines * 3).softmax(over) @ v).reshape(n, c, h, w)


@pytest.mark.parametrize("over", [-1, -2])
def test_layers_are_recognised_by_what_they_compute(over):
    parts = *(nn.Conv2d(12, 12, 1) for _ in range(3)), nn.LayerNorm(12, eps=0.1)
    graph = capture(predictor_around(Calls(lambda *a: attention(*a, over), *parts)))
    kinds = {type(node.layer) for node in graph.nodes()}
    assert layers.ChannelNorm in kinds
    assert (layers.ChannelAttention in kinds, Operator in kinds) == (over == -1, over != -1)


@pytest.mark.parametrize(
    "body",
    [lambda x: x.view(1, 12, -1).flip(2).view(1, 12, *SIZE), lambda x: x - x.mean()],
    ids=["fixed batch", "mixes images"],
)
def test_code_for_one_image_gets_batches_of_one(body):
    predictor = predictor_around(Calls(body))
    graph = capture(predictor)
    assert not graph.any_batch
    torch.testing.assert_close(graph(IMAGES[:1]), predictor(IMAGES[:1]))


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (lambda x: x + torch.randn_like(x), "is it random"),
        (lambda x: x if x.sum() > 0 else -x, "cannot capture"),
        (lambda x: x + torch.zeros(64, 64), "--size"),
        (lambda x: x / 0, "NaN"),
    ],
)
def test_what_cannot_be_captured_says_why(body, cause):
    with pytest.raises(InputError, match=cause):
        capture(predictor_around(Calls(body)))


@pytest.mark.parametrize(
    ("ending", "options", "cause"),
    [
        (lambda y: (y[:, :1], y[:, 1:2]), {}, r"several outputs.*0 \(1 x 1 x 38 x 46\), 1 "),
        (lambda y: {"out": y[:, :1]}, {"output": "aux"}, "no output 'aux'.*out"),
        (lambda y: y, {}, "one mask is N x 1"),
        (lambda y: y.argmax(1), {}, "of floats"),
        (lambda y: y[:, 0].sigmoid(), {}, "say so with --probabilities"),
        (lambda y: y[:, :2].softmax(1), {}, "say so with --probabilities"),
        (lambda y: y[:, :1], {"probabilities": True}, "not a probability"),
    ],
)
def test_a_wrong_guess_about_the_prediction_is_caught(ending, options, cause):
    network = Calls(lambda x, conv: ending(conv(x)), nn.Conv2d(3, 5, 1))
    with pytest.raises(InputError, match=cause):
        capture(Predictor(network, SIZE, **options))


@pytest.mark.parametrize(
    ("ending", "options"),
    [
        (lambda y: y[:, 1] - y[:, 0], {}),
        (lambda y: y, {}),
        (lambda y: y.softmax(1), {"probabilities": True}),
        (lambda y: [y, (y[:, 1:] - y[:, :1]).sigmoid()], {"probabilities": True, "output": -1}),
        (lambda y: {"aux": y * 0, "out": [y]}, {"output": "out.0"}),
    ],
)
def test_every_form_of_one_prediction_gives_its_logits(ending, options):
    conv, mean, std = nn.Conv2d(3, 2, 1), (0.5, 0.4, 0.3), (0.5, 1, 0.25)
    network = Calls(lambda x, conv: ending(conv(x)), conv)
    graph = lower(
        capture(Predictor(network, SIZE, mean=mean, std=std, **options)), OPENVINO, "fp32"
    )
    both = conv(((IMAGES / 255 - torch.tensor(mean)) / torch.tensor(std)).permute(0, 3, 1, 2))
    torch.testing.assert_close(graph(IMAGES), both[:, 1:] - both[:, :1], atol=1e-4, rtol=0)
