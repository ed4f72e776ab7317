"""The same checkpoint in `transformers`. This is the only module that needs torch."""

import importlib.util
import json
from functools import partial
from typing import Any

import numpy as np

from blockzoo.checkpoints.hf_config import as_its_family
from blockzoo.checkpoints.metadata import CONFIG, CheckpointMetadata
from blockzoo.checkpoints.peft.files import MASK_ROWS
from blockzoo.checkpoints.tensors.reader import WeightReader
from blockzoo.errors import BlockzooError, some
from blockzoo.files import parse_json_object
from blockzoo.verification.trials import Outputs, Trial

# The settings by which transformers limits how far back a token sees, and the type of the layers that they apply to.
_WINDOWS = {
    "sliding_window": "sliding",
    "sliding_window_size": "sliding",
    "attention_window_size": "attention",
    "window_size": "attention",
    "attention_chunk_size": "chunked",
}


class Reference:
    @staticmethod
    def require() -> None:
        if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
            raise BlockzooError('parity needs torch and transformers. In the checkout, run: pip install ".[parity]"')

    def __init__(self, reader: WeightReader) -> None:
        import torch
        import transformers

        _require_peft_for(reader.metadata)
        # The config is taken from the file, so that a fault in how we read it shows too.
        config = as_its_family(parse_json_object((reader.folder / CONFIG).read_bytes(), CONFIG))
        config = json.loads(json.dumps(config), object_hook=_with_special_floats)
        model_type = config.pop("model_type")
        self._named = reader.metadata.config.tensor_name
        if "text_config" not in config:  # a third party's type is unknown to transformers, and its backbone is not
            model_type = reader.metadata.json["model_type"]
        for key in ("auto_map", "attn_implementation"):
            config.pop(key, None)
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        try:
            parsed = transformers.AutoConfig.for_model(model_type, **config)
            self.windows = _windows_in_use(parsed.get_text_config())
            # Eager attention is the plainest, but holds all scores. None picks SDPA, which cannot cap its scores.
            is_eager = not self.windows or getattr(parsed, "attn_logit_softcapping", None)
            loader = "AutoModelForImageTextToText" if "text_config" in config else "AutoModelForCausalLM"
            self._model, loading = getattr(transformers, loader).from_pretrained(
                reader.folder,
                config=parsed,
                dtype=torch.float32,
                attn_implementation="eager" if is_eager else None,
                output_loading_info=True,
                use_safetensors=True,
                trust_remote_code=False,
            )
        except Exception as error:  # its errors have no common base
            raise BlockzooError(
                f"transformers cannot load this checkpoint ({str(error).strip().splitlines()[0]}). "
                "Upgrade it, or run blockzoo convert and compare the result."
            ) from None
        if missing := sorted(loading["missing_keys"]):
            raise BlockzooError(
                f"transformers would invent {some(missing)}. Run blockzoo convert, and compare the result."
            )
        if reader.metadata.adapter:
            self._add_adapter(reader.metadata)

    def _add_adapter(self, metadata: CheckpointMetadata) -> None:
        """Has peft put its layers into the model, in place. They are left unmerged, so the two share no merging."""
        if (size := metadata.config.vocab_size) != metadata.root_vocab_size:
            self._model.resize_token_embeddings(size, mean_resizing=False)
        assert metadata.adapter
        for rows in (x for x in metadata.adapter.tensors if x.file.name == MASK_ROWS):  # peft does not read that file
            table = (
                self._model.get_output_embeddings() if "lm_head" in rows.name else self._model.get_input_embeddings()
            )
            tokens = metadata.adapter.settings.tokens_of(rows.name.partition(".token_adapter")[0], is_embedding=False)
            table.weight.data[tokens] = table.weight.new_tensor(rows.read())
        try:
            importlib.import_module("peft").PeftModel.from_pretrained(self._model, str(metadata.folder)).eval()
        except Exception as error:  # its errors have no common base
            raise BlockzooError(
                f"peft cannot load this adapter ({str(error).strip().splitlines()[0]}). "
                "Upgrade it, or run blockzoo convert and compare the result."
            ) from None

    def outputs(self, trial: Trial) -> Outputs:
        """Each module's output by name, in the order in which they finish, and last the logits."""
        import torch

        outputs: Outputs = {}

        def note(name: str, _module: Any, inputs: tuple, result: Any) -> None:
            # An input that departs first shows a fault in the parent's own code, such as its attention mask.
            seen = {
                f"the input of {name}": inputs[0] if inputs else None,
                name: result[0] if isinstance(result, tuple) else result,
            }
            outputs.update(trial.kept({key: x for key, x in seen.items() if isinstance(x, torch.Tensor)}))

        mask = None  # for causal attention, transformers makes its own, with whatever windows the model has
        if trial.block_size > 1:
            block = np.arange(trial.token_ids.shape[1]) // trial.block_size
            # Eager attention adds the mask to the scores, whatever its type.
            bias = np.where(block[None, :] > block[:, None], np.float32(-1e30), np.float32(0))
            mask = torch.tensor(bias).expand(len(trial.token_ids), 1, -1, -1)
        modules = self._model.named_modules()
        hooks = [module.register_forward_hook(partial(note, self._named(name))) for name, module in modules]
        with torch.no_grad():
            token_ids = torch.tensor(trial.token_ids)
            positions = torch.tensor(trial.positions)
            logits = self._model(token_ids, attention_mask=mask, use_cache=False, logits_to_keep=positions).logits
        for hook in hooks:
            hook.remove()
        return outputs | {"logits": logits.numpy()}


def _with_special_floats(values: dict[str, Any]) -> Any:
    """transformers writes infinity as {"__float__": "Infinity"}."""
    return float(values["__float__"]) if values.keys() == {"__float__"} else values


def _require_peft_for(metadata: CheckpointMetadata) -> None:
    if not metadata.adapter:
        return
    if len(metadata.adapters) > 1 or metadata.adapter.is_beside_base:
        raise BlockzooError(
            f"parity takes one adapter on a base in another folder, which {metadata.source} is not. "
            "Run blockzoo convert, and compare the result."
        )
    if not importlib.util.find_spec("peft"):
        raise BlockzooError("parity needs peft for an adapter. Run: pip install peft")


def _windows_in_use(config: Any) -> list[int]:
    """The model's attention windows. A config keeps keys that are never read, so only its class's own count."""
    declared = type(config)().to_dict()
    settings = {name: value for name, value in config.to_dict().items() if name in declared}
    layer_types = settings.get("layer_types")
    return [
        window
        for name, kind in _WINDOWS.items()
        if isinstance(window := settings.get(name), int) and window > 0
        if not layer_types or any(kind in layer_type for layer_type in layer_types)
    ]
