import shutil

import pytest

from mfnet.export.data import DataSplit
from tests.support.models import write_dataset


@pytest.mark.parametrize("count", [8, 13, 40])
@pytest.mark.parametrize("with_validation", [False, True])
def test_no_image_is_in_two_parts(tmp_path, count, with_validation):
    folder, validation = write_dataset(tmp_path / "all", count, shape=(24, 32)), None
    shutil.copy(folder / "Imgs/0.jpg", folder / "Imgs/copy.jpg")
    if with_validation:  # its first image is also among the calibration images
        write_dataset(tmp_path / "more", 1, first=99, shape=(24, 32))
        shutil.copytree(tmp_path / "more", folder, dirs_exist_ok=True)
        validation = write_dataset(tmp_path / "validation", 2, first=99, shape=(24, 32))
    split = DataSplit.of(folder, validation, (32, 32), int8=True, slim=True)
    parts = [split.calibration, split.bias_correction, split.tuning, split.validation]
    names = [{item.name.replace("copy", "0") for item in part} for part in parts]
    assert all(names)
    assert sum(map(len, names)) == len(set.union(*names)) == count + 2 * with_validation
