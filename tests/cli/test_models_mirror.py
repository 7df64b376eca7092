import fcntl
import json
import shutil
from types import SimpleNamespace

import pytest

from glmchat.checkpoint import copying
from glmchat.progress import Progress
from tests.fixtures.ggufs import gguf_model
from tests.fixtures.random_models import random_model

CHUNK = 4096


@pytest.fixture
def model():
    return random_model("glm_moe_dsa")


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    monkeypatch.setattr(copying, "_CHUNK_BYTES", CHUNK)
    return tmp_path / "other drive" / "glm"


def leave_room(monkeypatch, size):
    usage = SimpleNamespace(free=copying._SPARE_BYTES + size)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: usage)


def are_copies(mirror, model):
    return all(copy.read_bytes() == (model / copy.name).read_bytes() for copy in mirror.iterdir())


def test_as_many_shards_as_fit_are_copied_and_the_rest_later(glmchat, model, mirror, monkeypatch):
    with monkeypatch.context() as patch:
        leave_room(patch, 100)
        assert "only 256 MiB is free" in glmchat("models", "mirror", model, mirror).err
        leave_room(patch, max(path.stat().st_size for path in model.glob("*.safetensors")))
        done = glmchat("models", "mirror", model, mirror)
    assert "no room for the other" in done.out and f"--mirror '{mirror}'" in done.out
    assert "add no speed" in done.err
    stamps = {copy: copy.stat().st_mtime_ns for copy in mirror.iterdir()}
    whole = json.loads(glmchat("models", "mirror", model, mirror, "--json").out)
    assert 0 < len(stamps) < whole["copies"] == whole["shards"] and not whole["missing_bytes"]
    assert all(copy.stat().st_mtime_ns == stamp for copy, stamp in stamps.items())
    assert are_copies(mirror, model)


def test_a_stopped_copy_is_carried_on_and_mended(glmchat, model, mirror):
    def stop(event):
        if isinstance(event, Progress) and event.done >= 3 * CHUNK:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        copying.copy_shards(sorted(model.glob("*.safetensors"))[1:2], mirror, stop)
    (partial,) = mirror.iterdir()
    assert partial.suffix == ".partial" and partial.stat().st_size == 3 * CHUNK
    with partial.open("r+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        assert "Another glmchat" in glmchat("models", "mirror", model, mirror).err
        file.seek(CHUNK)
        file.write(bytes(100))  # as after a power cut
        file.truncate(10 << 20)
    assert glmchat("models", "mirror", model, mirror).status == 0
    assert not partial.exists() and are_copies(mirror, model)


def test_a_gguf_is_copied(glmchat, mirror):
    assert glmchat("models", "mirror", file := gguf_model("glm_moe_dsa"), mirror).status == 0
    assert (mirror / file.name).read_bytes() == file.read_bytes()


def test_bad_input_is_refused_and_nothing_is_overwritten(glmchat, model, mirror):
    mirror.mkdir(parents=True)
    (other := mirror / sorted(model.glob("*.safetensors"))[1].name).write_text("another model")
    for name, folder, said in (
        (model, mirror, f"{other} is not a copy"),
        (model, other, "is not a folder"),
        (model, model, "the model's own folder"),
        (model, other / "below", "Cannot write"),
        ("glm-5.2", mirror, "models pull glm-5.2"),
    ):
        done = glmchat("models", "mirror", name, folder)
        assert done.status and said in done.err
    assert [path.read_text() for path in mirror.iterdir()] == ["another model"]
