"""PEFT adapters, which are not read. A model that came with one would be another model without it."""

import fnmatch
from collections.abc import Collection

from blockzoo.errors import BlockzooError, some

ADAPTER_CONFIG = "adapter_config.json"
_MERGE = "with peft's merge_and_unload and save_pretrained, and pass the new folder"


def refuse_adapter(source: str, files: Collection[str]) -> None:
    """`files` are the names of all files in the folder or repository `source`."""
    if not (found := sorted(name for name in files if name == ADAPTER_CONFIG or name.startswith("adapter_model."))):
        return
    if fnmatch.filter(files, "model*.safetensors") or fnmatch.filter(files, "pytorch_model*.bin"):
        raise BlockzooError(
            f"{source} holds a PEFT adapter ({some(found)}) beside its base weights, and blockzoo reads no adapters. "
            f"Merge it {_MERGE}. To use the base alone, pass a folder from which the adapter's files are moved away."
        )
    raise BlockzooError(
        f"{source} holds a PEFT adapter ({some(found)}) and no whole model, and blockzoo reads no adapters. "
        f"Merge it into its base {_MERGE}."
    )
