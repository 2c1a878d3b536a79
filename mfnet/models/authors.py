"""The state dict of MFNet's authors: their key names, and ours for them."""

import re

from torch import Tensor

_UNUSED = re.compile(
    r"resnet\.fc\.|predict5\.|carm\d\.gate\.|mfim\d\.(msca|lat_sa|srpc\.conv3_1)\."
)
# Applied in order, each to the result of the one before.
_RENAMES = [
    (r"^egm\.reduce1", "edges.fine"),
    (r"^egm\.reduce4", "edges.coarse"),
    (r"^egm\.block\.0", "edges.fuse"),
    (r"^egm\.block\.1", "edges.head"),
    *((rf"^mfim{theirs}", f"levels.{ours}") for ours, theirs in enumerate((1, 3, 4, 5))),
    *((rf"^lateral_conv{3 - ours}", f"laterals.{ours}") for ours in range(4)),
    *((rf"^carm{ours + 2}", f"stages.{ours}") for ours in range(4)),
    (r"cur_ca\.conv", "gate.look"),
    (r"cur_ca\.fc1", "gate.squeeze"),
    (r"cur_ca\.fc2", "gate.excite"),
    (r"srpc\.conv1_1", "pyramid.enter"),
    (r"srpc\.conv3_2", "pyramid.steps.0"),
    *((rf"srpc\.dconv{3 + 2 * step}_1", f"pyramid.steps.{step}") for step in (1, 2, 3)),
    (r"srpc\.conv1_2", "pyramid.merge"),
    (r"srpc\.conv3_3", "pyramid.leave"),
    (r"conv1_1", "shortcut"),
    (r"conv3_1", "reduce"),
    (r"pre_sa\.conv1", "spatial"),
    (r"msa\.(norm\d)\.body", r"transformer.\1"),
    (r"msa\.attn\.temperature", "transformer.mixing.temperature"),
    *(
        (rf"msa\.attn\.{theirs}", f"transformer.{name}.{part}")
        for index, name in enumerate(("query", "key", "value"))
        for part, theirs in enumerate((f"qkv_{index}", f"qkv{index + 1}conv"))
    ),
    (r"msa\.attn\.project_out", "transformer.project"),
    (r"msa\.ffn\.project_in", "transformer.expand.0"),
    (r"msa\.ffn\.dwconv", "transformer.expand.1"),
    (r"msa\.ffn\.project_out", "transformer.contract"),
    (r"\.cat1\.", ".join."),
    (r"\.cat2\.", ".merge."),
    (r"\.conv\.block", ".fuse.block"),
    (r"asyConv", "branches.0"),
    *((rf"atrConv\.{i}", f"branches.1.{name}") for i, name in enumerate(("conv", "bn", "act"))),
    (r"deconv\.Deconv", "up.conv"),
    (r"deconv\.bn", "up.bn"),
    (r"\.S\.", ".head."),
    (r"\.block\.0", ".conv"),
    (r"\.block\.1", ".bn"),
    (r"(square|ver|hor)_(conv|bn)", r"\1.\2"),
]


def _rename(key: str) -> str:
    if key.startswith("resnet."):
        return "backbone" + key.removeprefix("resnet")
    for pattern, replacement in _RENAMES:
        key = re.sub(pattern, replacement, key)
    return key


def translate(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """The weights under our names, less those that the authors store but never use."""
    return {_rename(key): value for key, value in state.items() if not _UNUSED.match(key)}
