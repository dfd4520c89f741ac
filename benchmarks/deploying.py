"""Check a real checkpoint where it is deployed. Nothing here imports splat_hf: the checkpoint's own code runs.

python benchmarks/deploying.py served MODEL http://127.0.0.1:8000/v1
python benchmarks/deploying.py resumed MODEL TEXT.txt
python benchmarks/deploying.py reranker TEACHER PAIRS.csv MODEL [EXACT_TOKENS...]
"""

import csv
import json
import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

QUESTIONS = (
    "What is the capital of France?",
    "Here are my notes. " + "The keeper trims the wick, winds the clock and logs each ship. " * 20 + "Sum them up.",
)
SAVED_TOKENS, NEW_TOKENS = 2000, 40
GREEDY = {"do_sample": False, "max_new_tokens": NEW_TOKENS}


def load(name: str):
    model = AutoModelForCausalLM.from_pretrained(name, trust_remote_code=True)
    return model, AutoTokenizer.from_pretrained(name, trust_remote_code=True)


def served(name: str, address: str) -> None:
    """Whether a server's replies, plain and streamed, are those of `generate`."""
    from openai import OpenAI

    (model, tokenizer), client = load(name), OpenAI(base_url=address, api_key="none")
    for question in QUESTIONS:
        chat = [{"role": "user", "content": question}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
        length = inputs["input_ids"].shape[1]
        expected = tokenizer.decode(model.generate(**inputs, **GREEDY)[0, length:], skip_special_tokens=True)
        request = {"model": name, "messages": chat, "max_tokens": NEW_TOKENS, "temperature": 0}
        plain = client.chat.completions.create(**request).choices[0].message.content
        pieces = client.chat.completions.create(**request, stream=True)
        streamed = "".join(piece.choices[0].delta.content or "" for piece in pieces if piece.choices)
        same = {"plain": plain == expected, "streamed": streamed == expected}
        print(json.dumps({"prompt tokens": length, **same, "reply": expected}))


def resumed(name: str, text: str) -> None:
    """Whether a conversation that is saved, and resumed by another process in another folder, goes on as it would."""
    model, tokenizer = load(name)
    tokens = tokenizer(Path(text).read_text("utf-8")[: 8 * SAVED_TOKENS], return_tensors="pt", verbose=False).input_ids
    cache = DynamicCache(config=model.config)
    exactly = GREEDY | {"min_new_tokens": NEW_TOKENS, "past_key_values": cache}
    first = model.generate(tokens[:, : SAVED_TOKENS + 1 - NEW_TOKENS], **exactly)
    second = torch.cat([first, tokens[:, SAVED_TOKENS : SAVED_TOKENS + 20]], dim=1)
    with tempfile.TemporaryDirectory() as folder:
        model.save_cache(cache, file := Path(folder, "chat.safetensors"))
        report = {"saved tokens": cache.get_seq_length(), "file MB": file.stat().st_size / 1e6}
        shutil.copytree(name, Path(folder, "elsewhere"))
        command = [sys.executable, str(Path(__file__).resolve()), "go_on", "elsewhere", json.dumps(second.tolist())]
        there = json.loads(subprocess.check_output(command, cwd=folder))
    here = continuation(model, second, cache)
    # Text that repeats itself could be the same with no memory at all, so a model that has lost its own is shown too.
    forgetful = continuation(model, second[:, -2 * NEW_TOKENS :], None)
    for kind, other in {"resumed": there, "from the last 80 tokens alone": forgetful}.items():
        error = (torch.tensor(other["logits"]) - torch.tensor(here["logits"])).abs().max().item()
        report[kind] = {"same tokens": other["tokens"] == here["tokens"], "largest error of their logits": error}
    print(json.dumps(report))


def continuation(model, tokens: torch.Tensor, cache) -> dict[str, list]:
    options = {"min_new_tokens": NEW_TOKENS, "return_dict_in_generate": True, "output_logits": True}
    output = model.generate(tokens, past_key_values=cache, **GREEDY, **options)
    return {"tokens": output.sequences[0, -NEW_TOKENS:].tolist(), "logits": [x.max().item() for x in output.logits]}


def go_on(name: str, tokens: str) -> None:
    sys.modules["splat_hf"] = None
    model, _ = load(name)
    print(json.dumps(continuation(model, torch.tensor(json.loads(tokens)), model.load_cache("chat.safetensors"))))


def reranker(teacher: str, pairs: str, name: str, *exact_tokens: str) -> None:
    """`CrossEncoder`'s scores beside the teacher's, as the model was saved and with each of these `exact_tokens`."""
    from sentence_transformers import CrossEncoder

    host, texts = CrossEncoder(teacher), long_pairs(pairs)
    lengths = [len(host.tokenizer(*pair).input_ids) for pair in texts]
    texts = [pair for pair, length in zip(texts, lengths, strict=True) if 65 <= length <= 512]
    expected = host.predict(texts, convert_to_tensor=True)
    for options in [{}, *({"exact_tokens": int(count)} for count in exact_tokens)]:
        ranker = CrossEncoder(name, trust_remote_code=True, config_kwargs=options)
        scores = ranker.predict(texts, convert_to_tensor=True)
        errors = (scores - expected).abs()
        report = {"exact_tokens": ranker.config.exact_tokens, "pairs of 65 to 512 tokens": len(texts)}
        report |= {"largest error": errors.max().item(), "mean error": errors.mean().item()}
        print(json.dumps(report | {"pearson": torch.stack([scores, expected]).corrcoef()[0, 1].item()}))


def long_pairs(path: str) -> list[tuple[str, str]]:
    """Every tenth pair of a CSV file, with its second sentence in the middle of 4 to 32 others."""
    with open(path, encoding="utf-8", newline="") as file:
        rows = list(csv.reader(file))[1:]
    generator, pairs = random.Random(0), []
    for first, second, *_ in rows[::10]:
        others = [row[1] for row in generator.sample(rows, generator.randint(4, 32))]
        others.insert(len(others) // 2, second)
        pairs.append((first, " ".join(others)))
    return pairs


if __name__ == "__main__":
    checks = {check.__name__: check for check in (served, resumed, go_on, reranker)}
    if len(sys.argv) < 4 or sys.argv[1] not in checks:
        sys.exit(__doc__)
    checks[sys.argv[1]](*sys.argv[2:])
