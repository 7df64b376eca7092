import json
import os
import re
import shutil

import numpy as np
import pytest

from glmchat.checkpoint.downloading.preset_configs import PRESET_CONFIGS
from glmchat.checkpoint.reading.folder import Checkpoint
from glmchat.checkpoint.reading.predicted import PredictedWeights
from glmchat.cli import main
from glmchat.doctor import forecast, gauges
from glmchat.experts import mirrors, rates
from glmchat.experts.planning import make_plan
from glmchat.experts.rates import Rates
from glmchat.kernels.reference import ReferenceBackend
from glmchat.models.blueprint import Blueprint
from glmchat.models.speeds import SpeedModel
from glmchat.options import ModelOptions
from glmchat.units import parse_size
from tests.checkpoint.hollow import write_hollow
from tests.experts.test_shared_memory import find_spark
from tests.fixtures.ggufs import Editable, gguf_model
from tests.fixtures.random_models import random_model
from tests.fixtures.releases import write_release

G = 1 << 30


@pytest.fixture(autouse=True)
def steady_machine(monkeypatch, tmp_path):
    """A machine with 64 GiB free, a drive of 2 GB/s, memory of 40 and no downloads."""
    monkeypatch.setattr(rates, "_file", lambda: tmp_path / "rates.json")
    monkeypatch.setattr(
        "glmchat.checkpoint.downloading.snapshots.cache_folder", lambda: tmp_path / "hub"
    )
    monkeypatch.setattr(gauges, "disk_rate", lambda folder, report: 2e9)
    monkeypatch.setattr(gauges, "memory_rate", lambda threads: 40e9)
    monkeypatch.setattr("glmchat.doctor.diagnosis.available_ram", lambda: 64 * G)


@pytest.fixture
def doctor(capsys):
    def run(model, *flags, device="cpu", as_json=True):
        with pytest.raises(SystemExit) as stop:
            main(
                ["doctor", "--model", str(model), "--device", device, *flags, *["--json"] * as_json]
            )
        printed = capsys.readouterr().out
        if not as_json:
            return printed
        found = json.loads(printed)
        assert stop.value.code == bool(found["problems"])
        return found

    return run


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(random_model("glm_moe_dsa"), tmp_path / "model")


@pytest.mark.slow
def test_a_full_size_mxfp4_checkpoint_is_indexed_and_planned(doctor, tmp_path):
    found = doctor(write_hollow(tmp_path, PredictedWeights(PRESET_CONFIGS["glm-5.2"]), shards=282))
    model, ram, pace = found["model"], found["plan"]["ram"], found["forecast"]
    assert (model["shards"], model["size_bytes"]) == (282, 437_987_305_472)
    assert (model["experts"], model["expert_bytes"]) == (19_200, 20_054_016)
    parts = ("program", "dense", "kv", "scratch", "expert")
    assert 0 <= ram["budget_bytes"] - sum(ram[f"{part}_bytes"] for part in parts) < G / 10
    assert ram["budget_bytes"] + ram["reserve_bytes"] == 64 * G
    assert pace["ram_hits"] + pace["disk_reads"] == pytest.approx(600)
    assert pace["disk_s"] == pytest.approx(pace["disk_reads"] * 20_054_016 / 2e9)
    assert any("far less disk than their size" in note for note in found["notes"])


def test_a_config_alone_gives_the_plan_of_the_whole_folder(doctor, folder, tmp_path):
    whole = doctor(folder)
    (tmp_path / "bare").mkdir()
    shutil.copy(folder / "config.json", tmp_path / "bare")
    for found in map(doctor, [folder / "config.json", tmp_path / "bare"]):
        assert found["ok"] and found["model"]["is_predicted"]
        assert found["plan"] == whole["plan"]


def test_faulty_shards_are_named_and_the_plan_is_still_shown(doctor, folder):
    gone, short, *_ = sorted(folder.glob("*.safetensors"))
    gone.unlink()
    os.truncate(short, 100)
    assert list(doctor(folder)["model"]["faulty_shards"]) == [gone.name, short.name]
    text = doctor(folder, "--deep", as_json=False)
    for words in (gone.name, "hf download", "expert slots", "tok/s", "--deep needs all"):
        assert words in text


