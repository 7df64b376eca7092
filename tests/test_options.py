import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from glmchat.options import OPTIONS, ModelOptions, OptionError, ReplyOptions, choose, split
from glmchat.units import format_duration, format_size, parse_size, spell_size


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("76G", 76 << 30),
        ("1.5 TiB", 3 << 39),
        (" 512mb ", 512 << 20),
        ("8\N{NO-BREAK SPACE}GB", 8 << 30),
        (".5k", 512),
        ("100B", 100),
        ("0", 0),
    ],
)
def test_sizes_are_in_binary_units(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "G", "-1G", "1,5G", "1e9", "100", "nan", "9" * 5000 + "G"])
def test_a_size_that_could_be_misread_is_refused(text):
    with pytest.raises(OptionError, match="ram must be a size"):
        ModelOptions(ram=text)


@given(st.integers(0, 2**50), st.sampled_from([1, 1024, 1 << 30]))
def test_a_spelled_size_reads_back_exactly(count, unit):
    assert parse_size(spell_size(count * unit // 2**20)) == count * unit // 2**20


def test_figures_are_rounded_for_reading():
    sizes = [0, 1023, 1024, 2.7 * 2**30, 385 << 30, 2**20 - 1]
    assert ", ".join(map(format_size, sizes)) == "0 B, 1023 B, 1.0 KiB, 2.7 GiB, 385 GiB, 1.0 MiB"
    times = ", ".join(map(format_duration, [0.44, 9.99, 59.7, 185, 7800]))
    assert times == "0.4 s, 10 s, 1 min 0 s, 3 min 5 s, 2 h 10 min"


def test_text_and_python_values_give_the_same_options():
    texts = choose(ModelOptions, {"ram": "1G", "exact": "Yes", "device": "CPU", "ram_slots": "0"})
    assert texts == ModelOptions(ram=1 << 30, exact=True, device="cpu", ram_slots=np.int64(0))
    assert ReplyOptions(stop="END", draft="ngram, mtp") == ReplyOptions(
        stop=["END"], draft="mtp,ngram"
    )
    assert ModelOptions(model=Path("/a")).model == "/a"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", "nan"),
        ("temperature", -1),
        ("top_p", 1.5),
        ("top_k", 2.5),
        ("max_tokens", 0),
        ("max_tokens", True),
        ("rep_penalty", 0),
        ("stop", [""]),
        ("draft", "auto,mtp"),
        ("no_think", "perhaps"),
        ("system", 3),
    ],
)
def test_a_bad_value_names_its_option(name, value):
    with pytest.raises(OptionError, match=f"{name} must be") as refusal:
        ReplyOptions(**{name: value})
    assert refusal.value.name == name


def test_an_unknown_name_gets_the_nearest():
    with pytest.raises(OptionError, match="'temperature'"):
        split({"temprature": 1}, ModelOptions, ReplyOptions)


def test_a_bad_key_is_not_repeated():
    with pytest.raises(OptionError) as refusal:
        OPTIONS["api_key"].parse("secret\0")
    assert "secret" not in str(refusal.value)


_SCALARS = (
    st.text() | st.text("0123456789.eGib-~/:[ ") | st.integers() | st.floats() | st.booleans()
)


@given(_SCALARS | st.lists(_SCALARS, max_size=2))
def test_any_value_is_refused_or_survives_being_saved(value):
    for option in OPTIONS.values():
        try:
            spelled = option.spell(option.parse(value))
        except OptionError:
            continue
        assert option.spell(option.parse(spelled)) == spelled


def test_the_manual_lists_every_option():
    manual = (Path(__file__).parents[1] / "docs/options.md").read_text()
    listed = re.findall(r"^\| `(--[a-z-]+)", manual, re.MULTILINE)
    assert sorted(listed) == sorted(option.flag for option in OPTIONS.values())
