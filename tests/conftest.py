import gc
import os
import signal
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

OPT_IN = ("oracle", "starter", "nvrtc", "slow")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")

# Compiled kernels and the starter are slow to make, so runs share a cache, though not the user's.
os.environ.setdefault("HF_HOME", str(Path.home() / ".cache/huggingface"))
os.environ["XDG_CACHE_HOME"] = str(Path(tempfile.gettempdir()) / f"glmchat-tests-{os.getuid()}")

# Many tests start a Python, and without bytecode each would compile the package again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

# A shell's background job ignores SIGINT, and so would the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", choices=["cpu", "cuda"])
    for marker in OPT_IN:
        parser.addoption(f"--{marker}", action="store_true", help=f"also run the {marker} tests")


def pytest_collection_modifyitems(config, items):
    config.option.slow |= config.option.device == "cuda"

    def is_wanted(item):
        if config.option.device == "cuda" and "device" not in item.fixturenames:
            return False
        return all(config.getoption(name) for name in OPT_IN if item.get_closest_marker(name))

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)


def pytest_collection_finish():
    gc.freeze()  # closing an engine collects garbage, which over every module takes half a second


@pytest.fixture(scope="session")
def device(request):
    """Tests that take this are the ones that `make test-gpu` runs again on CUDA."""
    return request.config.option.device


@pytest.fixture(autouse=True)
def private_settings(tmp_path_factory, monkeypatch):
    home = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(home / "config"))
    monkeypatch.setenv("XDG_DATA_HOME", str(home / "data"))
    for name in [name for name in os.environ if name.startswith("GLMCHAT_")]:
        monkeypatch.delenv(name)


@pytest.fixture(scope="session")
def outside_data():
    """Finds real configs, templates and routes, which are not ours to ship."""

    def find(relative):
        path = Path(__file__).parents[2] / "shared" / relative
        if not path.exists():
            pytest.skip(f"needs ../shared/{relative}")
        return path

    return find
