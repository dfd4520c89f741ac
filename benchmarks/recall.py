"""Recall beside the teacher, in forms and text that calibration never plants.

python benchmarks/recall.py facts CHECKPOINT TEACHER    the loss on repeated facts, in 4,096 tokens of Python source
python benchmarks/recall.py chat CHECKPOINT TEACHER     what the first turn said, after 6,000 tokens of chat
"""

import inspect
import json
import logging
import random
import sys
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from splat_hf.evaluation.perplexity import token_losses

OWNERS = ["heron", "gravel", "mitten", "saffron", "walrus", "tundra", "cobalt", "fennel", "bramble", "osprey"]
FIRST_TURNS = [
    ("Hello! I live in a town called Wexbury.", "Which town do I live in?", "Wexbury"),
    ("Before we start: my sister works as a glassblower.", "What does my sister work as?", "glassblower"),
    ("I fly out tomorrow, and I sit in seat 47C.", "Which seat do I sit in?", "47C"),
    ("Hi there. Everyone calls me Marguerite.", "What does everyone call me?", "Marguerite"),
    ("Just so you know, I am allergic to hazelnuts.", "What am I allergic to?", "hazelnut"),
]


def facts(model, tokenizer):
    """Mean loss on the tokens of each value, when its line comes for the second time."""
    draw, losses = random.Random(0), []
    source = tokenizer(inspect.getsource(logging), verbose=False).input_ids
    forms = [
        lambda name: (f"\n@route({name}) maps to", f" /v{draw.randint(2, 9)}/{draw.getrandbits(20):05x}"),
        lambda name: (f"\nInvoice for {name} totals", f" {draw.randint(1000, 9999)}.{draw.randint(10, 99)}"),
        lambda name: (f"\n;; {name} lives at plot", f" {draw.choice('KMRT')}{draw.randint(1000, 9999)}"),
    ]
    for start in (0, 4096):
        lines = [forms[index % len(forms)](name) for index, name in enumerate(OWNERS)]
        lines = [(len(tokenizer(head).input_ids), tokenizer(head + value).input_ids) for head, value in lines]
        row = source[start : start + 4096 - 2 * sum(len(ids) for _, ids in lines)]
        for index, (_, ids) in reversed(list(enumerate(lines))):
            row[100 + 280 * index : 100 + 280 * index] = ids
        scored = []
        for head, ids in draw.sample(lines, len(lines)):
            scored += range(len(row) + head - 1, len(row) + len(ids) - 1)
            row += ids
        losses.append(token_losses(model, torch.tensor(row))[scored])
    return round(torch.cat(losses).mean().item(), 3)


def chat(model, tokenizer):
    """How many of the answers hold what the first turn said."""
    found, lessons = 0, [(name, " ".join(text.split()[:130])) for name, text in topics.items() if len(text) > 1500]
    for seed, (told, asked, answer) in enumerate(FIRST_TURNS):
        turns = [("user", told), ("assistant", "Thank you, I will keep that in mind. How can I help?")]
        for name, lesson in random.Random(seed).sample(lessons, len(lessons)):
            if sum(len(tokenizer(text).input_ids) + 5 for _, text in turns) < 5900:
                turns += [("user", f"Explain the topic {name} in Python."), ("assistant", lesson)]
        messages = [{"role": role, "content": text} for role, text in [*turns, ("user", asked)]]
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        reply = tokenizer.decode(
            model.generate(**inputs, max_new_tokens=24, do_sample=False)[0, inputs.input_ids.shape[1] :]
        )
        print(f"{inputs.input_ids.shape[1]} tokens, {asked} {reply!r}", file=sys.stderr)
        found += answer.lower() in reply.lower()
    return f"{found} of {len(FIRST_TURNS)}"


if __name__ == "__main__":
    task, checkpoint, teacher = sys.argv[1:]
    measure, tokenizer = {"facts": facts, "chat": chat}[task], AutoTokenizer.from_pretrained(teacher)
    names = {"converted": checkpoint, "teacher": teacher}
    models = ((role, AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)) for role, name in names.items())
    print(json.dumps({role: measure(model, tokenizer) for role, model in models}))
