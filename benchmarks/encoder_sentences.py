"""`SentenceTransformer.encode` on texts of mixed lengths: the teacher's time over its conversion's.

python benchmarks/encoder_sentences.py CONVERTED TEXT [--model sentence-transformers/all-MiniLM-L6-v2]
"""

import argparse
import random
import statistics
import timeit
from pathlib import Path

from sentence_transformers import SentenceTransformer

import splat_hf  # noqa: F401  # registers the converted model's classes

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("converted")
parser.add_argument("text", type=Path)
parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
parser.add_argument("--longest", nargs="+", type=int, default=[64, 256, 512], help="tokens in the longest text")
parser.add_argument("--texts", type=int, default=32, help="each batch holds 32, and is padded to its longest")
parser.add_argument("--rounds", type=int, default=3)
args = parser.parse_args()

models = [SentenceTransformer(name) for name in (args.model, args.converted)]
tokenizer, generator = models[0].tokenizer, random.Random(0)
tokens = tokenizer(args.text.read_text(encoding="utf-8-sig")[:200_000], verbose=False).input_ids
for longest in args.longest:
    starts = [generator.randrange(len(tokens) - longest) for _ in range(args.texts)]
    texts = [tokenizer.decode(tokens[start : start + generator.randint(4, longest)]) for start in starts]
    times = [[] for _ in models]
    for _ in range(args.rounds):
        for model, own in zip(models, times, strict=True):
            model.max_seq_length = longest
            own.append(timeit.timeit(lambda model=model, texts=texts: model.encode(texts), number=1))
    teacher, ours = map(statistics.median, times)
    print(f"4 to {longest} tokens: teacher {teacher:.3f} s, converted {ours:.3f} s, ratio {teacher / ours:.2f}")
