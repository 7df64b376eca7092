import errno
import itertools
import os
import threading
import time
from datetime import datetime
from pathlib import Path

import filelock
import pytest
from hypothesis import given
from hypothesis import strategies as st

from glmchat.batch.deadline import Deadline
from glmchat.batch.folder import OutputFolder
from glmchat.batch.jobs import Names
from glmchat.engine.messages import Finished
from glmchat.engine.running.scheduler import Scheduler
from glmchat.engine.running.thread import Engine
from glmchat.engine.stream import EventStream
from glmchat.errors import GlmchatError
from glmchat.kernels.base import PAGE_TOKENS
from glmchat.store.library import Library
from tests.fixtures.recorded import TINY_GLM

GREEDY = ("--temperature", 0, "--no-think")
ANSWERS = {"hi.md": "Hello! How can I help?\n", "sum.txt.md": "The answer is 4.\n"}


@pytest.fixture
def files():
    Path("hi").write_text("Hi\n")
    Path("sum.txt").write_bytes("What is 2+2?\r\n".encode("utf-16"))
    return "hi", "sum.txt"


def results(out="out"):
    return {path.name: path.read_text() for path in Path(out).glob("[!.]*")}


def test_each_file_gets_a_result_from_one_load_and_leaves_no_kv(batch, files, submitted):
    result = batch(*files, *GREEDY, as_json=False)
    assert (result.status, results(), submitted.loads) == (0, ANSWERS, 1)
    assert "2 jobs: 2 done." in result.out and "2 jobs to run" in result.err
    assert "Estimate: " in result.err and " left\n" in result.err
    assert os.listdir(Library(None).folder) == []


def begin_with_jobs(monkeypatch, count):
    """Give the first sweep exactly `count` jobs, however their threads are scheduled."""
    arrivals, has_swept = itertools.count(), threading.Event()

    def submit(engine, request, real=Engine.submit):
        if next(arrivals) >= count:
            assert has_swept.wait(300)
        return real(engine, request)

    def advance(scheduler, real=Scheduler.advance):
        if has_swept.is_set() or len(scheduler.jobs) == count:
            real(scheduler)
        if scheduler.totals.prefilled_tokens:
            has_swept.set()

    monkeypatch.setattr(Engine, "submit", submit)
    monkeypatch.setattr(Scheduler, "advance", advance)


@pytest.mark.parametrize(("slots", "together"), [(1, 1), (3, 1), (3, 2), (3, 3)])
def test_the_prompt_comes_first_and_is_read_once(batch, monkeypatch, slots, together):
    totals, close = [], Engine.close
    monkeypatch.setattr(Engine, "close", lambda it: (totals.append(it.telemetry()), close(it)))
    begin_with_jobs(monkeypatch, together)
    for name in "abc":
        Path(name).write_text(f"{name}, b, c, d, e, f, g. " * 20)
    result = batch(*"abc", "--prompt", "Count to ten. " * 20, "--slots", slots, "--max-tokens", 2)
    reused = sum(job["prompt_tokens"] for job in result.json["jobs"]) - totals[0].prefilled_tokens
    common = 115  # rows of KV: the template's start and the prompt
    in_one_sweep = common // PAGE_TOKENS * PAGE_TOKENS
    assert reused == (together - 1) * in_one_sweep + (3 - together) * common


def test_only_what_changed_is_done_again(batch, files, submitted):
    batch(*files, *GREEDY)
    assert batch(*files, *GREEDY, "--draft", "off", "--slots", 1).ran == []
    assert submitted.loads == 1
    Path("hi").write_text("Who are you?")
    assert batch(*files, *GREEDY).ran == ["hi"] and "tiny GLM" in results()["hi.md"]
    Path("out/sum.txt.md").unlink()
    assert batch(*files, *GREEDY).ran == ["sum.txt"]
    Path("out/.glmchat/hi.json").write_text("{")
    assert batch(*files, *GREEDY).ran == ["hi"]
    Path("rule").write_text('root ::= "a"')
    for change in (["--prompt", "Say"], ["--exact"], ["--grammar", "rule"]):
        batch(*files, *GREEDY)
        assert batch(*files, *GREEDY, *change).ran == list(files)
    Path("rule").write_text('root ::= "b"')
    batch(*files, *GREEDY, "--grammar", "rule")
    assert set(results().values()) == {"b\n"}


def test_a_reply_that_is_cut_short_is_marked_and_a_higher_limit_redoes_only_that(batch, files):
    Path("hi").write_text("Who are you?")
    for ran in (list(files), []):
        result = batch(*files, *GREEDY, "--max-tokens", 9)
        assert (result.status, result.ran) == (5, ran)
        assert result.statuses == {"hi": "cut_short", "sum.txt": "done"}
    assert results()["hi.md"].endswith("*(The reply was cut short by --max-tokens.)*\n")
    assert "cut short  hi: " in batch(*files, *GREEDY, "--max-tokens", 9, as_json=False).out
    result = batch(*files, *GREEDY, "--max-tokens", 50)
    assert (result.status, result.ran) == (0, ["hi"])


def test_bad_inputs_are_named_before_the_load_and_the_rest_run(batch, files):
    Path("blank").write_text(" \n")
    Path("long").write_text("word " * 300)
    Path("binary").write_bytes(bytes(range(256)))
    result = batch("blank", "long", "binary", "gone", *files, *GREEDY, "--max-seq", 128)
    assert list(result.statuses.values()) == ["empty", "oversized", *["failed"] * 2, *["done"] * 2]
    assert (result.status, results()) == (4, ANSWERS)
    before_load = result.err.partition("Running on")[0]
    assert all(f" {name}: " in before_load for name in ("blank", "long", "binary", "gone"))


