import errno
import os

import numpy as np
import pytest

from glmchat.errors import GlmchatError
from glmchat.experts.catalog import BLOCK, Piece
from glmchat.experts.drive import Drive
from glmchat.kernels.host import allocate
from glmchat.units import round_up

DATA = np.random.default_rng(0).bytes(5 * BLOCK + 123)
real_open, real_preadv = os.open, os.preadv


@pytest.fixture
def read(tmp_path):
    path = tmp_path / "shard"
    path.write_bytes(DATA)
    notices = []
    drive = Drive(notices.append)

    def read_to_the_end(needed=4 * BLOCK + 123):
        out = allocate(round_up(needed, BLOCK))
        drive.read(Piece(path, BLOCK, len(out), needed, 0), out)
        return out[:needed].tobytes()

    read_to_the_end.notices, read_to_the_end.drive = notices, drive
    yield read_to_the_end
    drive.close()


def failing(code, times):
    left = iter(range(times))

    def preadv(*arguments):
        if next(left, None) is not None:
            raise OSError(code, os.strerror(code))
        return real_preadv(*arguments)

    return preadv


def test_a_file_that_ends_inside_a_block_is_read_whole(read):
    assert read() == DATA[BLOCK:]


def test_a_refusal_to_open_for_direct_io_is_told_once(read, monkeypatch):
    def refuse(path, flags):
        if flags & os.O_DIRECT:
            raise OSError(errno.EINVAL, "Invalid argument")
        return real_open(path, flags)

    with monkeypatch.context() as patch:
        patch.setattr(os, "open", refuse)
        assert read() == read() == DATA[BLOCK:]
    assert ["direct I/O" in notice.text for notice in read.notices] == [True]


def test_a_refusal_of_the_first_direct_read_is_told_once(read, monkeypatch):
    monkeypatch.setattr(os, "preadv", failing(errno.EINVAL, 1))
    assert read() == read() == DATA[BLOCK:]
    assert len(read.notices) == 1 and not read.drive.is_direct


@pytest.mark.parametrize("most", [BLOCK, BLOCK + 100])
def test_short_reads_are_continued(read, monkeypatch, most):
    monkeypatch.setattr(os, "preadv", lambda *arguments: min(most, real_preadv(*arguments)))
    assert read() == DATA[BLOCK:]


def test_a_failed_read_is_retried(read, monkeypatch):
    monkeypatch.setattr(os, "preadv", failing(errno.EIO, 2))
    assert read() == DATA[BLOCK:]


def test_a_read_that_keeps_failing_names_the_file_and_the_cause(read, monkeypatch):
    monkeypatch.setattr(os, "preadv", failing(errno.EIO, 3))
    with pytest.raises(GlmchatError, match=r"shard at byte 4,096: Input/output error"):
        read()


def test_a_file_that_was_cut_short_is_an_error(read):
    with pytest.raises(GlmchatError, match="ends too early"):
        read(len(DATA))
