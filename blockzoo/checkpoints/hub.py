"""Find a checkpoint on disk, or fetch it from the Hugging Face Hub. Code and pickles are never fetched."""

from collections.abc import Sequence
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors

from blockzoo.errors import BlockzooError


def fetch(source: str, patterns: Sequence[str], revision: str | None = None, what: str = "model") -> Path:
    """Returns the local folder of `source`. For a Hub id, it first downloads the files that match `patterns`.

    `what` names the kind of checkpoint in error messages.
    """
    path = Path(source).expanduser()
    if source and path.is_dir():
        return path
    if path.is_file():
        raise BlockzooError(f"The {what} {source} is a file. Pass the folder that holds config.json.")
    hint = "Pass a folder that holds config.json, or a Hub id such as HuggingFaceTB/SmolLM2-135M-Instruct."
    if what != "model":
        hint = f"Pass the folder or the Hub id of a {what}."
    try:
        return Path(huggingface_hub.snapshot_download(source, allow_patterns=list(patterns), revision=revision))
    except errors.HFValidationError:
        raise BlockzooError(f"There is no folder {source!r}. {hint}") from None
    except errors.GatedRepoError:
        raise BlockzooError(
            f"{source} is gated. Accept its terms at https://huggingface.co/{source}, then run `hf auth login`."
        ) from None
    except errors.RepositoryNotFoundError:
        raise BlockzooError(
            f"{source!r} is neither a folder nor on the Hub. {hint} For a private model, run `hf auth login`."
        ) from None
    except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled) as error:
        reason = str(error).strip().splitlines()[0]
        raise BlockzooError(
            f"There is no folder {source!r}, and the Hub did not serve it ({reason}). "
            "Check the name and the connection, or pass a local folder."
        ) from None
