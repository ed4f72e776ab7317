"""How much each format raises the held-out loss, beside llama.cpp's formats, for a model of the Llama family.

llama.cpp's weights are widened and scored here, on the same tokens. So they are spared its rounding of the activations.
Rounding may lower a loss by chance. It cannot lower the divergence from the 16-bit model, so that is given too.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
from einops import rearrange
from llama_cpp_speed import gguf_of
from measuring import MODEL, print_row, read_chats

import blockzoo
from blockzoo.checkpoints.tensors.description import count_parameters
from blockzoo.models.decoding_weights import quantized
from blockzoo.sharding.parameters import named_variables

DIVERGENCE_TOKENS = 1024  # of the chats' text


def take_weights_of(file, model):
    """Returns their bits a weight."""
    import gguf

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}
    for name, variable in named_variables(model).items():
        tensor = tensors[names.get_name(name, (".weight",))]
        values = gguf.dequantize(tensor.data, tensor.tensor_type)
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # its RoPE turns neighbours, and not halves
            values = rearrange(values, "(h pair two) i -> (h two pair) i", two=2, pair=model.config.head_size // 2)
        variable.set_value(jnp.asarray(values))
    return 8 * sum(x.n_bytes for x in tensors.values()) / sum(x.n_elements for x in tensors.values())


def log_probabilities(model, token_ids):
    return jax.nn.log_softmax(model(token_ids))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_cpp", type=Path, help="a checkout of llama.cpp, with llama-quantize in build/bin")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--chats", type=Path, required=True)
    parser.add_argument("--count", type=int, default=100, help="of chats")
    parser.add_argument("--gguf", type=Path, help="a folder that keeps the converted model, as f16.gguf and so on")
    parser.add_argument("--formats", nargs="+", default=["int8", "int4", "q4_0", "q4_k_m"])
    args = parser.parse_args()
    sys.path.append(str(args.llama_cpp / "gguf-py"))

    rows = [{"messages": chat} for chat in read_chats(args.chats)[: args.count]]
    model = blockzoo.load(args.model)
    texts = ["\n".join(message["content"] for message in row["messages"]) for row in rows]
    token_ids = jnp.array([model.tokenizer.encode("\n\n".join(texts))[:DIVERGENCE_TOKENS]])
    exact = blockzoo.evaluate(model, rows).loss
    expected = log_probabilities(model, token_ids)
    print_row("Format", "Loss", "Rise", "KL divergence", "Bits a weight")
    print_row("16 bits", f"{exact:.4f}", "", "", 16)
    with tempfile.TemporaryDirectory() as folder:
        for name in args.formats:
            model = blockzoo.load(args.model)
            if name.startswith("int"):
                model = quantized(model, name)
                bits = 8 * sum(x.nbytes for x in jax.tree.leaves(model)) / count_parameters(model)
            else:
                bits = take_weights_of(gguf_of(args.llama_cpp, args.model, name, args.gguf or Path(folder)), model)
            loss = blockzoo.evaluate(model, rows).loss
            divergence = (jnp.exp(expected) * (expected - log_probabilities(model, token_ids))).sum(-1).mean()
            print_row(name, f"{loss:.4f}", f"{loss - exact:+.4f}", f"{divergence:.4f}", f"{bits:.1f}")


if __name__ == "__main__":
    main()