def test_what_cannot_fit_is_a_problem_with_its_numbers_and_cure(doctor, folder):
    found = doctor(folder, "--ram", "100M")
    assert found["plan"] is None
    assert "100 MiB" in found["problems"][0] and "--ram" in found["problems"][0]


def test_a_checkpoint_without_indexers_is_said_to_be_approximate(doctor, tmp_path):
    assert "approximate" in doctor(write_release(tmp_path / "model", "colibri"), as_json=False)


@pytest.mark.parametrize("precision", ["--exact", "--no-exact"])
def test_the_deep_check_passes_on_sound_kernels(doctor, folder, device, precision):
    found = doctor(folder, "--deep", precision, device=device)
    assert found["ok"]
    assert bool(found["bytes_per_s"]["link"]) == (device == "cuda")
    parts = {one["part"].split(",")[0] for one in found["deep"]}
    assert parts >= {"layer 0 MLP", "layer 3 attention", "layer 4 indexer", "layer 1 experts"}


@pytest.mark.parametrize(
    ("operation", "part"),
    [
        ("experts", "experts"),
        ("latent_attention", "attention"),
        ("index_scores", "indexer"),
        ("route", "router"),
    ],
)
def test_the_deep_check_names_a_faulty_kernel(doctor, folder, operation, part, monkeypatch):
    def faulty(self, *arguments):
        getattr(ReferenceBackend, operation)(self, *arguments)
        output = arguments[-2 if operation == "route" else -1]  # a route ends with its bonus
        output[...] *= 1.2

    backend = type("Faulty", (ReferenceBackend,), {operation: faulty})
    monkeypatch.setattr("glmchat.doctor.selfcheck.open_backend", lambda *_: backend(False))
    found = doctor(folder, "--deep")
    assert {one["part"].split()[2] for one in found["deep"] if not one["ok"]} == {f"{part},"}
    assert "disagree" in found["problems"][0]


def test_the_deep_check_tells_damaged_weights_from_faulty_kernels(doctor, folder, monkeypatch):
    monkeypatch.setattr("glmchat.doctor.selfcheck.open_backend", lambda *_: ReferenceBackend(False))
    tensor = Checkpoint(folder).tensors["model.layers.3.mlp.experts.7.down_proj.weight"]
    np.memmap(tensor.path, np.uint8, "r+", tensor.offset, 2)[:] = 0xFF
    (problem,) = doctor(folder, "--deep")["problems"]
    assert "layer 3 experts" in problem and "damaged" in problem


def test_a_preset_is_forecast_before_its_download_if_there_is_room(monkeypatch, tmp_path):
    usage = shutil.disk_usage(tmp_path)._replace(free=100 * G)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    monkeypatch.setattr(forecast, "available_ram", lambda: 32 * G)

    def outlook(model, held=0):
        return forecast.forecast(ModelOptions(model=model, device="cpu"), (0, held))

    assert re.fullmatch(
        r"about .* tok/s after a wait of .* s, limited by memory", outlook("starter").summary
    )
    assert 0 < outlook("glm-4.7-flash").tok_s < outlook("glm-4.7-flash", held=20 * G).tok_s
    assert rates.remembered(tmp_path) == Rates(disk=2e9, memory=40e9)
    assert not outlook("glm-5.2").fits
    assert "only 100 GiB is free" in outlook("glm-5.2").summary


def test_a_gpus_forecast_follows_its_slowest_source():
    options = ModelOptions(cpu_assist="off")
    blueprint = Blueprint(PredictedWeights(PRESET_CONFIGS["glm-4.7-flash"]), options)
    paces = [
        SpeedModel(
            blueprint, make_plan(blueprint.footprint, options, [vram], ram), Rates(), options
        ).decode()
        for vram, ram in [(12 * G, 16 * G), (12 * G, 128 * G), (80 * G, 16 * G)]
    ]
    assert [pace.limit for pace in paces] == ["disk", "PCIe", "memory"]
    assert paces[0].tok_s < paces[1].tok_s < paces[2].tok_s


