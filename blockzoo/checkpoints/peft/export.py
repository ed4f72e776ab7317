"""Write what a LoRA run has trained as a PEFT adapter."""

import json
import logging
import re
from pathlib import Path
from typing import Any

import jax
import numpy as np

from blockzoo.adapters.lora import AdaptedLinear
from blockzoo.checkpoints.export.card import adapter_card
from blockzoo.checkpoints.export.output_folder import remove_export, staged_export, write_files
from blockzoo.checkpoints.metadata import CheckpointMetadata
from blockzoo.checkpoints.peft import files as peft
from blockzoo.checkpoints.provenance import CARD
from blockzoo.checkpoints.tensors import finite, shards
from blockzoo.checkpoints.tensors.description import EMBEDDING, OUTPUT_MATRIX, describe, merged_array, modules_by_path
from blockzoo.contracts.settings import CONFIG_KEY, SELF_DRAFT_KEY
from blockzoo.layers.moe import RouterState
from blockzoo.models.config import wrapped_name
from blockzoo.models.language_model import LanguageModel
from blockzoo.sharding.parameters import named_variables

log = logging.getLogger(__name__)

_NO_TARGETS = "dummy-target-modules"  # peft's word for it, where every adapted layer is stored whole
_PRIVATE = "/edited\n"
_PRIVATE_CONFIG = f"""\
# This file names the local path of the base. To publish the adapter, put the base's Hub id in its place, as
# base_model_name_or_path, and remove the next line.
/{peft.ADAPTER_CONFIG}
"""


