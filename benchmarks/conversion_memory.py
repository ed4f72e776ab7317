"""The peak memory of converting a generated 2 GB checkpoint."""

import json
import tempfile
from pathlib import Path

from measuring import idle_bytes, peak_bytes

CONFIG = {"model_type": "llama", "vocab_size": 32000, "hidden_size": 2048, "intermediate_size": 5632}
CONFIG |= {"num_hidden_layers": 20, "num_attention_heads": 32, "num_key_value_heads": 4}
# In a child, since a process hands its own peak on to those that it starts.
WRITE = """
import sys, ml_dtypes, numpy, safetensors.numpy
from blockzoo.checkpoints.metadata import CheckpointMetadata
from blockzoo.checkpoints.tensors.description import describe
model = CheckpointMetadata.read(sys.argv[1]).build()
tensors = {t.name: numpy.ones(t.shape, ml_dtypes.bfloat16) for t in describe(model)}
safetensors.numpy.save_file(tensors, sys.argv[1] + "/model.safetensors")
"""

with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    (folder / "config.json").write_text(json.dumps(CONFIG))
    peak_bytes("-c", WRITE, folder)
    size, idle = (folder / "model.safetensors").stat().st_size, idle_bytes()
    peak = peak_bytes("-m", "blockzoo", "convert", "--model", folder, "--output-dir", folder / "out")
print(f"checkpoint {size / 1e9:.2f} GB, idle {idle / 1e9:.2f} GB, peak {peak / 1e9:.2f} GB")
print(f"peak less idle: {(peak - idle) / size:.2f} times the checkpoint")
