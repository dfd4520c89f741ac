"""Generate from an exported decoder, with onnxruntime and a tokenizer alone.

splat-hf export MODEL OUT
python examples/generate_with_onnx.py OUT "The lighthouse" [NEW_TOKENS]
"""

import json
import sys

import numpy as np
import onnxruntime
from tokenizers import Tokenizer

PIECE = 256  # tokens of a prompt in one call, whose memory grows with their square
DTYPES = {"tensor(float)": np.float32, "tensor(int64)": np.int64, "tensor(int32)": np.int32, "tensor(bool)": np.bool_}


def greedy(session, prompt):
    """Yield the tokens that follow `prompt`, a list of ids, without end."""
    # An empty state is all zeros. The keys and values of softmax layers start with a `past` of no tokens.
    state = {
        x.name: np.zeros([{"batch": 1, "past": 0}.get(size, size) for size in x.shape], DTYPES[x.type])
        for x in session.get_inputs()
        if x.name.startswith("state.")
    }
    names, waiting = ["logits", *(f"next_{name}" for name in state)], prompt
    while True:
        ids, waiting = np.array([waiting[:PIECE]], np.int64), waiting[PIECE:]
        logits, *after = session.run(names, {"input_ids": ids, "attention_mask": np.ones_like(ids)} | state)
        state = dict(zip(state, after, strict=True))
        if not waiting:
            waiting = [int(logits[0, -1].argmax())]
            yield waiting[0]


def main(folder, text, most=64):
    session = onnxruntime.InferenceSession(f"{folder}/model.onnx")
    tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
    tokenizer.no_truncation()
    tokenizer.no_padding()
    ends = json.loads(session.get_modelmeta().custom_metadata_map["eos_token_ids"])
    if not (ids := tokenizer.encode(text).ids):
        sys.exit("The prompt is empty.")
    for _, token in zip(range(int(most)), greedy(session, ids.copy()), strict=False):
        if token in ends:
            break
        ids.append(token)
    print(tokenizer.decode(ids))


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) in (3, 4) else sys.exit(__doc__)
