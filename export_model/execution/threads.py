"""Using every core for numpy's elementwise work, which runs on one."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import threadpoolctl

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


@functools.cache
def _blas() -> threadpoolctl.ThreadpoolController:
    return threadpoolctl.ThreadpoolController().select(user_api="blas")


def parallel_map(function: Callable[[_Item], _Result], items: Sequence[_Item]) -> list[_Result]:
    """Call `function` on each item, on the threads that numpy's matrix products would take."""
    if len(items) < 2:
        return list(map(function, items))
    threads = min((each["num_threads"] for each in _blas().info()), default=os.cpu_count())
    with _blas().limit(limits=1), ThreadPoolExecutor(threads) as pool:
        return list(pool.map(function, items))
