"""What the tests of stored checkpoints share."""

from types import SimpleNamespace

import tiny

EMBEDDING, HEAD, QUERY = "model.embed_tokens.weight", "lm_head.weight", "model.layers.0.self_attn.q_proj.weight"
IDS = tiny.token_ids(3, 40)


def converted(cli, source, folder, **flags):
    result = cli("convert", model=source, output_dir=folder, **flags)
    assert result.status == 0, result.err
    return SimpleNamespace(
        tensors=tiny.read_tensors(folder), config=tiny.read_json(folder / "config.json"), err=result.err
    )
