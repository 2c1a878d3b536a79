"""COCO and YOLO datasets, laid out as the tools export them."""

import json
import pickle

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_mask

from mfnet import InputError
from mfnet.export.data import DataSplit
from mfnet.media.folders import find_samples
from mfnet.metrics.evaluate import evaluate_folders

HEIGHT, WIDTH = 40, 50
SQUARE, OTHER = [10, 4, 30, 4, 30, 20, 10, 20], [35, 24, 45, 24, 45, 36, 35, 36]
LINE = "0 0.2 0.1 0.6 0.1 0.6 0.5 0.2 0.5\n"  # SQUARE, for YOLO
BOX = "0 0.5 0.5 0.2 0.2\n"


def drawn(*squares):
    mask = np.zeros((HEIGHT, WIDTH), bool)
    for left, top, _, _, right, bottom, _, _ in squares:
        mask[top:bottom, left:right] = True
    return mask


def write(root, files):
    """None is a picture, text is itself, and anything else is JSON."""
    for name, content in files.items():
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            Image.new("RGB", (WIDTH, HEIGHT)).save(path)
        else:
            path.write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")
    return root


def coco(pictures):
    """From each picture's name and its objects' segmentations."""
    return {
        "images": [
            {"id": n, "file_name": name, "height": HEIGHT, "width": WIDTH}
            for n, name in enumerate(pictures)
        ],
        "annotations": [
            {"image_id": n, "bbox": [1, 1, 5, 5], "segmentation": segmentation}
            for n, objects in enumerate(pictures.values())
            for segmentation in objects
        ],
    }


def pair(prefix=""):
    return coco({f"{prefix}a.jpg": [[SQUARE]], f"{prefix}b.jpg": []})


def pictures(*folders):
    return {f"{folder}/{name}.jpg": None for folder in folders for name in "ab"}


ROBOFLOW_COCO = pictures("train", "valid") | {
    "train/_annotations.coco.json": coco({"a.jpg": []}),
    "valid/_annotations.coco.json": pair(),
}
CVAT_COCO = pictures("images/Train", "images/Validation") | {
    "annotations/instances_Train.json": coco({"a.jpg": []}),
    "annotations/instances_Validation.json": pair(),
}
ROBOFLOW_YOLO = pictures("train/images", "valid/images") | {
    "data.yaml": "train: ../train/images\nval: ../valid/images\ntest: ../test/images\nnc: 1",
    "train/labels/b.txt": LINE,
    "valid/labels/a.txt": LINE.strip(),
    "valid/labels/b.txt": "",
}
ULTRALYTICS = pictures("images/train", "images/val") | {
    "set.yaml": "\ufeffpath: /content/set\ntrain: images/train\nval: images/val\nnames: [é]",
    "labels/train/b.txt": LINE,
    "labels/val/a.txt": "\ufeff" + LINE.replace("\n", " \r\n\r\n"),
    "labels/val.cache": "",
}
CVAT_YOLO = pictures("images/train") | {
    "data.yaml": "names:\n  0: fox\npath: .\ntrain: train.txt",
    "train.txt": "data/images/train/a.jpg\ndata/images/train/b.jpg\n",
    "labels/train/a.txt": LINE,
}


