import io
import json
import os
import shutil
import sys
from dataclasses import replace

import huggingface_hub
import pytest

from glmchat import paths
from glmchat.checkpoint.downloading import presets
from glmchat.cli import main
from tests.checkpoint.conftest import folder, hub  # noqa: F401
from tests.checkpoint.test_gguf_hub import REPO, SPLITS, published  # noqa: F401
from tests.fixtures.ggufs import Editable, gguf_model, mtp_apart

# ruff: noqa: F811

SPLIT, SINGLE = f"{REPO}:UD-IQ2_M", f"{REPO}:Q8_0"


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch, hub):
    monkeypatch.setenv("HOME", str(home := tmp_path / "home"))
    monkeypatch.setenv("LLAMA_CACHE", str(home / "llama"))
    monkeypatch.delenv("OLLAMA_MODELS", raising=False)
    service = "glmchat.checkpoint.inventory.other_programs._OLLAMA_SERVICE"
    monkeypatch.setattr(service, home / "service")
    return home


@pytest.fixture
def listed(glmchat):
    return lambda: {m["name"]: m for m in json.loads(glmchat("models", "--json").out)["models"]}


def put(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data if isinstance(data, bytes) else json.dumps(data).encode())
    return path


def size_of(root):
    return sum(p.stat().st_size for p in root.rglob("*") if p.is_file() and not p.is_symlink())


def test_a_quant_is_pulled_listed_and_deleted_apart_from_its_neighbour(
    glmchat, listed, hub, published, tmp_path
):
    hub.publish(REPO, published)
    assert "no models yet" in glmchat("models").out
    path = json.loads(glmchat("models", "pull", f"{REPO}:ud-iq2_m", "--json").out)
    assert path["path"].endswith(SPLITS[0]) and glmchat("models", "pull", SINGLE).status == 0
    size = size_of(published / "UD-IQ2_M")
    assert listed().keys() == {SPLIT, SINGLE} and listed()[SPLIT]["size_bytes"] == size
    before = size_of(tmp_path / "hub")
    deleted = json.loads(glmchat("models", "rm", SPLIT, "--yes", "--json").out)
    assert deleted == {"deleted": [SPLIT], "freed_bytes": size}
    assert before - size_of(tmp_path / "hub") == size
    assert listed().keys() == {SINGLE} and presets.is_on_disk(SINGLE)
    assert not huggingface_hub.scan_cache_dir(tmp_path / "hub").warnings
    glmchat("models", "rm", SINGLE, "-y")
    assert not list(tmp_path.glob("hub/**/models--*")) + list(tmp_path.glob("cache/downloads/*"))


def test_conversions_the_rehearsal_and_kv_are_counted(glmchat, hub, folder, monkeypatch, tmp_path):
    preset = replace(presets.PRESETS["starter"], repo=hub.publish("someone/tiny", folder))
    monkeypatch.setitem(presets.PRESETS, "starter", preset)
    glmchat("models", "pull", "starter")
    rehearsal = put(paths.cache_dir() / "rehearsal-experts-UD-IQ2_M.bin", bytes(5000))
    sessions = shutil.copytree("sessions/v1", tmp_path / "sessions")
    found = json.loads(glmchat("models", "list", "--json", "--sessions-dir", sessions).out)
    (starter,) = found["models"]
    converted, kv = size_of(preset.converted_folder), size_of(sessions / "sample/kv")
    assert (starter["name"], starter["converted_bytes"]) == ("starter", converted)
    assert starter["size_bytes"] == converted + size_of(folder)
    assert (found["rehearsal_bytes"], found["kv_bytes"]) == (5000, kv)
    assert found["total_bytes"] == starter["size_bytes"] + 5000 + kv
    assert glmchat("models", "rm", "Starter", "rehearsal", "-y").status == 0
    assert not (presets.is_on_disk("starter") or rehearsal.exists())


def test_a_conversion_is_not_deleted_by_the_name_of_anothers_download(
    glmchat, listed, hub, folder, monkeypatch
):
    put(folder / "tokenizer.json", {})
    preset = replace(presets.PRESETS["starter"], repo=hub.publish("someone/tiny", folder))
    monkeypatch.setitem(presets.PRESETS, "starter", preset)
    for file in folder.iterdir():
        huggingface_hub.hf_hub_download(preset.repo, file.name)
    assert "not converted yet" in glmchat("models", "mirror", "starter", folder / "copy").err
    glmchat("models", "pull", "starter")
    assert "did not download" in glmchat("models", "rm", "-y", preset.repo).err
    assert set(listed()) == {"starter", preset.repo}


@pytest.mark.parametrize(("answer", "is_kept"), [("\n", True), ("", True), ("Y\n", False)])
def test_rm_asks_first(glmchat, hub, published, monkeypatch, capsys, answer, is_kept):
    hub.publish(REPO, published)
    glmchat("models", "pull", SINGLE)
    assert "add --yes" in glmchat("models", "rm", SINGLE, stdin=b"y\n").err
    assert "no model 'typo'" in glmchat("models", "rm", "-y", SINGLE, "typo").err
    monkeypatch.setattr(sys, "stdin", terminal := io.StringIO(answer))
    terminal.isatty = lambda: True
    with pytest.raises(SystemExit):
        main(["models", "rm", SINGLE])
    assert f"Delete {SINGLE} (" in capsys.readouterr().err
    assert presets.is_on_disk(SINGLE) == is_kept


