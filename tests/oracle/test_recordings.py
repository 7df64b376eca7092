"""The recordings that the model tests use are what the oracles say today."""

import numpy as np
import pytest

from tests.fixtures.random_models import random_model
from tests.fixtures.recorded import (
    RECORDINGS,
    TINY_GLM,
    family_tokens,
    recording,
    tiny_glm_replies,
    tiny_glm_tokens,
)
from tests.models.measures import SUBSTEP, assert_within, error

pytestmark = pytest.mark.oracle


@pytest.mark.parametrize("name", sorted(path.stem for path in RECORDINGS.glob("*.npz")))
def test_a_recording_is_current(name):
    from tests.oracle.record import RECORDERS

    live, kept = RECORDERS[name](), recording(name)
    assert live.keys() == kept.keys()
    for key in kept:
        if not key.endswith(("selection", "picks", "weights")):  # in an order that torch may change
            np.testing.assert_allclose(live[key], kept[key], rtol=1e-4, atol=1e-4, err_msg=key)


def test_the_recorded_replies_are_current():
    from tests.oracle.tiny_glm.replies import record

    assert list(record(TINY_GLM)) == tiny_glm_replies()


@pytest.mark.parametrize("folder", ["random", "trained"])
def test_our_torch_model_agrees_with_transformers(folder):
    from tests.oracle.tiny_glm.model import Glm

    if folder == "random":
        logits = Glm.load(random_model("glm_moe_dsa")).logits(family_tokens("glm_moe_dsa"))[0]
        expected = recording("glm_moe_dsa")["logits"]
    else:
        logits = Glm.load(TINY_GLM).logits(tiny_glm_tokens())[0, 7::8]
        expected = recording("tiny-glm")["logits"]
    assert_within(SUBSTEP, error(logits.numpy(), expected))
