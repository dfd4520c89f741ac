"""How close a converted encoder's embeddings are to its teacher's, beside a plain window on the teacher's weights.

python benchmarks/encoder_quality.py HELD_OUT_TEXT --checkpoint CONVERTED [--pairs STS_CSV]
python benchmarks/encoder_quality.py HELD_OUT_TEXT --data TEXT... --options '{"window": 64}' ...
"""

import argparse
import csv
import json
from pathlib import Path

import torch
from scipy.stats import spearmanr
from torch.nn.functional import normalize
from transformers import AutoModel, AutoTokenizer

from splat_hf import convert
from splat_hf.conversion.teacher import without_exact_tokens

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("text", type=Path)
parser.add_argument("--checkpoint", help="a conversion of --model to score")
parser.add_argument("--options", nargs="+", type=json.loads, default=[], help="of `convert`, for each new conversion")
parser.add_argument("--data", nargs="+", help="what those are fitted on")
parser.add_argument("--pairs", type=Path, help="a CSV of two sentences and their similarity, under a header")
parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
parser.add_argument("--lengths", nargs="+", type=int, default=[32, 256, 512])
parser.add_argument("--passages", type=int, default=16)
args = parser.parse_args()
if not (args.checkpoint or args.options):
    parser.error("give --checkpoint or --options")

tokenizer, teacher = AutoTokenizer.from_pretrained(args.model), AutoModel.from_pretrained(args.model)
words = args.text.read_text(encoding="utf-8-sig").split()
starts = torch.linspace(0, len(words) - max(args.lengths), args.passages).int().tolist()
passages = [" ".join(words[start : start + max(args.lengths)]) for start in starts]


@torch.no_grad()
def embed(model, texts, length):
    """The direction of each text's mean state. Batches hold texts of about one length."""
    means, order = torch.empty(len(texts), model.config.hidden_size), torch.tensor(list(map(len, texts))).argsort()
    for rows in order.split(16):
        batch = tokenizer(
            [texts[i] for i in rows], padding=True, truncation=True, max_length=length, return_tensors="pt"
        )
        means[rows] = (model.eval()(**batch)[0] * batch.attention_mask.unsqueeze(2)).sum(dim=1)
    return normalize(means)


def cosines(model):
    ours = (embed(model, passages, length) for length in args.lengths)
    return [round((x * y).sum(dim=1).mean().item(), 4) for x, y in zip(ours, wanted, strict=True)]


def correlation(model):
    with args.pairs.open(encoding="utf-8", newline="") as file:
        left, right, scores = zip(*list(csv.reader(file))[1:], strict=True)
    first, second = embed(model, left + right, max(args.lengths)).chunk(2)
    return round(float(spearmanr((first * second).sum(dim=1), list(map(float, scores))).statistic), 4)


def report(model, options):
    sizes = {name: getattr(model.config, name) for name in ("window", "sinks", "softmax_layers")}
    row = options | sizes | {"exact_tokens": model.config.exact_tokens, "cosine": cosines(model)}
    if sizes["window"]:
        with without_exact_tokens(model):
            row["without exact tokens"] = cosines(model)
        # With no data, the memory's gate stays shut.
        row["plain window"] = cosines(convert(teacher, **sizes, num_anchors=1, exact_tokens=0))
    if args.pairs:
        row |= {"spearman": correlation(model), "teacher's spearman": correlation(teacher)}
    print(json.dumps(row), flush=True)


wanted = [embed(teacher, passages, length) for length in args.lengths]
if args.checkpoint:
    report(AutoModel.from_pretrained(args.checkpoint), {})
for options in args.options:
    report(convert(teacher, data=args.data, tokenizer=tokenizer, **options), options)
