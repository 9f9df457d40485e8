import os

import pytest

from qtempfusion import QtfError
from qtf_engines.files import staged, write_json


def test_a_failed_write_leaves_the_earlier_file(tmp_path):
    path = tmp_path / "result"
    path.write_text("earlier")

    def fail_halfway():
        with staged(path) as draft:
            draft.write_text("half")
            raise OSError("disk full")

    with pytest.raises(OSError, match="disk full"):
        fail_halfway()
    assert [(item.name, item.read_text()) for item in tmp_path.iterdir()] == [("result", "earlier")]


def test_a_link_is_written_through_and_a_pipe_is_not_replaced(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "target")
    write_json(tmp_path / "link", 1)
    assert (tmp_path / "target").read_text() == "1\n"
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(QtfError, match="device or a pipe"):
        write_json(tmp_path / "pipe", 1)
