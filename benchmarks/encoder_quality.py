"""How close a converted encoder's embeddings are to its teacher's, beside a plain window on the teacher's weights.

python benchmarks/encoder_quality.py HELD_OUT_TEXT --data TEXT... [--options '{"window": 64}' ...]
"""

import argparse
import json
from pathlib import Path

import torch
from torch.nn.functional import normalize
from transformers import AutoModel, AutoTokenizer

from splat_hf import convert

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=Path)
parser.add_argument("--data", nargs="+", required=True)
parser.add_argument("--options", nargs="+", type=json.loads, default=[{}], help="of `convert`, for each run")
parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
parser.add_argument("--lengths", nargs="+", type=int, default=[32, 256, 512])
parser.add_argument("--passages", type=int, default=32)
parser.add_argument("--out", help="a folder for the last conversion")
args = parser.parse_args()

tokenizer, teacher = AutoTokenizer.from_pretrained(args.model), AutoModel.from_pretrained(args.model)
words = args.text.read_text(encoding="utf-8-sig").split()
starts = torch.linspace(0, len(words) - max(args.lengths), args.passages).int().tolist()
passages = [" ".join(words[start : start + max(args.lengths)]) for start in starts]
batches = [tokenizer(passages, truncation=True, max_length=length, return_tensors="pt") for length in args.lengths]


@torch.no_grad()
def embed(model):
    """The mean of each passage's states, [lengths, passages, width]."""
    means = [torch.cat([model(ids)[0].mean(dim=1) for ids in batch.input_ids.split(2)]) for batch in batches]
    return normalize(torch.stack(means), dim=-1)


def cosines(model):
    return [round(cosine, 4) for cosine in (embed(model.eval()) * wanted).sum(dim=-1).mean(dim=1).tolist()]


wanted, plain = embed(teacher), {}
for options in args.options:
    model = convert(teacher, data=args.data, tokenizer=tokenizer, **options)
    sizes = {name: getattr(model.config, name) for name in ("window", "sinks", "softmax_layers")}
    if str(sizes) not in plain:  # with no data, the memory's gate stays shut
        plain[str(sizes)] = cosines(convert(teacher, **sizes, num_anchors=1))
    print(json.dumps(options | sizes | {"cosine": cosines(model), "plain window": plain[str(sizes)]}), flush=True)
if args.out:
    model.save_pretrained(args.out)
    tokenizer.save_pretrained(args.out)
