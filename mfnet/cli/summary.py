"""A bundle in a few lines, as `export-engine` and `mfnet info` print it."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mfnet.bundle import Bundle


def describe_bundle(bundle: "Bundle") -> str:
    from mfnet.parity.verdict import describe

    m, parity = bundle.manifest, bundle.manifest.parity
    built_in = "the built-in " if m.checkpoint["kind"] == "built-in" else ""
    backbone = f" on {m.backbone}" if m.backbone else ""
    lines = [
        f"{bundle.folder}",
        f"  model    {built_in}{m.model}{backbone}, "
        f"{m.size[1]} x {m.size[0]}, {m.gmacs:g} GMACs" + ", slimmed" * bool(m.slimming),
        f"  engine   {m.precision} for {m.target} ({m.engine['library']}), "
        f"batches up to {m.max_batch}",
        f"  parity   {describe(parity)}",
        f"           on {parity['data']}",
        f"           by {parity['executor']}",
    ]
    if not parity["engine_was_run"]:
        lines.append("           the engine itself has not been run; a GPU checks it when it loads")
    return "\n".join(lines)
