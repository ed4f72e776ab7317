"""Find a checkpoint on disk, or fetch it from the Hugging Face Hub. Code and pickles are never fetched."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors

from blockzoo.errors import BlockzooError


def fetch(source: str, patterns: Sequence[str], revision: str | None = None, what: str = "model") -> Path:
    """Returns the local folder of `source`. For a Hub id, it first downloads the files that match `patterns`.

    Offline, the Hub's client serves them from its cache. `what` names the checkpoint in messages.
    """
    if revision is not None and not (isinstance(revision, str) and revision.strip()):
        raise BlockzooError(f"--revision cannot be {revision!r}. Give a branch, a tag or a commit hash.")
    path = os.path.expanduser(source)  # noqa: PTH111  (pathlib raises for some strings that are no path)
    if os.path.isdir(path):  # noqa: PTH112
        if revision:
            raise BlockzooError(f"--revision picks a version on the Hub, and {source} is a local folder. Leave it out.")
        return Path(path)
    if os.path.isfile(path):  # noqa: PTH113
        raise BlockzooError(f"The {what} {source} is a file. Pass the folder that holds config.json.")
    hint = "Pass a folder that holds config.json, or a Hub id such as HuggingFaceTB/SmolLM2-135M-Instruct."
    if what != "model":
        hint = f"Pass the folder or the Hub id of a {what}."
    try:
        with _quiet_retries():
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
    except errors.RevisionNotFoundError:
        raise BlockzooError(
            f"{source} has no revision {revision or 'main'!r}. Give one of its branches, tags or commits as --revision."
        ) from None
    except Exception as error:  # those of the HTTP client, of Xet and of the disk have no common base
        reason = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        raise BlockzooError(
            f"There is no folder {source!r}, and the Hub did not serve it{f' at {revision}' if revision else ''} "
            f"({reason}). Check the name, the connection and the free space, and run this again. "
            "Offline, the cache must hold all of its files."
        ) from None


def known_files(source: str, revision: str | None) -> list[str]:
    """All files of a repository, fetched or not, if the cache has noted them. Older versions of the client do not."""
    if not hasattr(huggingface_hub, "get_cached_repo_tree"):
        return []
    try:
        return [file.path for file in huggingface_hub.get_cached_repo_tree(source, revision=revision)]
    except (errors.CachedRepoTreeNotFoundError, OSError):
        return []


@contextmanager
def _quiet_retries() -> Iterator[None]:
    """Hides the client's log lines about resumed downloads. If the client gives up, our error has the reason."""

    def is_no_retry(record: logging.LogRecord) -> bool:
        return not record.getMessage().startswith("Error while downloading")

    logger = logging.getLogger("huggingface_hub.file_download")
    logger.addFilter(is_no_retry)
    try:
        yield
    finally:
        logger.removeFilter(is_no_retry)
