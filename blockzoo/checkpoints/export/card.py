"""The text of the model card (README.md) for an exported model or draft head."""

from blockzoo.adapters.dflash import DFlashConfig
from blockzoo.checkpoints.export.engines import serving_commands
from blockzoo.checkpoints.hf_config import THIRD_PARTY
from blockzoo.checkpoints.metadata import CheckpointMetadata
from blockzoo.contracts.settings import DiffusionSettings

TRAINING_SECTION = "Training"
HEAD_SECTION = "Draft head"

_IN_TRANSFORMERS = """\
In `transformers`, `trust_remote_code=True` lets `custom_generate/generate.py` decode, with the same greedy tokens:

```python
from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(".", trust_remote_code=True)
model = AutoModelForCausalLM.from_pretrained(".", trust_remote_code=True, dtype="float32")
chat = [{"role": "user", "content": "Hello"}]
inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True, return_tensors="pt")
print(tokenizer.decode(model.generate(**inputs, max_new_tokens=64)[0]))
```
"""
OWN_TYPE_ENGINES = f"""{_IN_TRANSFORMERS}
Its `model_type` is its own, so that engines which would take it for a causal model refuse it.
"""
STOCK_ENGINES = f"""{_IN_TRANSFORMERS}
**Other engines decode it wrongly, without a warning.** vLLM, SGLang, llama.cpp, and `transformers` without
`trust_remote_code`, all take it for a causal model.
"""


def sdar_engines(settings: DiffusionSettings) -> str:
    size = settings.block_size
    assumed = THIRD_PARTY["sdar"].mask_token_id
    text = f"""{_IN_TRANSFORMERS}
It has SDAR's layout, for SGLang and LMDeploy. blockzoo's authors have run neither.

```sh
echo "block_size: {size}" > blocks.yaml
python -m sglang.launch_server --model-path . --trust-remote-code \\
    --dllm-algorithm LowConfidence --dllm-algorithm-config blocks.yaml
lmdeploy serve api_server . --backend pytorch --dllm-block-length {size}
```

Without `--dllm-algorithm` or with another block size, they decode it wrongly, as do engines that do not know SDAR.
"""
    if settings.mask_token_id != assumed:
        text += (
            f"\n**Both take {assumed} as the mask token, which is wrong for this model.** Change it in their code.\n"
        )
    return text


def model_card(metadata: CheckpointMetadata, other_engines: str, note: str) -> str:
    origin = metadata.provenance
    tags = ["blockzoo", "block-diffusion"] if metadata.diffusion else ["blockzoo"]
    lines = [origin.front_matter(library_name="transformers", tags=tags)]
    kind = "block-diffusion" if metadata.diffusion else "causal"
    lines += [f"# A {kind} {metadata.architecture.model_type} model", ""]
    revision = f" at revision {metadata.revision}" if metadata.revision and not metadata.adapter else ""
    base = f"{origin.base_model}{revision}" if origin.base_model else "a local checkpoint"
    lines += [f"Exported by blockzoo from {base}, whose licence applies.", ""]
    if note:
        lines += [note, ""]
    if settings := metadata.diffusion:
        lines += [_blocks(settings), ""]
    if metadata.self_draft:
        lines += [
            f"Any engine runs it as an ordinary causal model. In blockzoo it also drafts {metadata.self_draft.slots} "
            "tokens at once for itself and verifies them, which gives the same text in fewer passes.",
            "",
        ]
    lines += ["```sh", 'blockzoo generate --model . --prompt "Hello"', "```", "", other_engines]
    return "\n".join(lines).rstrip() + "\n"


def adapter_card(metadata: CheckpointMetadata, *, resizes: bool) -> str:
    root = metadata.root
    size = metadata.config.vocab_size
    lines = [metadata.provenance.front_matter(library_name="peft", tags=["blockzoo", "lora"])]
    lines += [f"# A LoRA adapter for {root.hub_id or f'a local {root.architecture.model_type} model'}", ""]
    lines += ["Trained by blockzoo. The base's licence applies.", ""]
    lines += ["```sh", 'blockzoo generate --model . --prompt "Hello"', "```", ""]
    revision = f', revision="{root.folder.name}"' if root.hub_id else ""
    loader = "AutoModelForImageTextToText" if root.is_text_part else "AutoModelForCausalLM"
    lines += ["```python", "from peft import PeftModel", f"from transformers import {loader}", ""]
    lines += [f'base = {loader}.from_pretrained("{root.hub_id or "BASE"}"{revision}, dtype="float32")']
    lines += [f"base.resize_token_embeddings({size})"] * resizes
    lines += ['model = PeftModel.from_pretrained(base, ".")', "```", ""]
    if settings := metadata.diffusion:
        lines += [
            f"{_blocks(settings)} **Other engines take it for a causal model, and decode it wrongly.** "
            "`blockzoo convert` merges it into a folder with a sampler for `transformers`.",
            "",
        ]
    return "\n".join(lines)


def draft_head_card(base: CheckpointMetadata) -> str:
    lines = [base.provenance.front_matter(tags=["blockzoo", "draft-head"])]
    ancestor = base.provenance.base_model
    local = f"a model made from {ancestor}" if ancestor else f"a local {base.architecture.model_type} model"
    lines += [f"# A draft head for {base.hub_id or local}", ""]
    lines += ["It drafts several tokens a pass. The base verifies them, so the output is the base's own.", ""]
    revision = f" --revision {base.revision}" if base.revision else ""
    command = f'blockzoo generate --model {base.hub_id or "BASE"}{revision} --draft . --prompt "Hello"'
    return "\n".join([*lines, "```sh", command, "```", ""])


def dflash_card(base: CheckpointMetadata, config: DFlashConfig) -> str:
    name = "DSpark" if config.markov_rank else "DFlash"
    name += " 2" if config.selector_rank else ""
    count = config.draft_count
    family = base.architecture.model_type
    commands = serving_commands(
        family, "BASE", ".", config.head_type, count, drafts_all_tokens=not config.draft_vocab_size
    )
    return f"""{draft_head_card(base)}
It is a {name} head of {config.num_hidden_layers} layers that drafts {count} tokens, in the layout of {name}'s authors.
BASE is the base's folder.

{_by_engine(commands)}
"""


def own_head_section(figures: list[str], commands: dict[str, str]) -> str:
    """For the card of a model that has its head in a subfolder."""
    opening = "`draft/` holds a head for speculative decoding, which gives the same text in fewer passes."
    return " ".join([opening, *figures]) + f"\n\n{_by_engine(commands)}"


def _by_engine(commands: dict[str, str]) -> str:
    blocks = (f"With {engine}:\n\n```sh\n{command}\n```" for engine, command in commands.items())
    return "\n\n".join([*blocks, "blockzoo's documentation says which engines have been run, under Limits."])


def _blocks(settings: DiffusionSettings) -> str:
    return (
        f"It writes blocks of {settings.block_size} tokens under the contract `{settings.contract}`, with the mask "
        f"token {settings.mask_token_id}."
    )