def test_cpu_assist_counts_as_far_as_the_experts_are_in_ram():
    options = ModelOptions()
    blueprint = Blueprint(PredictedWeights(PRESET_CONFIGS["glm-5.2"]), options)

    def gain(ram):
        plan = make_plan(blueprint.footprint, options, [80 * G], ram)
        alone, helped = (
            SpeedModel(blueprint, plan, Rates(), ModelOptions(cpu_assist=mode)).decode()
            for mode in ("off", "auto")
        )
        return helped.tok_s / alone.tok_s

    assert 1 < gain(100 * G) < 1.05 and 1.5 < gain(512 * G) < 2


@pytest.mark.parametrize("name", ["glm_moe_dsa", "fused"])
def test_a_gguf_is_planned_and_checked(doctor, name):
    found = doctor(gguf_model(name), "--deep", "--exact")
    assert found["ok"] and not found["model"]["is_predicted"] and found["forecast"]["tok_s"] > 0
    assert found["model"]["expert_formats"] == ["bf16"] and len(found["deep"]) > 20


def test_a_ggufs_tokenizer_is_inspected(doctor, tmp_path):
    file = Editable("olmoe").set("tokenizer.ggml.pre", "kimi-k2")
    assert "'kimi-k2', is not supported" in doctor(file.write(tmp_path / "m.gguf"))["problems"][0]
    found = doctor(file.drop("tokenizer.").write(tmp_path / "m.gguf"))
    assert found["ok"] and any("has no tokenizer" in note for note in found["notes"])


def test_a_gguf_preset_is_planned_from_its_mix(doctor):
    found = doctor("glm-5.2-q2")
    assert found["model"]["is_predicted"] and found["model"]["download_bytes"] == 238_600_000_000
    assert found["model"]["expert_formats"] == ["iq2_xxs", "iq3_xxs", "iq4_xs", "iq2_s"]
    assert found["model"]["expert_bytes"] == pytest.approx(11.4e6, rel=0.01)
    assert found["forecast"]["limit"] == "disk"


def what_if(capsys, *flags):
    with pytest.raises(SystemExit) as status:
        main(["doctor", "--model", "glm-5.2", "--what-if", *flags])
    return status.value.code, capsys.readouterr()


def test_what_if_plans_another_machine_and_measures_nothing(capsys, monkeypatch):
    for gauge in "memory_rate", "disk_rate", "gpu_rates":
        monkeypatch.setattr(gauges, gauge, None)
    reference = ["--vram", "23G", "--ram", "100G", "--json", "--drive-gbps"]
    slow, fast = (json.loads(what_if(capsys, *reference, rate)[1].out) for rate in ("3.5", "7"))
    assert fast["ok"] and fast["machine"]["device"] == "cuda"
    assert fast["bytes_per_s"]["disk"] == 7e9 and fast["plan"]["vram"]["budget_bytes"] == 23 * G
    for key in "tok_s", "prefill_tok_s":
        assert 1.6 < fast["forecast"][key] / slow["forecast"][key] < 2.01
    assert fast["forecast"]["first_token_s"] < slow["forecast"]["first_token_s"]
    assert fast["forecast"]["max_seq"] == fast["plan"]["max_seq"] > 32_000


def test_what_if_takes_several_drives_and_says_what_one_more_would_give(capsys):
    reference = ["--vram", "23G", "--ram", "100G", "--drive-gbps"]
    one, two = (json.loads(what_if(capsys, "--json", *reference, r)[1].out) for r in ("7", "7,7"))
    assert [drive["bytes_per_s"] for drive in two["drives"]] == [7e9, 7e9]
    faster = {key: two["forecast"][key] for key in ("tok_s", "prefill_tok_s")}
    assert one["forecast"]["with_another_drive"] == faster
    assert 1.6 < faster["tok_s"] / one["forecast"]["tok_s"] < 2
    text = what_if(capsys, *reference, "7,3.5")[1].out
    assert "disk 10.5 GB/s" in text and "One more drive" in text


