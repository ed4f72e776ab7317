"""Open a stored draft head of any kind."""

from blockzoo.checkpoints import hub
from blockzoo.checkpoints.heads.adapter import DraftHead
from blockzoo.checkpoints.heads.dflash import StoredDFlashHead
from blockzoo.checkpoints.heads.dflash_config import is_dflash
from blockzoo.checkpoints.metadata import CONFIG, DRAFT_HEAD_KEY, CheckpointMetadata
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
