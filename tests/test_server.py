"""The serving example, as a real process on a real socket."""

import base64
import http.client
import io
import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import psutil
import pytest
from PIL import Image

import mfnet
from tests.support import toy
from tests.support.commands import ROOT


@pytest.fixture(scope="module")
def server(toy_bundle):
    command = [sys.executable, ROOT / "examples/server.py", toy_bundle, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            started = next(line for line in process.stderr if "running on" in line)
            process.port = int(re.search(r":(\d+) ", started)[1])
            yield process
        finally:
            process.terminate()
            assert "Traceback" not in process.communicate(timeout=60)[1]


def ask(server, body, path="/segment", method="POST", **headers):
    with closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=120)) as connection:
        connection.request(method, path, body, headers)
        response = connection.getresponse()
        return response.status, response.read()


def encoded(picture, kind, **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def test_each_of_many_callers_gets_its_own_upright_answer(server, toy_bundle):
    (exif := Image.Exif())[274] = 6
    files = [encoded(Image.fromarray(toy.frame(n)), "JPEG", exif=exif) for n in range(12)]
    with ThreadPoolExecutor(len(files)) as pool:
        replies = list(pool.map(lambda file: ask(server, file), files))
    with mfnet.Segmenter(toy_bundle) as segmenter:
        for file, (status, body) in zip(files, replies, strict=True):
            rgb, found = np.rot90(np.asarray(Image.open(io.BytesIO(file))), -1), json.loads(body)
            assert (status, found["height"], found["width"]) == (200, 70, 50)
            mask = Image.open(io.BytesIO(base64.b64decode(found["mask"])))
            toy.assert_mask_of(np.asarray(mask), rgb)
            assert found["objects"] == segmenter.predict(rgb, lazy=True).record()["objects"] != []
    assert json.loads(ask(server, None, "/stats", "GET")[1])["frames"] == len(files)


def test_bad_and_large_uploads_are_refused(server):
    picture = Image.fromarray(toy.frame(0))
    for body in (b"", b"text", encoded(picture, "JPEG")[:-300], encoded(picture, "TIFF")):
        assert ask(server, body)[0] == 400
    assert ask(server, encoded(Image.new("1", (8000, 7000)), "PNG"))[0] == 413
    assert ask(server, None, **{"Content-Length": "20000001"})[0] == 413
    assert ask(server, iter([bytes(10_000_000), bytes(10_000_001)]))[0] == 413  # with no length


def test_it_listens_on_loopback_alone(server):
    sockets = psutil.Process(server.pid).net_connections()
    assert [s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN] == ["127.0.0.1"]
