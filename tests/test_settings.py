import pytest
from hypothesis import given
from hypothesis import strategies as st

from glmchat import settings
from glmchat.errors import GlmchatError
from glmchat.options import OPTIONS
from glmchat.paths import config_file


def configure(text, encoding="utf-8"):
    config_file().parent.mkdir(parents=True, exist_ok=True)
    config_file().write_bytes(text.encode(encoding))


def test_a_flag_beats_the_environment_which_beats_the_file(monkeypatch):
    configure("seed = 1\ntop_k = 1\nmax-tokens = 1\nthreads = 1\n")
    monkeypatch.setenv("GLMCHAT_SEED", "2")
    monkeypatch.setenv("GLMCHAT_TOP_K", "2")
    monkeypatch.setenv("GLMCHAT_THREADS", "")
    values = settings.resolve(OPTIONS, {"seed": "3"})
    assert values == {"seed": 3, "top_k": 2, "max_tokens": 1, "threads": 1}


def test_an_error_names_where_the_value_came_from(monkeypatch):
    configure("ram = 100\n")
    with pytest.raises(GlmchatError, match=r"ram in .*config\.toml must be .* such as 100G"):
        settings.resolve(["ram"], {})
    monkeypatch.setenv("GLMCHAT_RAM", "lots")
    with pytest.raises(GlmchatError, match="GLMCHAT_RAM must be"):
        settings.resolve(["ram"], {})
    with pytest.raises(GlmchatError, match="--ram must be"):
        settings.resolve(["ram"], {"ram": "x"})


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_the_file_is_read_as_editors_save_it(encoding):
    configure('# Mine\r\nsystem = "Réponds en français."\r\n', encoding)
    assert settings.resolve(OPTIONS, {}) == {"system": "Réponds en français."}


def test_what_is_ignored_is_said():
    configure("temprature = 1\n[sampling]\ntop_k = 3\n")
    notices = []
    assert settings.resolve(OPTIONS, {}, notices.append) == {}
    assert "'temperature'" in notices[0].text and "'sampling'" in notices[1].text


def test_saving_keeps_comments_and_unknown_keys():
    configure('# Mine\ntop-k = 5  # few\nseed = 1\nfuture = "x"\n\n[plugin]\nkey = 1\n')
    settings.save({"top_k": "9", "seed": None, "ram": 3 << 30, "stop": ("a", "b")})
    text = config_file().read_text()
    assert text.startswith('# Mine\ntop-k = 9  # few\nfuture = "x"\n') and 'ram = "3G"' in text
    assert "[plugin]\nkey = 1\n" in text and "version = 1" in text
    assert settings.resolve(OPTIONS, {}) == {"top_k": 9, "ram": 3 << 30, "stop": ("a", "b")}


def test_saving_goes_through_a_link(tmp_path):
    config_file().parent.mkdir(parents=True)
    config_file().symlink_to(tmp_path / "dotfile.toml")
    settings.save({"seed": 1})
    assert config_file().is_symlink() and "seed = 1" in (tmp_path / "dotfile.toml").read_text()


@pytest.mark.parametrize("text", ["ram = 100G\n", "version = 2\n", "a = " + "[" * 5000])
def test_a_broken_or_newer_file_is_refused_and_left_untouched(text):
    configure(text)
    for action in (lambda: settings.resolve(OPTIONS, {}), lambda: settings.save({"seed": 1})):
        with pytest.raises(GlmchatError, match=r"config\.toml"):
            action()
    assert config_file().read_text() == text


@given(st.text())
def test_any_system_prompt_survives_saving(text):
    settings.save({"system": text})
    assert settings.resolve(["system"], {}) == {"system": text}


@given(st.sampled_from(["\x1b[1m", "a\r\nb", "\0", "\x7f", '"""', "\\"]))
def test_control_characters_survive_saving(text):
    settings.save({"stop": [text]})
    assert settings.resolve(["stop"], {}) == {"stop": (text,)}


_VALUES = [
    "1",
    "-1",
    "0.5",
    "nan",
    "true",
    '"4G"',
    "[]",
    '["a"]',
    "{a = 1}",
    "2020-01-01",
    "9" * 5000,
]
_LINES = st.builds(
    "{} = {}".format, st.sampled_from([*OPTIONS, "version"]), st.sampled_from(_VALUES)
)


@given(
    st.lists(_LINES | st.sampled_from(["[seed]", "[[x]]", "# é"]) | st.text(max_size=8), max_size=3)
)
def test_any_file_gives_values_or_a_clear_error(lines):
    configure("\n".join(lines))
    try:
        settings.save({"seed": 5})
        assert settings.resolve(OPTIONS, {})["seed"] == 5
    except GlmchatError as error:
        assert "config.toml" in str(error)
