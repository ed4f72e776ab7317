"""A run folder's .gitignore. git and `hf upload` follow it, so publishing the folder gives away only the model."""

from blockzoo.checkpoints.export.output_folder import EXPORTED_PATTERNS
from blockzoo.checkpoints.peft.files import SUBFOLDER

_END = "# blockzoo rewrites the lines above. Yours go below.\n"


def gitignore(earlier: str, *, has_local_base: bool) -> str:
    """The user's own rules in the `earlier` text stay. They come last, and so win."""
    lines = ["# Checkpoints, answers, logs and settings hold training text and local paths.", "/*"]
    names = (".gitignore", ".gitattributes", *(pattern.partition("/")[0] for pattern in EXPORTED_PATTERNS))
    lines += [f"!/{name}" for name in dict.fromkeys(names)]
    if has_local_base:
        lines.append(f"# {SUBFOLDER}/ is left out too, since an adapter's config names the path of its base.")
    else:
        lines += [f"!/{SUBFOLDER}", f"/{SUBFOLDER}/edited"]  # the Hub reads only the outermost .gitignore
    return "\n".join([*lines, _END]) + earlier.rpartition(_END)[2]
