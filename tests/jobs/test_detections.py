"""What a detections file holds, and what it may lose: nothing."""

import csv
import json
import os
import shutil

import pytest

from mfnet import InputError
from mfnet.jobs.batch import Batch
from mfnet.jobs.detections import DetectionsFile
from mfnet.jobs.files import Outcome, plan_jobs
from mfnet.jobs.folder import OutputFolder
from mfnet.jobs.search import find_images


def fill(folder, counts):
    for name, count in counts.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("x" * count)
    return folder


def count_objects(jobs):
    """One for each byte of the source, and last job first."""
    for job in reversed(jobs):
        numbers = range(1, job.source.stat().st_size + 1)
        objects = [{"id": n, "box": [1, 2, 3, 4], "area": 4, "score": 0.5} for n in numbers]
        if job.output:
            job.output.parent.mkdir(parents=True, exist_ok=True)
            job.output.write_text("mask")
        record = {"source": job.name, "frame": 0, "time": 0.0, "mask": job.mask, "objects": objects}
        yield Outcome(job, records=[record])


def batch_of(inputs, table, masks=None, settings="first", overwrite=False):
    jobs = plan_jobs(find_images(inputs, masks), masks, ".png")
    folder = masks and OutputFolder(masks, "", overwrite=overwrite, keep_parts=False)
    return Batch(jobs, folder, DetectionsFile(table, jobs, settings, overwrite=overwrite))


def run(*arguments, **options):
    """The names that had to be done."""
    return sorted(one.job.name for one in batch_of(*arguments, **options).run(count_objects))


def rows(table):
    with table.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file) if table.suffix == ".csv" else map(json.loads, file))


@pytest.fixture
def card(tmp_path):
    return fill(tmp_path / "card", {"a.jpg": 2, 'b "\n.jpg': 0, "100/c.jpg": 2})


@pytest.fixture(params=["found.jsonl", "found.csv"])
def table(tmp_path, request):
    return tmp_path / "tables" / request.param


def test_a_file_that_is_cut_anywhere_resumes_to_the_same_bytes(card, table):
    run([card], table)
    whole = table.read_bytes()
    ends = [at + 1 for at, byte in enumerate(whole) if byte == ord("\n")]
    first = ends[0] if table.suffix == ".csv" else 0  # a header is written whole
    for length in sorted({*range(first, len(whole), 7), *ends[:-1]}):
        table.write_bytes(whole[:length])
        again = run([card], table)
        assert table.read_bytes() == whole
    assert again == ["100/c.jpg"] and not run([card], table)


def test_a_killed_run_resumes_in_the_inputs_order(card, table):
    killed = batch_of([card], table).run(count_objects)
    next(killed)
    assert len(run([card], table)) == 2
    names = dict.fromkeys(row["source"] for row in rows(table))
    assert list(names) == ["a.jpg", 'b "\n.jpg', "100/c.jpg"]


def test_rows_that_are_out_of_date_are_made_again(card, table):
    run([card], table)
    before = rows(table)
    assert len(run([card], table, settings="second")) == 3 and rows(table) == before
    fill(card, {"a.jpg": 1, "d.jpg": 1})
    assert run([card], table, settings="second") == ["a.jpg", "d.jpg"]
    assert [row["source"] for row in rows(table)].count("a.jpg") == 1


def someone_elses(card, table):
    table.parent.mkdir()
    table.write_text('"counted by hand"')
    return card


def corrected(card, table):
    run([card], table)
    table.write_bytes(table.read_bytes().replace(b"0.5", b"1", 1))
    return card


def second_card(card, table):
    run([card], table)
    return shutil.copytree(card, card.with_name("other"))


def second_card_in_the_same_place(card, table):
    run([card], table)
    return fill(card, {"a.jpg": 5, 'b "\n.jpg': 5, "100/c.jpg": 5})


def fewer_pictures(card, table):
    run([card], table)
    (card / "a.jpg").unlink()
    return card


@pytest.mark.parametrize(
    "history",
    [someone_elses, corrected, second_card, second_card_in_the_same_place, fewer_pictures],
)
def test_rows_that_cannot_be_made_again_are_dropped_only_on_request(card, table, history):
    source = history(card, table)
    before = table.read_bytes()
    with pytest.raises(InputError, match=r"found\.\w+ .* --overwrite"):
        batch_of([source], table)
    assert table.read_bytes() == before
    run([source], table, overwrite=True)
    run([source], fresh := table.with_stem("fresh"))
    assert table.read_bytes() == fresh.read_bytes() and not run([source], table)


def test_masks_and_detections_resume_apart(card, table, tmp_path):
    run([card], table, masks := tmp_path / "masks")
    before, written = rows(table), (masks / "a.png").stat().st_mtime_ns
    assert before[-1]["mask"] == "100/c.png"
    (masks / "100/c.png").unlink()
    assert run([card], table, masks) == ["100/c.jpg"] and rows(table) == before
    table.unlink()
    assert len(run([card], table, masks)) == 3 and rows(table) == before
    assert (masks / "a.png").stat().st_mtime_ns == written


def test_several_cards_keep_their_names(card, table):
    run([card, shutil.copytree(card, card.with_name("other"))], table)
    assert {"card/a.jpg", "other/a.jpg"} < {row["source"] for row in rows(table)}


def test_names_stay_text_and_still_lead_to_their_files(tmp_path):
    risky = ["=1+1.jpg", "+a.jpg", "-2.jpg", "@a.jpg", "\t=a.jpg", " =a.jpg"]
    plain, latin = ["a,b;=c.jpg", "1.jpg", "été 狐.jpg", "a\r\nb.jpg"], os.fsdecode(b"caf\xe9.jpg")
    card = fill(tmp_path / "card", dict.fromkeys([*risky, *plain, latin], 0))
    run([card], lines := tmp_path / "found.jsonl")
    assert {row["source"] for row in rows(lines)} == {*risky, *plain, latin}
    run([card], sheet := tmp_path / "found.csv")
    expected = {*(f"./{name}" for name in risky), *plain, r"caf\xe9.jpg"}
    assert {row["source"] for row in rows(sheet)} == expected
    assert sheet.read_bytes().startswith(b"\xef\xbb\xbfsource,") and not run([card], sheet)


def test_a_spreadsheet_has_a_row_for_each_object_and_each_empty_picture(tmp_path):
    card = fill(tmp_path / "card", {"a.jpg": 2, "2024-05-01": 0})
    run([card / "a.jpg", card / "2024-05-01"], sheet := tmp_path / "found.csv")
    assert sheet.read_text().splitlines() == [
        "source,frame,time,mask,id,left,top,right,bottom,area,score",
        '"a.jpg",0,0.0,"",1,1,2,3,4,4,0.5',
        '"a.jpg",0,0.0,"",2,1,2,3,4,4,0.5',
        '"./2024-05-01",0,0.0,"","","","","","","",""',
    ]
