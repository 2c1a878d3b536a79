import subprocess
import time
from contextlib import suppress

import numpy as np
import psutil
from PIL import Image

from tests.support.commands import command, mfnet, refusal
from tests.support.toy import assert_mask_of, frame


def save(folder, names, first=0):
    folder.mkdir(exist_ok=True)
    for seed, name in enumerate(names, first):
        Image.fromarray(frame(seed)).save(folder / name)


def masks(folder):
    return {path.name: np.asarray(Image.open(path)) for path in folder.glob("[!.]*.png")}


def test_awkward_names_and_one_corrupt_image(toy_bundle, tmp_path):
    save(tmp_path / "in", ["a.png", "a.bmp", "b é [1].PNG"])
    save(tmp_path / "more", ["a.png"], first=3)
    (tmp_path / "in/broken.jpg").write_bytes(b"not a picture")
    (tmp_path / "in/gone.jpg").symlink_to("nowhere")
    (tmp_path / "in/loop.jpg").symlink_to("loop.jpg")
    (tmp_path / "in/notes.txt").write_text("stray")
    done = mfnet(
        "predict", toy_bundle, tmp_path / "in", tmp_path / "more", "-o", tmp_path / "out", status=1
    )
    assert "3 failed" in done.stdout and "gone.jpg" in done.stderr
    assert "broken.jpg" in done.stderr and "Traceback" not in done.stderr
    found = masks(tmp_path / "out")
    for seed, name in enumerate(["a.png.png", "a.bmp.png", "b é [1].png", "a.png-2.png"]):
        assert_mask_of(found.pop(name), frame(seed))
    assert not found


def test_no_output_replaces_an_input(toy_bundle, tmp_path):
    save(tmp_path, ["a.png"])
    assert "replace an input" in refusal("predict", toy_bundle, tmp_path, "-o", tmp_path)
    assert np.array_equal(masks(tmp_path)["a.png"], frame(0))


def test_a_repeated_command_does_only_what_is_new(toy_bundle, tmp_path):
    save(tmp_path / "in", ["a.png", "b.png", "c.png"])
    arguments = "predict", toy_bundle, tmp_path / "in", "-o", tmp_path / "out"
    mfnet(*arguments)
    save(tmp_path / "in", ["a.png"], first=7)
    (tmp_path / "out/b.png").unlink()
    assert "wrote 2 of 3" in mfnet(*arguments).stdout
    assert_mask_of(masks(tmp_path / "out")["a.png"], frame(7))


def test_ray_loses_nothing_when_a_worker_is_killed(toy_bundle, tmp_path):
    (tmp_path / "in").mkdir()
    for seed in range(400):
        Image.fromarray(frame(seed, (240, 320))).save(tmp_path / f"in/{seed}.jpg")
    mfnet("predict", toy_bundle, tmp_path / "in", "-o", tmp_path / "one")
    with subprocess.Popen(
        command("predict", toy_bundle, tmp_path / "in", "-o", tmp_path / "ray", "--ray")
    ) as job:
        while job.poll() is None and not any((tmp_path / "ray").glob("[!.]*.png")):
            time.sleep(0.005)
        killed = 0
        for child in psutil.Process(job.pid).children(recursive=True):
            with suppress(psutil.Error):
                if "_Actor" in " ".join(child.cmdline()):
                    child.kill()
                    killed += 1
        assert killed and len(list((tmp_path / "ray").glob("[!.]*.png"))) < 400
        assert job.wait(300) == 0
    np.testing.assert_equal(masks(tmp_path / "ray"), masks(tmp_path / "one"))
