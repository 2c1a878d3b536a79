"""What a folder of outputs may lose: nothing."""

import hashlib
import json
import shutil
from functools import partial

import pytest

from mfnet import InputError
from mfnet.jobs.batch import Batch
from mfnet.jobs.files import Outcome, plan_jobs
from mfnet.jobs.folder import OutputFolder
from mfnet.jobs.journal import JOURNAL
from mfnet.jobs.search import find_images
from mfnet.jobs.video import VideoOptions


def fill(folder, **files):
    folder.mkdir(parents=True, exist_ok=True)
    for stem, text in files.items():
        (folder / f"{stem}.jpg").write_text(text)
    return folder


def contents(folder):
    files = folder.rglob("*.png")
    return {str(path.relative_to(folder)): path.read_text() for path in files}


def shout(jobs, error=None):
    for job in jobs:
        job.output.parent.mkdir(parents=True, exist_ok=True)
        job.output.write_text("part" if error else job.source.read_text().upper())
        yield Outcome(job, error)


def batch_of(source, output, settings="first", overwrite=False, keep_parts=False):
    jobs = plan_jobs(find_images([source], output), output, ".png")
    return Batch(
        jobs, OutputFolder(output, settings, overwrite=overwrite, keep_parts=keep_parts), None
    )


def run(*folders, work=shout, **options):
    return list(batch_of(*folders, **options).run(work))


@pytest.fixture
def card(tmp_path):
    return fill(tmp_path / "card", a="one", b="two")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def labels(card, out):
    out.mkdir()
    (out / "b.png").write_text("drawn")
    return card


def corrected(card, out):
    run(card, out)
    (out / "b.png").write_text("drawn")
    return card


def second_card(card, out):
    run(card, out)
    return fill(card.with_name("other"), a="three", b="four")


def second_card_in_the_same_place(card, out):
    run(card, out)
    shutil.rmtree(card)
    return fill(card, a="three", b="four")


@pytest.mark.parametrize("history", [labels, corrected, second_card, second_card_in_the_same_place])
def test_what_is_not_ours_is_replaced_only_on_request(card, out, history):
    source = history(card, out)
    before = contents(out)
    with pytest.raises(InputError, match=r"out/[ab]\.png .* --overwrite"):
        batch_of(source, out)
    assert contents(out) == before
    run(source, out, overwrite=True)
    assert contents(out)["b.png"] == (source / "b.jpg").read_text().upper()
    assert not run(source, out)


def test_our_own_files_are_made_again_when_they_are_out_of_date(card, out):
    run(card, out)
    assert len(run(card, out, settings="second")) == 2
    fill(card, a="edited", c="new")
    assert len(run(card, out, settings="second")) == 2
    assert contents(out) == {"a.png": "EDITED", "b.png": "TWO", "c.png": "NEW"}


def test_a_file_that_appears_during_the_work_is_kept(card, out):
    batch = batch_of(card, out)
    labels(card, out)
    assert [bool(outcome.error) for outcome in batch.run(shout)] == [False, True]
    assert contents(out) == {"a.png": "ONE", "b.png": "drawn"}


def test_a_killed_run_resumes_and_leaves_no_drafts(card, out):
    def all_written_before_any_is_reported(jobs):
        yield from list(shout(jobs))

    killed = batch_of(card, out).run(all_written_before_any_is_reported)
    next(killed)
    with (out / JOURNAL).open("a") as journal:
        journal.write('["b.png", "12')
    assert len(run(card, out)) == 1
    assert contents(out) == {"a.png": "ONE", "b.png": "TWO"}
    assert not run(card, out)


def test_a_part_never_replaces_a_finished_file(card, out):
    interrupted = partial(run, card, out, work=partial(shout, error="stopped"), keep_parts=True)
    interrupted()
    interrupted()
    assert contents(out) == {"a.png": "part", "b.png": "part"}
    assert len(run(card, out, keep_parts=True)) == 2
    interrupted(settings="second", overwrite=True)
    assert (contents(out)["a.png"], sorted(contents(out).values())[2:]) == ("ONE", ["part"] * 2)


def test_a_folder_that_release_0_2_0_finished_resumes(card, out):
    out.mkdir()
    with (out / JOURNAL).open("w") as journal:
        for source in card.iterdir():
            (mask := out / f"{source.stem}.png").write_text("old")
            stamps = [(p.stat().st_size, p.stat().st_mtime_ns) for p in (source, mask)]
            digest = hashlib.sha256(repr(["first", source.resolve(), stamps]).encode()).hexdigest()
            print(json.dumps([mask.name, digest[:24]]), file=journal)
    assert not run(card, out)
    assert len(run(card, out, settings="second")) == 2
    as_it_was = "VideoOptions(render='overlay', preset='veryfast', crf=20, rate=Fraction(30, 1))"
    assert (
        repr(VideoOptions().settings) == as_it_was != repr(VideoOptions(temporal="fast").settings)
    )


def test_the_tree_is_mirrored_without_our_own_masks(card):
    fill(card / "100/night", a="three")
    fill(card / ".thumbnails", a="hidden")
    (card / "100/loop").symlink_to(card)
    expected = {"a.png": "ONE", "b.png": "TWO", "100/night/a.png": "THREE"}
    for name in ("masks", "masks", "more masks"):
        run(card, card / name)
        assert contents(card / name) == expected


def test_masks_beside_their_images_are_not_taken_for_images(card):
    run(card, card)
    assert not run(card, card)
