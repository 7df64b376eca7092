"""numba, with its cache kept where it stays valid."""

from collections.abc import Callable
from typing import Any

import numba


def native(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Compile a function with numba, releasing the GIL unless told otherwise, and cache it."""
    return numba.njit(**{"nogil": True, "cache": True, "error_model": "numpy", **options})