def test_a_mirror_counts_for_the_shards_that_it_has(doctor, folder, tmp_path, monkeypatch):
    mirror = shutil.copytree(folder, tmp_path / "mirror")
    flags = "--ram-slots", "0", "--mirror", str(mirror)
    found = doctor(folder, *flags)
    assert found["bytes_per_s"]["disk"] == 2e9 and "adds no speed" in found["notes"][0]
    monkeypatch.setattr(
        mirrors, "Mirror", lambda *parts, real=mirrors.Mirror: real(*parts[:2], True)
    )
    whole = doctor(folder, *flags)
    assert whole["bytes_per_s"]["disk"] == pytest.approx(4e9)
    options = ModelOptions(model=folder, device="cpu", ram_slots=0, mirror=mirror)
    assert forecast.forecast(options).tok_s == pytest.approx(whole["forecast"]["tok_s"])
    first, second, *_ = sorted(mirror.glob("*.safetensors"))
    first.unlink()
    assert 2e9 < doctor(folder, *flags)["bytes_per_s"]["disk"] < 3.9e9
    assert f"2.0 GB/s, {mirror}, a mirror of" in doctor(folder, *flags, as_json=False)
    os.truncate(second, 5)
    assert f"{second} is not a copy" in doctor(folder, *flags)["problems"][0]


def test_what_if_shows_each_gpu(capsys):
    machine = ["--ram", "100G", "--drive-gbps", "7", "--vram"]
    one, two = (
        json.loads(what_if(capsys, *machine, n, "--json")[1].out) for n in ("23G", "23G,11G")
    )
    assert [gpu["budget_bytes"] for gpu in two["plan"]["further_vram"]] == [11 * G]
    assert two["forecast"]["disk_reads"] < one["forecast"]["disk_reads"]
    assert "GPU 0 GPU 1 RAM" in " ".join(what_if(capsys, *machine, "23G,11G")[1].out.split())


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--vram", "23G"], "needs --ram"),
        (["--gpus", "0,1", "--ram", "64G"], "and --vram if"),
        (["--ram", "64G", "--deep"], "cannot go with --what-if"),
        (["--ram", "64G", "--drive-gbps", "nan"], "--drive-gbps|number of GB/s"),
        (["--ram", "64G", "--drive-gbps", "7,"], "such as 7 or 7,3.5"),
        (["--vram", "2G", "--ram", "64G"], "needs at least"),
    ],
)
def test_what_if_names_what_is_wrong(capsys, flags, said):
    status, printed = what_if(capsys, *flags)
    assert status and re.search(said, printed.out + printed.err)


@pytest.mark.parametrize("vram", ["7G", "15G"])
def test_a_refusal_names_the_least_ram_for_that_card(capsys, vram):
    said = what_if(capsys, "--vram", vram, "--ram", "3G")[1].out
    least = parse_size(re.search(r"Try --ram (\w+)", said)[1]) >> 20
    assert not what_if(capsys, "--vram", vram, "--ram", f"{least}M")[0]
    assert what_if(capsys, "--vram", vram, "--ram", f"{least - 256}M")[0]


@pytest.mark.parametrize(("drives", "limit"), [("7", "disk"), ("7,7", "PCIe")])
def test_the_limit_is_the_busier_of_link_and_drives(capsys, drives, limit):
    printed = what_if(capsys, "--vram", "7G", "--ram", "56G", "--drive-gbps", drives)[1]
    assert f"limited by {limit}" in printed.out


def test_memory_that_the_gpu_shares_is_shown_once(doctor, monkeypatch):
    monkeypatch.setattr("glmchat.kernels.devices.find_gpu", find_spark)
    monkeypatch.setattr("glmchat.kernels.devices.count_gpus", lambda: 1)
    monkeypatch.setattr(gauges, "gpu_rates", lambda gpu, report: (50e9, 250e9))
    plan = doctor("glm-5.2", device="cuda")["plan"]
    tiers = plan["vram"], plan["ram"]
    assert sum(tier["budget_bytes"] + tier["reserve_bytes"] for tier in tiers) == 64 * G
    printed = doctor("glm-5.2", device="cuda", as_json=False)
    assert "GB10, which shares the RAM" in printed