def test_a_dry_run_counts_the_tokens_and_neither_loads_nor_writes(batch, files, submitted):
    planned = batch(*files, "--dry-run", "--max-tokens", 40)
    assert (planned.status, submitted.loads, Path("out").exists()) == (0, 0, False)
    estimate = planned.json["estimate"]
    assert estimate["prefill_s"] > 0 < estimate["decode_s"] and estimate["reply_tokens"] == 40
    batch(*files, "--max-tokens", 40)
    read = batch(*files, "--max-tokens", 40)  # these counts are the engine's
    assert [job["prompt_tokens"] for job in read.json["jobs"] if job["is_earlier"]] == [
        job["prompt_tokens"] for job in planned.json["jobs"]
    ]


def test_a_dry_run_downloads_the_tokenizer_and_no_weights(batch, files, request):
    hub = request.getfixturevalue("hub")
    planned = batch(*files, "--dry-run", "--model", hub.publish("someone/tiny", TINY_GLM))
    assert planned.jobs == batch(*files, "--dry-run").jobs and not hub.shard_downloads


@pytest.mark.parametrize("error", [GlmchatError("A shard is gone."), ValueError("A bug.")])
def test_a_job_that_fails_in_the_engine_ends_no_other(batch, files, monkeypatch, error):
    def submit(engine, request, real=Engine.submit):
        if request.messages[0]["content"] == "Hi":
            raise error
        return real(engine, request)

    with monkeypatch.context() as patch:
        patch.setattr(Engine, "submit", submit)
        result = batch(*files, *GREEDY)
    assert (result.status, list(results())) == (4, ["sum.txt.md"])
    assert str(error) in result.jobs["hi"]["problem"]
    assert batch(*files, *GREEDY).ran == ["hi"]


def test_a_full_disk_leaves_no_part_of_a_result(batch, files, monkeypatch):
    def refuse(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", refuse)
        result = batch(*files, *GREEDY)
    assert (result.status, results()) == (4, {}) and "No space" in result.jobs["hi"]["problem"]
    assert (batch(*files, *GREEDY).status, results()) == (0, ANSWERS)


def test_a_users_file_is_not_overwritten_and_results_do_not_become_inputs(batch, files):
    Path("hi.md").write_text("mine")
    batch(*files, *GREEDY, out=".")
    result = batch(*files, "sum.txt.md", ".", *GREEDY, out=".")
    assert result.statuses == {"hi": "failed", "sum.txt": "done"}
    assert Path("hi.md").read_text() == "mine"


def test_files_of_one_name_get_different_results(batch):
    paths = ["a/x/f", "b/x/f", "b/y/f", "b/y/g", "b/y/../y/g"]
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("Hi")
    assert list(batch(*paths, "--dry-run").jobs) == ["a-x-f", "b-x-f", "y-f", "g"]


@given(st.lists(st.text("aA./\0\ud800é", max_size=3) | st.text(min_size=200)))
def test_any_texts_give_distinct_and_plain_file_names(texts):
    names = list(map(Names().take, texts))
    assert len({name.casefold() for name in names}) == len(texts)
    assert all(Path(name).name == name and len(name.encode()) < 200 for name in names)
    assert not any("\0" in name or name == ".." for name in names)


def test_two_batches_do_not_share_a_folder(batch, files):
    Path("out/.glmchat").mkdir(parents=True)
    with filelock.FileLock("out/.glmchat/lock"):
        result = batch(*files)
    assert result.status == 1 and "Another batch" in result.err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "in one way"),
        (["hi", "--jsonl", "hi"], "in one way"),
        (["--jsonl", "hi", "--prompt", "x"], "Leave out --prompt"),
        (["--commits", "HEAD"], "needs a range and a prompt"),
        (["--commits", "--all", "--prompt", "x"], "git says"),
        (["hi", "--until", "25:00"], "time of day"),
        (["hi", "--effort", "huge"], "no effort"),
        (["hi", "--grammar", "hi"], "GBNF"),
        (["hi", "--out", "hi"], "Cannot write"),
    ],
)
def test_a_mistake_in_the_command_is_refused_once(batch, files, submitted, arguments, cause):
    result = batch(*arguments)
    assert (result.status, result.out, submitted.loads) == (1, "", 0) and cause in result.err


@pytest.mark.parametrize(("text", "hours"), [("07:00", 9), ("7am", 9), ("23:30", 1.5)])
def test_until_means_the_next_such_time(monkeypatch, text, hours):
    monkeypatch.setattr(time, "time", datetime(2027, 1, 15, 22).timestamp)
    assert Deadline(text).seconds_left == hours * 3600


def test_until_stops_before_its_time_and_the_next_run_does_the_rest(batch, files, monkeypatch):
    now, write = [datetime(2027, 1, 15, 22)], OutputFolder.write_result

    def write_and_let_the_night_pass(*arguments):
        write(*arguments)
        now[0] = datetime(2027, 1, 16, 6, 59, 55)

    def submit(engine, request, real=Engine.submit):
        is_first = request.messages[0]["content"] == "Hi"
        return real(engine, request) if is_first else cancellable()

    def cancellable():
        stream = EventStream(on_cancel=lambda: stream.put(Finished("", "", "cancelled")))
        return stream

    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: now[0].timestamp())
        patch.setattr(OutputFolder, "write_result", write_and_let_the_night_pass)
        patch.setattr(Engine, "submit", submit)
        first = batch(*files, *GREEDY, "--until", "07:00")
    assert first.status == 3 and "07:00 on Saturday" in first.err
    assert first.statuses == {"hi": "done", "sum.txt": "unfinished"}
    assert (batch(*files, *GREEDY).ran, results()) == (["sum.txt"], ANSWERS)
