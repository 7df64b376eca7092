"""Copies of the shards on further drives change speed, and never the answer."""

import os
import resource
import shutil
from contextlib import closing

import numpy as np
import pytest

from glmchat import settings
from glmchat.bench.rehearsal.drives import SimulatedDrive
from glmchat.checkpoint.copies import find_copies
from glmchat.errors import ExpertReadError, GlmchatError
from glmchat.experts.catalog import BLOCK, Piece
from glmchat.experts.drive_loads import DriveLoads
from glmchat.experts.mirrored_readers import MirroredReaders
from glmchat.experts.mirrors import open_mirrors
from glmchat.kernels.host import allocate
from glmchat.models.loading import load_model
from glmchat.options import ModelOptions
from glmchat.progress import Notice, ignore
from tests.experts import double
from tests.experts.test_changed_shards import overwrite
from tests.experts.test_placement import converse
from tests.fixtures.ggufs import gguf_model
from tests.fixtures.random_models import random_model

MIB = 1 << 20


@pytest.fixture
def folders(tmp_path, monkeypatch):
    """A model and two copies of it, whose small experts are cut up as large ones are."""
    monkeypatch.setattr("glmchat.experts.drive_loads._LEAST_SHARE", BLOCK)
    model = random_model("glm_moe_dsa")
    return [shutil.copytree(model, tmp_path / name) for name in ("model", "one", "two")]


@pytest.fixture(scope="module")
def expected():
    with load(random_model("glm_moe_dsa")) as model:
        return converse(model)


def load(model, *mirrors, notices=None, device="cpu"):
    def report(event):
        if notices is not None and isinstance(event, Notice) and "adds no speed" not in event.text:
            notices.append(event.text)

    slots = {"ram_slots": 0, "vram_slots": 0, "cpu_assist": "off"}
    return closing(
        load_model(ModelOptions(model=model, mirror=mirrors, device=device, **slots), report)
    )


def shards(folder):
    return sorted(folder.glob("*.safetensors"))


@pytest.mark.parametrize("device_name", ["cpu", "cuda"])
def test_whole_and_partial_mirrors_give_the_same_logits(
    folders, expected, monkeypatch, device_name
):
    double.install(monkeypatch, delay=0.0005)
    shards(folders[2])[0].unlink()
    with load(*folders, device=device_name) as model:
        np.testing.assert_array_equal(converse(model), expected)
        loads = model.experts.mover.readers.loads
        assert all(loads.read_bytes) and not any(loads.queued_bytes)


def test_a_gguf_is_mirrored(tmp_path):
    shutil.copy(file := gguf_model("glm_moe_dsa"), tmp_path)
    with load(file) as alone, load(file, tmp_path) as mirrored:
        np.testing.assert_array_equal(converse(mirrored), converse(alone))
        assert all(mirrored.experts.mover.readers.loads.read_bytes)


@pytest.mark.parametrize("failing", [0, 1], ids=["the model's", "the mirror"])
@pytest.mark.parametrize("fault", [lambda path: os.truncate(path, 9), os.unlink, overwrite])
def test_a_drive_that_fails_is_dropped_and_the_reply_goes_on(folders, expected, failing, fault):
    notices = []
    with load(*folders[:2], notices=notices) as model:
        model.prefill(model.open_context(), [1, 2, 3])
        for shard in shards(folders[failing]):
            fault(shard)
        np.testing.assert_array_equal(converse(model), expected)
        assert model.problem() is None and len(model.experts.mover.readers.drives) == 1
    (notice,) = notices
    assert str(folders[failing]) in notice and "dropped" in notice


def test_a_shard_that_fails_everywhere_fails_the_request(folders):
    with load(*folders[:2]) as model:
        for shard in shards(folders[0]) + shards(folders[1]):
            os.truncate(shard, 9)
        assert str(folders[0]) in model.problem()
        with pytest.raises(ExpertReadError, match=str(folders[0])):
            converse(model)
        assert str(folders[0]) in model.problem()


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        (overwrite, "its bytes differ"),
        (lambda path: os.truncate(path, 9), "it has 9 bytes"),
        (lambda path: path.unlink() or path.mkdir(), "not a file"),
        (lambda path: path.unlink() or path.symlink_to("gone"), "not a file"),
    ],
)
def test_a_copy_that_is_not_the_same_weights_is_refused_by_name(folders, fault, said):
    fault(wrong := shards(folders[1])[1])
    with pytest.raises(GlmchatError, match=f"{wrong} is not a copy of .*{said}"):
        load(*folders)