@pytest.mark.parametrize(
    ("files", "named", "folder"),
    [
        *((ROBOFLOW_COCO, name, "valid") for name in ("", "valid", "valid/_annotations.coco.json")),
        (CVAT_COCO, "", "images/Validation"),
        (CVAT_COCO, "annotations/instances_Validation.json", "images/Validation"),
        (pictures("images") | {"result.json": pair("..\\..\\media\\upload\\4\\")}, "", "images"),
        (pictures("images", "shown") | {"x.json": "\ufeff" + json.dumps(pair())}, "", "images"),
        (pictures("val2017") | {"annotations/instances_val2017.json": pair()}, "", "val2017"),
        *((ROBOFLOW_YOLO, name, "valid/images") for name in ("", "data.yaml", "valid")),
        *((ULTRALYTICS, name, "images/val") for name in ("", "images/val", "labels/val")),
        ({k: v for k, v in ULTRALYTICS.items() if k != "set.yaml"}, "", "images/val"),
        *((CVAT_YOLO, name, "images/train") for name in ("", "train.txt")),
        (pictures("images") | {"labels/a.txt": LINE, "labels/classes.txt": "fox"}, "", "images"),
        (pictures(".") | {"a.txt": LINE, "classes.txt": "fox", "notes.json": {}}, "", "."),
    ],
)
def test_layouts(tmp_path, files, named, folder):
    samples = find_samples(write(tmp_path, files) / named, split="val")
    expected = [tmp_path / folder / name for name in ("a.jpg", "b.jpg")]
    assert [sample.image.resolve() for sample in samples] == expected
    assert all(sample.mask.is_file() for sample in samples)
    truths = [sample.read()[1] for sample in pickle.loads(pickle.dumps(samples))]
    assert np.array_equal(truths, [drawn(SQUARE), drawn()])
    unlabelled = find_samples(tmp_path / named, labels=False, split="val")
    assert [(s.image.resolve(), s.mask) for s in unlabelled] == [(p, None) for p in expected]


@pytest.mark.parametrize("files", [ROBOFLOW_COCO, CVAT_COCO, ROBOFLOW_YOLO, ULTRALYTICS])
def test_splits_are_never_mixed(tmp_path, files):
    with pytest.raises(InputError, match=r"(?i)name the one to use: .*train.*, .*val"):
        find_samples(write(tmp_path, files))
    assert not find_samples(tmp_path, split="train")[0].read()[1].any()


def test_the_test_split_is_used_only_if_it_is_named(tmp_path):
    files = {"data.yaml": "nc: 1\ntrain: gone\ntest: test/images", "test/labels/a.txt": LINE}
    with pytest.raises(InputError, match="name the one to use"):
        find_samples(write(tmp_path, files | pictures("test/images")), split="train")
    assert len(find_samples(tmp_path / "test", split="train")) == 2


def test_every_kind_of_segmentation(tmp_path):
    ring = drawn(SQUARE)
    ring[8:12, 15:20] = False
    packed = coco_mask.encode(np.asfortranarray(ring, np.uint8))
    edges = np.flatnonzero(np.diff(ring.ravel("F"), prepend=False))
    plain = np.diff([0, *edges, ring.size]).tolist()
    kinds = {
        "1.jpg": ([[SQUARE, OTHER, [1, 1, 9, 9]]], drawn(SQUARE, OTHER)),
        "2.jpg": ([SQUARE, [SQUARE]], drawn(SQUARE)),
        "3.jpg": ([packed | {"counts": packed["counts"].decode()}], ring),
        "4.jpg": ([{"size": [HEIGHT, WIDTH], "counts": plain}, [OTHER]], ring | drawn(OTHER)),
    }
    labels = coco({name: objects for name, (objects, _) in kinds.items()})
    samples = find_samples(write(tmp_path, dict.fromkeys(kinds) | {"set.json": labels}))
    assert np.array_equal([s.read()[1] for s in samples], [mask for _, mask in kinds.values()])


@pytest.mark.parametrize(
    ("labels", "stored", "turned"),
    [
        ({"set.json": coco({"a.jpg": [[SQUARE]]})}, (HEIGHT, WIDTH), False),
        ({"set.json": coco({"a.jpg": [[SQUARE]]})}, (WIDTH, HEIGHT), True),
        ({"a.txt": LINE}, (HEIGHT, WIDTH), False),
    ],
)
def test_a_picture_that_exif_turns(tmp_path, labels, stored, turned):
    (exif := Image.Exif())[274] = 6
    Image.new("RGB", stored).save(tmp_path / "a.jpg", exif=exif)
    rgb, truth = find_samples(write(tmp_path, labels))[0].read()
    assert rgb.shape[:2] == truth.shape
    assert np.array_equal(truth, np.rot90(drawn(SQUARE), -1 if turned else 0))


