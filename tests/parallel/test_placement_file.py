"""A placement's file: the first release's opens, and a failed write loses nothing."""

import errno
import os
from pathlib import Path

import pytest

from dsv4jax import Placement

RELEASED = Path(__file__).parents[1] / "released" / "placement.json"


def test_the_first_releases_file_opens_whole(tmp_path):
    placement = Placement.load(RELEASED)
    assert placement.experts.tolist() == [[[0, 1, -1], [2, 3, 0]], [[3, 1, 2], [2, 0, -1]]]
    assert placement.counts.tolist() == [[9, 1, 2, 3], [1, 2, 8, 4]]
    placement.save(tmp_path / "again.json")
    assert (tmp_path / "again.json").read_bytes() == RELEASED.read_bytes()


def test_a_full_disk_names_the_file_and_keeps_the_old_one(tmp_path, monkeypatch):
    def write_half(path, text):
        path.write_bytes(text[: len(text) // 2].encode())
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    file = tmp_path / "placement.json"
    file.write_bytes(RELEASED.read_bytes())
    monkeypatch.setattr(Path, "write_text", write_half)
    with pytest.raises(OSError, match=r"No space left on device: '.*placement\.json'$"):
        Placement.in_order(1, 4, 2).save(file)
    assert list(tmp_path.iterdir()) == [file]
    assert file.read_bytes() == RELEASED.read_bytes()
