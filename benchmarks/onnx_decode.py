"""The decode step of an exported decoder in onnxruntime, beside the same model and its teacher in eager torch.

python benchmarks/onnx_decode.py ONNX_FOLDER CHECKPOINT TEACHER [STEPS]
"""

import json
import sys
import time
from itertools import islice
from pathlib import Path
from pydoc_data.topics import topics
from runpy import run_path
from statistics import median

import onnxruntime
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from splat_hf.modeling.cache import carried_cache

PROMPT, ROUND = 1024, 8
EXAMPLE = Path(__file__).parents[1] / "examples/generate_with_onnx.py"


def eager(model, ids, repeats=1):
    """Greedy tokens. A cache of `repeats` copies of the prompt costs a step what a prompt of that length would."""
    output = model(torch.tensor([ids]), logits_to_keep=1)
    ((name, cache),) = carried_cache(output).items()
    if repeats > 1:
        cache = DynamicCache(
            [[x.repeat(1, 1, repeats, 1) for x in (layer.keys, layer.values)] for layer in cache.layers]
        )
    while True:
        token = output.logits[:, -1:].argmax(dim=-1)
        yield token.item()
        output = model(token, **{name: cache})


def timed(tokens):
    start = time.perf_counter()
    return next(tokens), time.perf_counter() - start


@torch.no_grad()
def main(folder, checkpoint, teacher, steps=200):
    ids = AutoTokenizer.from_pretrained(checkpoint)(topics["specialnames"], verbose=False).input_ids[:PROMPT]
    model, teacher = (AutoModelForCausalLM.from_pretrained(x, dtype=torch.float32) for x in (checkpoint, teacher))
    options, start = onnxruntime.SessionOptions(), time.perf_counter()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(f"{folder}/model.onnx", options)
    result = {"threads": torch.get_num_threads(), "session_seconds": round(time.perf_counter() - start, 1)}
    runs = {
        "onnxruntime": run_path(str(EXAMPLE))["greedy"](session, ids),
        "torch": eager(model, ids),
        "teacher": eager(teacher, ids),
        f"teacher after {8 * PROMPT}": eager(teacher, ids, repeats=8),
    }
    taken = {name: [timed(tokens)] for name, tokens in runs.items()}
    for _ in range(int(steps) // ROUND):  # in turns, so that a change in the machine's load meets them all
        for name, tokens in runs.items():
            taken[name] += [timed(tokens) for _ in range(ROUND)]
    result["prompt_seconds"] = {name: round(own[0][1], 2) for name, own in islice(taken.items(), 3)}
    result["step_ms"] = {name: round(1000 * median(t for _, t in own[1:]), 1) for name, own in taken.items()}
    same = [ours[0] == theirs[0] for ours, theirs in zip(taken["onnxruntime"], taken["torch"], strict=True)]
    print(json.dumps(result | {"prompt": len(ids), "tokens": len(same), "same_as_torch": sum(same)}, indent=2))


if __name__ == "__main__":
    main(*sys.argv[1:])
