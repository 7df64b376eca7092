import pytest

from glmchat.kernels.devices import open_backend
from glmchat.progress import ignore


@pytest.fixture(scope="module", params=[True, False], ids=["exact", "default"])
def backend(request, device):
    opened = open_backend(device, request.param, None, ignore)
    yield opened
    opened.close()
