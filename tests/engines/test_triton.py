"""A repository, unchanged, in a real Triton server on loopback.

PyTriton's server has only the Python backend, so a script stands in for each of the others.
"""

import json
import os
import shutil
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path

import numpy as np
import pytest
from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

from mfnet.bundle import Bundle
from mfnet.export.triton import write_triton_model
from tests.support import toy
from tests.support.commands import ROOT

SERVER_PYTHON = "3.13"  # the newest that the server can embed; `make test` sets it up
PACKAGES = ROOT / f".venv/triton/lib/python{SERVER_PYTHON}/site-packages"
STAND_IN = """
import json, os, sys
sys.path.append(os.environ["TEST_PATH"])  # the server sets PYTHONPATH itself
import numpy, onnxruntime
import triton_python_backend_utils as triton

class TritonPythonModel:
    def initialize(self, given):
        self.config = json.loads(given["model_config"])
        file = self.config["default_model_filename"]
        path = os.path.join(given["model_repository"], given["model_version"], file)
        self.session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])

    def execute(self, requests):
        # Through DLPack, since the server's own conversions are for NumPy 1.
        batch = [numpy.from_dlpack(triton.get_input_tensor_by_name(r, "images")) for r in requests]
        if self.config["backend"] == "openvino":  # as the real one insists
            assert sum(map(len, batch)) == self.config["max_batch_size"]
        results = [self.session.run(["logits"], {"images": images})[0] for images in batch]
        return [triton.InferenceResponse([triton.Tensor.from_dlpack("logits", x)]) for x in results]
"""


def backends_folder(folder, server):
    python = shutil.copytree(server / "backends/python", folder / "python")
    stub = shutil.copy(
        server / "python_backend_stubs" / SERVER_PYTHON / "triton_python_backend_stub", python
    )
    Path(stub).chmod(0o755)
    for name in ("openvino", "onnxruntime"):
        (folder / name).mkdir()
        (folder / name / "model.py").write_text(STAND_IN)
    return folder


def ask(port, path, body=None):
    with closing(HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
        connection.request("POST" if body else "GET", f"/v2/{path}", body and json.dumps(body))
        response = connection.getresponse()
        return response.status, response.read()


@contextmanager
def serving(repository, scratch):
    if not (server := PACKAGES / "pytriton/tritonserver").is_dir():
        pytest.skip(f"needs nvidia-pytriton on Python {SERVER_PYTHON}")
    home = (ROOT / ".venv/triton/bin/python").resolve().parents[1]
    libraries = PACKAGES / "nvidia_pytriton.libs", home / "lib"
    environment = {
        "LD_LIBRARY_PATH": os.pathsep.join(map(str, libraries)),
        "PYTHONHOME": str(home),
        "TEST_PATH": str(PACKAGES),
        "ORT_DISABLE_TELEMETRY": "1",
        "CUDA_VISIBLE_DEVICES": "",
    }
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [
        server / "bin/tritonserver",
        f"--model-repository={repository}",
        f"--backend-directory={backends_folder(scratch / 'backends', server)}",
        *("--http-address=127.0.0.1", f"--http-port={port}"),
        *("--allow-grpc=false", "--allow-metrics=false", "--disable-auto-complete-config"),
        "--backend-config=python,shm-default-byte-size=4194304",  # containers have little
    ]
    with subprocess.Popen(command, env=environment) as process:
        try:
            for _ in range(3000):
                assert process.poll() is None, "the server stopped"
                with suppress(ConnectionError):
                    if ask(port, "models/mfnet/ready")[0] == 200:
                        break
                time.sleep(0.1)
            yield port
        finally:
            process.terminate()


@pytest.mark.parametrize("target", ["cpu", "onnxruntime"])
def test_a_server_answers_lone_and_concurrent_requests(tmp_path, target):
    bundle = Bundle.open(toy.write_bundle(tmp_path / "bundle", target))
    write_triton_model(bundle, tmp_path / "repository")

    def check(seed):
        images = toy.frame(seed, toy.SIZE)[None]
        given = {"name": "images", "datatype": "UINT8", "shape": images.shape}
        status, body = ask(
            port, "models/mfnet/infer", {"inputs": [given | {"data": images.tolist()}]}
        )
        assert status == 200, body
        (output,) = json.loads(body)["outputs"]
        logits = np.reshape(output["data"], output["shape"])
        np.testing.assert_allclose(logits, toy.network(images), atol=1e-4)

    with serving(tmp_path / "repository", tmp_path) as port, ThreadPoolExecutor(3) as pool:
        check(0)
        list(pool.map(check, range(1, 7)))


@pytest.mark.parametrize(("facts", "listed"), [({}, ["0"]), ({"profiles": 2}, ["0", "1"])])
def test_a_plan_is_served_with_every_profile_it_has(tmp_path, facts, listed):
    bundle = Bundle.open(toy.write_bundle(tmp_path / "bundle", "tensorrt-rtx"))
    bundle.manifest.target, bundle.manifest.engine = "tensorrt", facts
    write_triton_model(bundle, tmp_path / "repository")
    text = (tmp_path / "repository/mfnet/config.pbtxt").read_text()
    config = text_format.Parse(text, model_config_pb2.ModelConfig())
    assert (config.default_model_filename, config.max_batch_size) == ("model.plan", 4)
    assert config.instance_group[0].profile == listed