@pytest.mark.parametrize(
    "labels",
    [{"a.txt": LINE, "b.txt": LINE + BOX}, {"x.json": coco({"a.jpg": [[SQUARE]], "b.jpg": [[]]})}],
)
def test_a_box_is_neither_an_outline_nor_an_empty_scene(tmp_path, labels, caplog):
    samples = find_samples(write(tmp_path, pictures(".") | labels))
    assert [sample.image.name for sample in samples] == ["a.jpg"]
    assert "left out 1 of 2 images" in caplog.text


def runs(counts):
    return {"x.json": coco({"a.jpg": [{"size": [HEIGHT, WIDTH], "counts": counts}]})}


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        ({"labels/a.txt": BOX}, "boxes without outlines"),
        ({"x.json": coco({"a.jpg": [[]], "b.jpg": []})}, "boxes without outlines"),
        ({"labels/a.txt": LINE + "0 10 4 30 4 30 20"}, r"line 2 of .*a\.txt.*x runs from 0 to 1"),
        ({"labels/a.txt": LINE.replace(".", ",")}, "line 1 of"),
        ({"labels/a.txt": LINE.strip() + " 0.9"}, "not pairs"),
        ({"labels/A.txt": LINE}, r"pairs with .*A\.txt"),
        ({"x.json": coco({"c.jpg": []})}, r"c\.jpg is not under"),
        ({"x.json": coco({"1/a.jpg": [], "2/a.jpg": []})}, r"a\.jpg twice"),
        ({"x.json": json.dumps(pair())[:-9]}, r"cannot read .*x\.json"),
        ({"x.json": {"images": [{"id": 1}], "annotations": []}}, "lacks 'file_name'"),
        (runs([5, 5]), "do not add up"),
        (runs([5, 10**6]), r"annotations of a\.jpg"),
        ({"Annotations/a.xml": "<annotation></annotation>"}, "Pascal VOC XML.*COCO JSON, YOLO"),
        ({"annotations.xml": "<annotations></annotations>"}, "CVAT XML"),
        ({"images/a.json": {"shapes": []}}, "LabelMe"),
        ({"_annotations.csv": "filename,xmin"}, "another format"),
        ({"data.yaml": "nc: 1\nkpt_shape: [4, 2]", "labels/a.txt": LINE}, "key points"),
    ],
)
def test_faults_and_other_formats_are_named(tmp_path, labels, cause):
    with pytest.raises(InputError, match=cause):
        find_samples(write(tmp_path, pictures("images") | labels))[0].read()
    assert len(find_samples(tmp_path / "images", labels=False)) == 2


def test_other_files_do_not_make_a_dataset(tmp_path):
    notes = {"a.txt": "a fox", "a.json": {"iso": 100}, "log.json": "{}{}", "lens.yaml": "%YAML:1"}
    assert [s.mask for s in find_samples(write(tmp_path, pictures(".") | notes))] == [None] * 2


@pytest.mark.parametrize(("files", "named"), [(ROBOFLOW_COCO, "valid"), (ULTRALYTICS, "set.yaml")])
def test_maps_are_scored_against_annotations(tmp_path, files, named):
    (maps := tmp_path / "maps").mkdir()
    Image.fromarray(drawn(SQUARE)).save(maps / "a.png")
    Image.fromarray(drawn()).save(maps / "b.png")
    (scores,) = evaluate_folders([maps], write(tmp_path / "set", files) / named)
    assert (scores["images"], scores["mae"], scores["s_measure"]) == (2, 0, pytest.approx(1))


def test_an_export_calibrates_on_train_and_validates_on_val(tmp_path):
    files = {f"images/train/{n}.png": None for n in range(8)} | {"labels/train/0.txt": LINE}
    write(tmp_path, files | pictures("images/val") | {"labels/val/a.txt": LINE})
    for n, name in enumerate(list(files)[:8]):
        Image.new("L", (WIDTH, HEIGHT), n).save(tmp_path / name)
    split = DataSplit.of(tmp_path, tmp_path, (64, 64), int8=False, slim=False)
    assert sorted(split.calibration) == sorted((tmp_path / "images/train").iterdir())
    assert np.array_equal([s.read()[1] for s in split.validation], [drawn(SQUARE), drawn()])
