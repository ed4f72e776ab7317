"""Optional libraries of kernels. They are slow to import, so that happens only when a kernel is traced."""

import logging
from functools import cache
from importlib import import_module
from types import ModuleType


@cache
def import_tokamax() -> ModuleType:
    tokamax = import_module("tokamax")
    # tokamax warns, at length, of each shape for which it has no tuned settings. Users can do nothing about that.
    logging.getLogger("absl").addFilter(lambda record: not str(record.msg).startswith("Autotuning cache miss"))
    return tokamax
