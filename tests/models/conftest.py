from contextlib import ExitStack

import pytest

from glmchat.models.loading import load_model
from glmchat.options import ModelOptions
from glmchat.progress import ignore


@pytest.fixture
def load(device):
    """Loads models with --exact unless told otherwise, and closes them after the test."""

    def load(folder, report=ignore, **changes):
        options = {"device": device, "exact": True, "cpu_assist": "off"} | changes
        model = load_model(ModelOptions(model=str(folder), **options), report)
        models.callback(model.close)
        return model

    with ExitStack() as models:
        yield load
