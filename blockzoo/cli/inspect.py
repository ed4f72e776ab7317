from blockzoo.cli import flags, terminal
from blockzoo.options.model import HubOptions


def inspect(*, model: flags.Model, hub: flags.Hub = HubOptions(), json: flags.Json = False) -> None:
    """Describe a checkpoint, from its config alone."""
    from blockzoo.checkpoints.summary import summarise

    facts = summarise(model, hub.revision)
    if json:
        terminal.emit(facts)
        return
    settings = facts["block_diffusion"]
    mask_id = facts["mask_token_id"]
    contracts = [name + " (default)" * (name == facts["default_contract"]) for name in facts["contracts"]]
    lines = {
        "Architecture": f"{facts['architecture']}, {facts['layers']} layers of width {facts['hidden_size']:,}",
        "Parameters": f"{facts['parameters']:,}",
        "Vocabulary": f"{facts['vocab_size']:,} tokens",
        "Context": f"{facts['context_length']:,} tokens",
        "Contracts": ", ".join(contracts),
        "Mask token": ("" if mask_id is None else f"{mask_id}, ") + facts["mask_token_source"],
        "Diffusion": f"blocks of {settings['block_size']}, {settings['context']} context"
        if settings
        else "no settings",
    }
    if facts["wrapper"]:
        lines["Multimodal"] = f"{facts['wrapper']}; its towers are copied, and neither run nor counted"
    if self_draft := facts["self_draft"]:
        lines["Drafts"] = f"for itself, {self_draft['slots']} tokens at once"
    for label, text in lines.items():
        terminal.say(f"{label:<14}{text}")
