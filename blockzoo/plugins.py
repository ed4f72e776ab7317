"""Installed packages that register architectures, contracts or objectives."""

from functools import cache
from importlib import import_module
from importlib.metadata import entry_points


@cache
def load_plugins() -> None:
    """Import them. The registries call this when they are looked up, so a plug-in is known whatever ran before."""
    for plugin in entry_points(group="blockzoo.plugins"):
        import_module(plugin.module)
