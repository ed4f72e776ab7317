"""Open a stored draft head of any kind."""

from blockzoo.checkpoints import hub
from blockzoo.checkpoints.heads.adapter import DraftHead
from blockzoo.checkpoints.heads.dflash import StoredDFlashHead
from blockzoo.checkpoints.heads.dflash_config import is_dflash
from blockzoo.checkpoints.metadata import CONFIG, DRAFT_HEAD_KEY, HEAD_FOLDER, CheckpointMetadata
from blockzoo.checkpoints.tensors import shards
from blockzoo.errors import BlockzooError
from blockzoo.files import read_json

StoredHead = DraftHead | StoredDFlashHead


def open_head(source: str, base: CheckpointMetadata) -> StoredHead:
    folder = hub.fetch(source, [CONFIG, *shards.PATTERNS], what="draft head")
    config = read_json(folder, CONFIG, source) if (folder / CONFIG).is_file() else {}
    if isinstance(config.get(DRAFT_HEAD_KEY), dict):
        return DraftHead(source, folder, config, base)
    if is_dflash(config):
        return StoredDFlashHead(source, folder, config, base)
    raise BlockzooError(
        f"{source} holds no draft head. Pass the --output-dir of a finished `train --objective block_draft`, "
        "or a DFlash or DSpark head."
    )


def own_head(base: CheckpointMetadata) -> StoredHead | None:
    """The DFlash or DSpark head that a causal model keeps in its subfolder, as --with-head leaves it."""
    folder = base.folder / HEAD_FOLDER
    name = f"{base.source}/{HEAD_FOLDER}"
    if base.is_diffusion or not (folder / CONFIG).is_file() or not is_dflash(config := read_json(folder, CONFIG, name)):
        return None
    if base.hub_id:  # at the model's commit, which its folder is named after
        hub.fetch(base.hub_id, [f"{HEAD_FOLDER}/{pattern}" for pattern in shards.PATTERNS], base.folder.name)
    return StoredDFlashHead(name, folder, config, base)
