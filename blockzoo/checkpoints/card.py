"""The model card of an export."""

from pathlib import Path

from blockzoo.checkpoints.blueprint import Blueprint


def model_card(blueprint: Blueprint) -> str:
    # A local path would mean nothing to a reader, and may be private.
    base = None if Path(blueprint.source).expanduser().exists() else blueprint.source
    tags = "[blockzoo, block-diffusion]" if blueprint.diffusion else "[blockzoo]"
    lines = [
        "---",
        "library_name: transformers",
        f"tags: {tags}",
        *([f"base_model: {base}"] if base else []),
        "---",
        "",
    ]
    kind = "block-diffusion" if blueprint.diffusion else "causal"
    lines += [f"# A {kind} {blueprint.architecture.model_type} model", ""]
    lines += [f"Exported by blockzoo from {base or 'a local checkpoint'}, whose licence applies.", ""]
    if settings := blueprint.diffusion:
        lines += [
            f"It writes blocks of {settings.block_size} tokens under the contract `{settings.contract}`, with the mask "
            f"token {settings.mask_token_id}. `transformers` loads the weights, but its `generate` decodes causally, "
            "which is not how this model is meant to be run.",
            "",
        ]
    return "\n".join([*lines, "```sh", 'blockzoo generate --model . --prompt "Hello"', "```", ""])
