"""The text of the model card (README.md) for an exported model or draft head."""

from blockzoo.checkpoints.metadata import CheckpointMetadata


def model_card(metadata: CheckpointMetadata) -> str:
    base = metadata.hub_id
    tags = "[blockzoo, block-diffusion]" if metadata.diffusion else "[blockzoo]"
    lines = [
        "---",
        "library_name: transformers",
        f"tags: {tags}",
        *([f"base_model: {base}"] if base else []),
        "---",
        "",
    ]
    kind = "block-diffusion" if metadata.diffusion else "causal"
    lines += [f"# A {kind} {metadata.architecture.model_type} model", ""]
    revision = f" at revision {metadata.revision}" if metadata.revision else ""
    lines += [f"Exported by blockzoo from {base or 'a local checkpoint'}{revision}, whose licence applies.", ""]
    if settings := metadata.diffusion:
        lines += [
            f"It writes blocks of {settings.block_size} tokens under the contract `{settings.contract}`, with the mask "
            f"token {settings.mask_token_id}. `transformers` loads the weights, but its `generate` decodes causally, "
            "which is not how this model is meant to be run.",
            "",
        ]
    if metadata.self_draft:
        lines += [
            f"Any engine runs it as an ordinary causal model. In blockzoo it also drafts {metadata.self_draft.slots} "
            "tokens at once for itself and verifies them, which gives the same text in fewer passes.",
            "",
        ]
    return "\n".join([*lines, "```sh", 'blockzoo generate --model . --prompt "Hello"', "```", ""])


def draft_head_card(base: CheckpointMetadata) -> str:
    lines = ["---", "tags: [blockzoo, draft-head]", *([f"base_model: {base.hub_id}"] if base.hub_id else []), "---", ""]
    lines += [f"# A draft head for {base.hub_id or f'a local {base.architecture.model_type} model'}", ""]
    lines += ["It drafts several tokens a pass. The base verifies them, so the output is the base's own.", ""]
    revision = f" --revision {base.revision}" if base.revision else ""
    command = f'blockzoo generate --model {base.hub_id or "BASE"}{revision} --draft . --prompt "Hello"'
    return "\n".join([*lines, "```sh", command, "```", ""])