def test_a_large_copy_that_was_not_filled_in_is_refused(tmp_path):
    (tmp_path / "mirror").mkdir()
    shard, copy = tmp_path / "shard", tmp_path / "mirror/shard"
    shard.write_bytes(data := np.random.default_rng(0).bytes(8 * MIB))
    copy.write_bytes(data)
    assert find_copies([shard], copy.parent) == {shard: copy}
    copy.write_bytes(data[: 3 * MIB] + bytes(MIB // 2) + data[7 * MIB // 2 :])
    with pytest.raises(GlmchatError, match="its bytes differ"):
        find_copies([shard], copy.parent)


def test_a_mirror_that_is_missing_is_refused_and_an_empty_one_is_told_of(folders, tmp_path):
    with pytest.raises(GlmchatError, match="is not a folder"):
        load(folders[0], tmp_path / "unmounted")
    notices = []
    with load(folders[0], tmp_path, notices=notices) as model:
        assert len(model.experts.mover.readers.drives) == 1
    assert "none of this model's shards" in notices[0]


def test_the_limit_on_open_files_is_raised_for_the_copies(folders, monkeypatch):
    limits = []
    monkeypatch.setattr(resource, "getrlimit", lambda _: (200, 4096))
    monkeypatch.setattr(resource, "setrlimit", lambda _, limit: limits.append(limit))
    for count in 1, 3:
        open_mirrors(folders[1:count], shards(folders[0]), ignore)
    assert limits == [(256 + count * len(shards(folders[0])), 4096) for count in (1, 3)]


def test_mirrors_are_saved_in_the_settings(tmp_path):
    settings.save({"mirror": [tmp_path / "a", "/b"]})
    assert list(map(str, settings.resolve(["mirror"], {})["mirror"])) == [f"{tmp_path}/a", "/b"]


def run_drives(loads, rates, experts):
    """Read one expert at a time from drives of these rates, and return each one's share."""
    before, now = np.array(loads.read_bytes), max(loads._last_ended)
    for _ in range(experts):
        shares = loads.share_out(20 * MIB, range(len(rates)))
        ends = {drive: now + round(size / rates[drive]) for drive, size in shares.items()}
        for drive, size in shares.items():
            loads.note_end(drive, size, now, ends[drive])
        now = max(ends.values()) + 1_000_000
    return (loads.read_bytes - before) / (20 * MIB * experts)


def test_reads_are_shared_by_measured_rates_and_follow_a_change():
    loads = DriveLoads(2)
    assert run_drives(loads, (7, 3.5), 100) == pytest.approx([2 / 3, 1 / 3], abs=0.01)
    run_drives(loads, (7, 0.001), 100)
    assert run_drives(loads, (7, 0.001), 100)[1] < 0.001
    run_drives(loads, (7, 7), 3000)
    assert run_drives(loads, (7, 7), 100) == pytest.approx([0.5, 0.5], abs=0.01)


def test_more_reads_than_the_table_holds_all_arrive_from_two_drives(tmp_path):
    (shard := tmp_path / "shard").write_bytes(data := np.random.default_rng(0).bytes(BLOCK))
    out, arrivals = allocate(5000 * BLOCK), []
    with closing(MirroredReaders([SimulatedDrive(1e10, False) for _ in range(2)])) as readers:
        for key in range(5000):
            readers.start(key, [Piece(shard, 0, BLOCK, BLOCK, key * BLOCK)], out.ctypes.data)
        while len(arrivals) < 5000:
            arrivals += readers.receive(blocks=True)
    assert out.tobytes() == data * 5000 and not any(error for _, _, error in arrivals)
