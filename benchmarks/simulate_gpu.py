"""A SIMULATION of Llama-3.1-8B on CUDA in bf16, beside its default conversion. It needs no GPU, and times nothing.

python benchmarks/simulate_gpu.py [--ops]

Four layers of the true shape run on fake CUDA tensors. A launch is an operator that is not a view or an allocation, and
some operators launch several kernels. Bytes of caches are scaled to the model's 32 layers.
"""

import sys

from transformers import LlamaConfig

from splat_hf.lab.simulation.counts import Conversation, cost_in_layers, hollow_decoder, prepare_steps_as_compiled
from splat_hf.lab.simulation.device import SimulatedGpu
from splat_hf.modeling.cache import cache_bytes
from splat_hf.modeling.pieces import DEVICE_PIECE

LAYERS, DEPTH, PROMPT = 4, 32, 32768
SHAPE = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "vocab_size": 128256}


def llama(key_heads=8):
    return LlamaConfig(**SHAPE, num_hidden_layers=LAYERS, num_key_value_heads=key_heads, max_position_embeddings=131072)


def show(gpu, label, chat, lengths):
    gpu.peak_bytes = before = gpu.live_bytes
    with cost_in_layers(gpu, chat.model) as cost:
        for length in lengths:
            chat.feed(length)
    held = cache_bytes(*chat.cache.values()) * DEPTH / LAYERS
    scratch = gpu.peak_bytes - max(before, gpu.live_bytes)
    cells = f"{cost.launches.total() / LAYERS:.0f}", cost.waits.total(), f"{held / 1e9:.2f}", f"{scratch / 1e9:.2f}"
    print("|", " | ".join(map(str, (label, *cells))), "|", flush=True)
    if "--ops" in sys.argv:
        print(dict(cost.launches.most_common()), dict(cost.waits))


def simulate(gpu, converted):
    who = "converted" if converted else "teacher"
    model = hollow_decoder(gpu, llama(), converted)
    show(gpu, f"{who}: a prompt of 2,048", Conversation(model), [2048])
    chat = Conversation(model)
    show(gpu, f"{who}: a prompt of 32,768", chat, [DEVICE_PIECE] * (PROMPT // DEVICE_PIECE) if converted else [PROMPT])
    show(gpu, f"{who}: the step at that boundary", chat, [1])
    show(gpu, f"{who}: the next step", chat, [1])
    for key_heads in (2, 32):
        other = Conversation(hollow_decoder(gpu, llama(key_heads), converted))
        for length in (DEVICE_PIECE, 1):
            other.feed(length)
        show(gpu, f"{who}: a step with {key_heads} KV heads", other, [1])
    if converted:
        prepare_steps_as_compiled(model)
    chats = Conversation(model, rows=32)
    chats.feed(32)
    show(gpu, f"{who}: {'compiled ' * converted}step of 32 chats at 33 tokens", chats, [1])


if __name__ == "__main__":
    print("Simulated: no GPU was used.\n")
    print("| Call | Launches a layer | Waits in the layers | Cache GB | Scratch GB |\n|---|---|---|---|---|")
    with SimulatedGpu() as gpu:
        simulate(gpu, converted=False)
        simulate(gpu, converted=True)