def test_other_programs_usable_files_are_listed_and_never_deleted(
    glmchat, listed, hub, published, home, tmp_path
):
    good = gguf_model("olmoe").read_bytes()
    studio = put(home / ".lmstudio/models/a/b/usual-Q4_0.gguf", good)
    put(home / ".lmstudio/settings.json", {"downloadsFolder": str(tmp_path / "drive")})
    moved = shutil.copytree(published / "UD-IQ2_M", tmp_path / "drive/a/b") / SPLITS[0][9:]
    llama = put(home / "llama/a_b_c\x1b[2J.gguf", good)
    (home / "llama/same.gguf").symlink_to(studio)
    put(home / "llama/cut.gguf", good[:-100])
    put(home / "llama/lone-00002-of-00002.gguf", good)
    os.mkfifo(home / "llama/pipe.gguf")
    (dense := Editable("olmoe")).architecture = "llama"
    dense.write(home / "llama/dense.gguf")
    blob = put(home / f".ollama/models/blobs/sha256-{'a' * 64}", good)
    layer = {"mediaType": "application/vnd.ollama.image.model", "digest": f"sha256:{'a' * 64}"}
    manifests = home / ".ollama/models/manifests/registry.ollama.ai/library"
    put(manifests / "olmoe/latest", {"layers": [layer]})
    put(manifests / "broken/latest", {"layers": [7]})
    cached = huggingface_hub.hf_hub_download(hub.publish(REPO, published), "tiny-Q8_0.gguf")
    owners = {studio: "LM Studio", moved: "LM Studio", llama: "llama.cpp", blob: "Ollama"}
    owners = {str(path): owner for path, owner in owners.items()} | {SINGLE: "hub cache"}
    assert {name: model["owner"] for name, model in listed().items()} == owners
    assert listed()[str(moved)]["size_bytes"] == size_of(moved.parent)
    text = glmchat("models").out
    assert "(olmoe:latest)" in text and "\x1b" not in text
    glmchat("models", "pull", SINGLE)
    for name, reason in {
        studio: "belongs to LM Studio",
        "olmoe:latest": "belongs to Ollama",
        SINGLE: f"hf cache rm model/{REPO}",
        cached: "did not download",
        published: "did not download",
    }.items():
        refused = glmchat("models", "rm", "--yes", name)
        assert refused.status == 1 and reason in refused.err
    assert listed().keys() == owners.keys()


def test_a_blob_stays_while_another_programs_snapshot_links_to_it(glmchat, listed, hub, published):
    hub.publish(REPO, published)
    glmchat("models", "pull", SINGLE)
    put(published / "README.md", b"new")
    theirs = huggingface_hub.hf_hub_download(hub.publish(REPO, published), "tiny-Q8_0.gguf")
    assert "freed 0 B" in glmchat("models", "rm", "-y", SINGLE).out
    assert os.path.isfile(theirs) and listed()[SINGLE]["owner"] == "hub cache"


def test_an_mtp_file_comes_with_a_quant_and_goes_with_the_last_one(glmchat, hub, tmp_path):
    model, layer = mtp_apart("glm4_moe")
    layer.write(tmp_path / "air/mtp-air-Q4_0.gguf")
    for quant in "Q4_K_M", "Q5_K_M":
        model.set("general.name", quant).write(tmp_path / f"air/air-{quant}.gguf")
    hub.publish(REPO, tmp_path / "air")
    for quant in "Q4_K_M", "Q5_K_M":
        glmchat("models", "pull", f"{REPO}:{quant}")
    assert hub.downloads == ["mtp-air-Q4_0.gguf", "air-Q4_K_M.gguf", "air-Q5_K_M.gguf"]
    glmchat("models", "rm", "-y", f"{REPO}:Q4_K_M")
    assert json.loads(glmchat("models", "info", "--json", f"{REPO}:Q5_K_M").out)["has_mtp"]
    glmchat("models", "rm", "-y", f"{REPO}:Q5_K_M")
    assert not list(tmp_path.glob("hub/models--*"))


def test_info_describes_a_model_before_and_after_its_download(glmchat, hub, published):
    hub.publish(REPO, published)
    before = json.loads(glmchat("models", "info", SPLIT, "--json").out)
    assert before["download_bytes"] == size_of(published / "UD-IQ2_M") and not hub.downloads
    assert (before["type"], before["has_mtp"], before["folder"]) == ("glm_moe_dsa", True, None)
    glmchat("models", "pull", SPLIT)
    assert "/UD-IQ2_M\n" in glmchat("models", "info", SPLIT).out
    assert "8 of 256" in glmchat("models", "info", "glm-5.2-q2").out
