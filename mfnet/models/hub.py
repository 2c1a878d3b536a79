"""DINOv2's published weights, which are downloaded once and are no part of our checkpoints."""

import hashlib
from collections.abc import Mapping

import huggingface_hub
import safetensors.torch
from torch import Tensor

from mfnet.errors import CheckpointError
from mfnet.models.config import DINOV2
from mfnet.progress import log

REPOSITORY, FILE = f"timm/{DINOV2}", "model.safetensors"
REVISION = "4610ca143709d58a633b6397a74412c2c3842454"
# Of the tensors' bytes in the order of their names, so that it also tells them in memory.
SHA256 = "18cfb10b1339c2f8c7596a7f6578f0d25ba8b8452403bde7b31a343021754886"


def is_published(state: Mapping[str, Tensor]) -> bool:
    digest = hashlib.sha256()
    for name in sorted(state):
        digest.update(state[name].cpu().float().contiguous().numpy().data)
    return digest.hexdigest() == SHA256


def _download() -> str:
    cached = huggingface_hub.try_to_load_from_cache(REPOSITORY, FILE, revision=REVISION)
    if isinstance(cached, str):
        return cached
    log.warning("downloading the backbone %s from the Hugging Face Hub (88 MB, once)", REPOSITORY)
    try:
        return huggingface_hub.hf_hub_download(REPOSITORY, FILE, revision=REVISION)
    except Exception as error:  # the hub, its HTTP client and the disk each have their own types
        raise CheckpointError(
            f"cannot download the backbone {REPOSITORY} ({type(error).__name__}); connect and "
            f"try again, or run `hf download {REPOSITORY} {FILE} --revision {REVISION} "
            "--cache-dir DIR` on a connected machine, copy DIR here and set HF_HUB_CACHE to it"
        ) from error


def dinov2_weights() -> dict[str, Tensor]:
    path = _download()
    try:
        state = safetensors.torch.load_file(path)
    except safetensors.SafetensorError:
        state = {}
    if not is_published(state):
        raise CheckpointError(
            f"{path} fails its checksum; remove it with `hf cache rm model/{REPOSITORY}`, "
            "and it is downloaded again"
        )
    return state