class AdapterExport:
    """A PEFT adapter, ready to write. The constructor gathers its tensors in float32, so every process must call it."""

    def __init__(self, model: LanguageModel, *, rank: int, alpha: float, with_routers: bool) -> None:
        self._model = model
        self._metadata = CheckpointMetadata.of(model)
        assert self._metadata.lineage
        self._lineage = self._metadata.lineage
        self._root = self._metadata.root
        self._modules = modules_by_path(model)
        self._paths = {tensor.name: tensor.path for tensor in describe(model)}
        self._tables = tuple(map(model.config.tensor_name, (EMBEDDING, OUTPUT_MATRIX)))
        self._paths.setdefault(self._tables[1], EMBEDDING)
        self._tensors: dict[str, np.ndarray] = {}
        self._mask_rows: dict[str, np.ndarray] = {}
        self._mask_tokens: dict[str, list[int]] = {}  # by table
        self._config: dict[str, Any] = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": self._root.hub_id or str(self._root.folder.resolve()),
            "revision": self._root.folder.name if self._root.hub_id else None,  # the commit, since a branch moves
            "inference_mode": True,
            "r": rank,
            "lora_alpha": int(alpha) if alpha == int(alpha) else alpha,
            "lora_dropout": 0.0,
            "bias": "none",
        }
        whole = set(self._lineage.replaced)
        if with_routers:
            whole.update(map(model.config.tensor_name, named_variables(model, RouterState)))
        # On a base that calls its tables tied, peft would put the embedding's rows into the output matrix too.
        is_untied = self._lineage.says_tied and not model.config.tie_word_embeddings
        if whole.intersection(self._tables) or (is_untied and self._tokens(self._tables[0])):
            whole.update(self._tables)
        else:
            self._add_rows()
        self._add_factors(self._add_whole_modules(whole), rank, alpha)

    def write(self, run: Path, *, alone: bool) -> None:
        """Writes the adapter. With `alone`, an earlier merged export is removed, since it would load instead."""
        if jax.process_index():
            return
        metadata = self._metadata
        record = {
            "format": peft.FORMAT,
            "base_digest": self._lineage.base_digest,
            CONFIG_KEY: metadata.diffusion and metadata.diffusion.to_record(),
            SELF_DRAFT_KEY: metadata.self_draft and metadata.self_draft.to_record(),
            peft.MASK_TOKENS_KEY: self._mask_tokens,
        }
        if metadata.config.rope.rope_type == "longrope" and not metadata.config.rope.longest:
            record |= {"format": peft.LONG_CONTEXT_FORMAT, peft.LONG_CONTEXT_KEY: True}
        resizes = metadata.config.vocab_size != metadata.root_vocab_size and not self._mask_rows
        with staged_export(run / peft.SUBFOLDER, config=peft.ADAPTER_CONFIG) as staging:
            shards.write_shards({peft.ADAPTER_WEIGHTS: list(self._tensors)}, self._tensors.__getitem__, staging)
            if self._mask_rows:
                shards.write_shards({peft.MASK_ROWS: list(self._mask_rows)}, self._mask_rows.__getitem__, staging)
            (staging / ".gitignore").write_text(_PRIVATE + ("" if self._root.hub_id else _PRIVATE_CONFIG))
            write_files(staging, {**metadata.exported_files(), CARD: adapter_card(metadata, resizes=resizes)})
            for name, values in {peft.RECORD: record, peft.ADAPTER_CONFIG: self._config}.items():
                (staging / name).write_text(json.dumps(values, indent=2) + "\n")
            if alone:
                remove_export(run)
        log.info("Wrote the PEFT adapter to %s.", run / peft.SUBFOLDER)
        if resizes:
            log.info("Before peft loads it, call resize_token_embeddings(%d) on the base.", metadata.config.vocab_size)
        if not self._root.hub_id:
            log.info(
                "Its %s names a local path, so uploads leave it out. Its .gitignore says more.", peft.ADAPTER_CONFIG
            )

    def _tokens(self, table: str) -> list[int]:
        """The tokens whose rows in `table` differ from the base's. A new row of the frozen output matrix counts too."""
        tokens = {*self._lineage.tokens.get(table, ())}
        tokens.update(range(self._metadata.root_vocab_size, self._model.config.vocab_size))
        if self._metadata.masking and table == self._tables[0]:
            tokens.add(self._metadata.masking.mask_token_id)
        return sorted(tokens)

    def _add_rows(self) -> None:
        """Adds the trained token rows. Rows that only self-drafting needs are kept out of peft's files."""
        indices = {}
        rows = {}
        for table in self._tables[: 1 if self._model.config.tie_word_embeddings else 2]:
            if tokens := self._tokens(table):
                indices[self._module_name(table).rpartition(".")[2]] = tokens
                name = self._stored_name(table, "token_adapter.trainable_tokens_delta")
                rows[name] = self._on_host(table, merged_array(self._modules, self._paths[table])[np.array(tokens)])
        masks = {settings.mask_token_id} if (settings := self._metadata.self_draft) else set()
        masks.update(*(adapter.mask_tokens for adapter, _ in self._metadata.adapters))
        if not self._metadata.diffusion and all(masks.issuperset(tokens) for tokens in indices.values()):
            self._mask_rows = rows
            self._mask_tokens = indices
        else:
            self._tensors |= rows
            self._config["trainable_token_indices"] = indices

    def _add_whole_modules(self, changed: set[str]) -> set[str]:
        """Adds every tensor of each changed module, since peft takes all or none. Returns the tensors' names."""
        owners = tuple({name.rpartition(".")[0] + "." for name in changed})
        names = [name for name in self._paths if name.startswith(owners)]
        for name in names:
            self._add(
                name, name.rpartition(".")[2], self._on_host(name, merged_array(self._modules, self._paths[name]))
            )
        outermost = (x for x in owners if not any(x != other and x.startswith(other) for other in owners))
        self._config["modules_to_save"] = sorted(map(self._module_name, outermost)) or None
        return set(names)

    def _add_factors(self, whole: set[str], rank: int, alpha: float) -> None:
        ranks = {}
        alphas = {}
        adapted = set()
        for name, path in self._paths.items():
            layer = self._modules.get(path.removesuffix(".weight"))
            factors = self._lineage.factors.get(name, [])
            if name in whole or not (factors or isinstance(layer, AdaptedLinear)):
                continue
            # Factors side by side give the sum of their products. They share this run's scale.
            factors = [(down, up / np.float32(alpha / rank)) for down, up in factors]
            if isinstance(layer, AdaptedLinear):
                own = layer.adapter
                factors.append((self._on_host(name, own.down[...]), self._on_host(name, own.up[...])))
            downs, ups = zip(*factors, strict=True)
            self._add(name, "lora_A.weight", np.concatenate(downs))
            self._add(name, "lora_B.weight", np.concatenate(ups, axis=1))
            adapted.add(name)
            if (total := sum(map(len, downs))) != rank:
                pattern = re.escape(self._module_name(name))
                ranks[pattern] = total
                alphas[pattern] = alpha * total / rank
        if len(ranks) == len(adapted) and len(set(ranks.values())) == 1:  # not every engine reads patterns
            self._config |= {"r": max(ranks.values()), "lora_alpha": max(alphas.values())}
        elif ranks:
            self._config |= {"rank_pattern": ranks, "alpha_pattern": alphas}
        self._config["target_modules"] = self._targets(adapted) or _NO_TARGETS

    def _targets(self, adapted: set[str]) -> list[str]:
        """The `target_modules`: short names, unless one also matches a module with no adapter, such as an expert."""
        taken = {
            part for name in self._paths.keys() - adapted if not name.endswith(".bias") for part in name.split(".")
        }
        modules = {module: module.rpartition(".")[2] for module in map(self._module_name, adapted)}
        return sorted({full if short in taken or self._root.is_text_part else short for full, short in modules.items()})

    def _module_name(self, tensor: str) -> str:
        """The name that transformers gives to the tensor's module in the base."""
        module = re.sub(r"^backbone\.", "model.", tensor.rpartition(".")[0])  # as Nemotron-H's files have it
        return wrapped_name(module) if self._root.is_text_part else module

    def _on_host(self, name: str, array: jax.Array) -> np.ndarray:
        return finite.for_export(name, self._model.backend.to_host(array)).astype(np.float32)

    def _add(self, tensor: str, suffix: str, values: np.ndarray) -> None:
        self._tensors[self._stored_name(tensor, suffix)] = values

    def _stored_name(self, tensor: str, suffix: str) -> str:
        return f"{peft.PREFIX}{self._module_name(tensor)}.{suffix}"
