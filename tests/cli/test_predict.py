import json
import subprocess
import time
from contextlib import suppress

import numpy as np
import psutil
import pytest
from PIL import Image, ImageCms
from typer import Exit

from mfnet import InputError
from mfnet.cli.predict import predict
from tests.support.commands import command, mfnet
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


@pytest.mark.parametrize(
    ("inputs", "options", "words"),
    [
        (["."], {"output": "."}, "replace an input"),
        (["a.png"], {"output": "a.png", "overwrite": True}, "replace an input"),
        (["a.png"], {"output": "b.png"}, "not known to be ours"),
        (["."], {"output": "out.png"}, "names one file"),
        (["a.png"], {"output": "out.jpg"}, r"accepted: \.png"),
        (["a.png"], {"output": "out.csv"}, "give --detections"),
        (["a.png"], {"detections": "out.json"}, r"\.jsonl, \.csv"),
        (["a.png"], {}, "nothing to write"),
        (["clips/c.MP4"], {"output": "out"}, "`mfnet video`"),
        (["clips"], {"output": "out"}, "`mfnet video`"),
    ],
)
def test_refusals_write_nothing(toy_bundle, tmp_path, inputs, options, words):
    save(tmp_path, ["a.png", "b.png"])
    (tmp_path / "clips").mkdir()
    (tmp_path / "clips/c.MP4").write_text("a film")
    options = {k: tmp_path / v if isinstance(v, str) else v for k, v in options.items()}
    with pytest.raises(InputError, match=words):
        predict(toy_bundle, [tmp_path / name for name in inputs], **options)
    assert {path.name for path in tmp_path.iterdir()} == {"a.png", "b.png", "clips"}
    np.testing.assert_equal(masks(tmp_path), {"a.png": frame(0), "b.png": frame(1)})


def test_a_repeated_command_does_only_what_is_new(toy_bundle, tmp_path, capsys):
    save(tmp_path / "in", ["a.png", "b.png", "c.png"])
    predict(toy_bundle, [tmp_path / "in"], tmp_path / "out")
    save(tmp_path / "in", ["a.png"], first=7)
    (tmp_path / "out/b.png").unlink()
    predict(toy_bundle, [tmp_path / "in"], tmp_path / "out")
    assert "wrote 2 of 3" in capsys.readouterr().out
    assert_mask_of(masks(tmp_path / "out")["a.png"], frame(7))


@pytest.fixture
def phone_photo(tmp_path):
    """Stored on its side, with an object at (20, 300) to (120, 500) when it is upright."""
    rgb, exif = np.full((600, 400, 3), (0, 0, 180), np.uint8), Image.Exif()
    rgb[300:500, 20:120], exif[0x112] = (255, 128, 0), 6
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    Image.fromarray(np.rot90(rgb)).save(tmp_path / "phone.jpg", exif=exif, icc_profile=profile)
    return tmp_path / "phone.jpg"


@pytest.mark.parametrize("tile_size", [None, 300])
def test_detections_alone(toy_bundle, phone_photo, tmp_path, tile_size):
    Image.new("RGB", (40, 30), "blue").save(tmp_path / "empty.png")
    (tmp_path / "broken.jpg").write_text("no picture")
    with pytest.raises(Exit):
        predict(toy_bundle, [tmp_path], detections=tmp_path / "d.jsonl", tile_size=tile_size)
    empty, photo = map(json.loads, (tmp_path / "d.jsonl").read_text().splitlines())
    assert empty == {"source": "empty.png", "frame": 0, "time": 0, "mask": None, "objects": []}
    (found,) = photo["objects"]
    assert found["box"] == pytest.approx([20, 300, 120, 500], abs=3)
    assert list(masks(tmp_path)) == ["empty.png"]


def test_an_overlay_and_a_cut_out_are_upright_and_keep_their_colours(toy_bundle, phone_photo):
    folder = phone_photo.parent
    predict(toy_bundle, [phone_photo], folder / "shown", "overlay")
    predict(toy_bundle, [phone_photo], folder / "cut.png", "cutout")
    with Image.open(folder / "shown/phone.jpg") as shown, Image.open(folder / "cut.png") as cut:
        assert shown.size == cut.size == (400, 600) and not shown.getexif()
        assert shown.info["icc_profile"] == cut.info["icc_profile"]
        assert shown.getpixel((70, 400)) == pytest.approx((255, 84, 88), abs=4)
        assert cut.getpixel((70, 400)) == pytest.approx((255, 128, 0, 255), abs=4)
        assert cut.getpixel((300, 100))[3] <= 1


def test_a_cut_out_shows_nothing_that_its_source_hid(toy_bundle, tmp_path):
    rgba = np.full((20, 20, 4), (255, 128, 0, 255), np.uint8)
    rgba[:10, :, 3] = 0
    Image.fromarray(rgba).save(tmp_path / "in.png")
    predict(toy_bundle, [tmp_path / "in.png"], tmp_path / "out.png", "cutout")
    cut = masks(tmp_path)["out.png"]
    assert not cut[:10].any() and np.array_equal(cut[10:], rgba[10:])


def test_ray_loses_nothing_when_a_worker_is_killed(toy_bundle, tmp_path):
    (tmp_path / "in").mkdir()
    for seed in range(400):
        Image.fromarray(frame(seed, (240, 320))).save(tmp_path / f"in/{seed}.jpg")
    predict(toy_bundle, [tmp_path / "in"], tmp_path / "one", detections=tmp_path / "one.csv")
    outputs = "-o", tmp_path / "ray", "--detections", tmp_path / "ray.csv"
    with subprocess.Popen(
        command("predict", toy_bundle, tmp_path / "in", *outputs, "--ray")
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
    assert (tmp_path / "ray.csv").read_text() == (tmp_path / "one.csv").read_text()
