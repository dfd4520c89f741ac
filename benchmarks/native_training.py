"""Train a small native decoder or encoder briefly on the bytes of a text file, and score the file's last tenth.

    python benchmarks/native_training.py TEXT [--encoder] [--no-attention] [--steps N] [FIELD=JSON ...]

FIELD=JSON sets a field of the config, as in layer_types='["full_attention","full_attention"]'. The losses are nats a
byte: the next byte for a decoder, a masked byte (15% of them) for an encoder.
"""

import argparse
import json
from pathlib import Path

import torch

from splat_hf import SplatConfig, SplatForCausalLM, SplatForMaskedLM
from splat_hf.evaluation.health import effective_rank

MASK, LENGTH, BATCH = 256, 64, 16


def batch_of(data, rows, encoder, generator):
    starts = torch.randint(len(data) - LENGTH, (rows, 1), generator=generator)
    ids = data[starts + torch.arange(LENGTH)]
    if not encoder:
        return {"input_ids": ids, "labels": ids}
    masked = torch.rand(ids.shape, generator=generator) < 0.15
    return {"input_ids": ids.masked_fill(masked, MASK), "labels": ids.masked_fill(~masked, -100)}


@torch.no_grad()
def score(model, batch):
    output = model.eval()(**batch, output_hidden_states=True)
    return round(output.loss.item(), 3), round(effective_rank(output.hidden_states[-1].flatten(0, 1)), 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("fields", nargs="*")
    parser.add_argument("--encoder", action="store_true")
    parser.add_argument("--no-attention", action="store_true", help="control: hold every attention output at zero")
    parser.add_argument("--steps", type=int, default=600)
    args = parser.parse_intermixed_args()
    data = torch.tensor(list(args.text.read_bytes()))
    train, held_out = data.tensor_split([len(data) * 9 // 10])
    fields = {name: json.loads(value) for name, value in (field.split("=", 1) for field in args.fields)}
    torch.manual_seed(0)
    generator = torch.Generator().manual_seed(0)
    config = SplatConfig(vocab_size=257, hidden_size=64, num_hidden_layers=2, is_causal=not args.encoder, **fields)
    model = (SplatForMaskedLM if args.encoder else SplatForCausalLM)(config)
    if args.no_attention:
        for layer in model.model.layers:
            layer.self_attn.forward = lambda x, **context: torch.zeros_like(x)
    probe = batch_of(held_out, 256, args.encoder, generator)
    _, first_rank = score(model, probe)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, args.steps, pct_start=0.1, cycle_momentum=False)
    model.train()
    for _ in range(args.steps):
        model(**batch_of(train, BATCH, args.encoder, generator)).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    loss, rank = score(model, probe)
    entropy = torch.special.entr(held_out.bincount() / len(held_out)).sum().item()
    print(json.dumps({"unigram_entropy": round(entropy, 3), "loss": loss, "first_rank": first_rank, "rank": rank}))


if __name__ == "__main__":
    main()
