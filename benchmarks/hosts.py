"""A conversion of an encoder or an encoder-decoder, beside its teacher and a plain window on the teacher's weights.

python benchmarks/hosts.py passages CHECKPOINT TEACHER TEXT    which 2,000-token passage a sentence came from
python benchmarks/hosts.py speech CHECKPOINT TEACHER FOLDER    word errors against the teacher, and against the text
python benchmarks/hosts.py images CHECKPOINT TEACHER FOLDER    the pooled output's cosine to the teacher's
python benchmarks/hosts.py answers CHECKPOINT TEACHER TEXT     the perplexity of the teacher's answers to 512 tokens

With --speed it gives each model's median seconds for one such input instead. Further numbers are windows with which
to load the checkpoint in place of its own, and each gets its control. Models run without their exact tokens.
"""

import functools
import itertools
import json
import random
import re
import statistics
import sys
import timeit
from pathlib import Path

import torch
import transformers
from torch.nn.functional import cosine_similarity, normalize

from splat_hf import convert
from splat_hf.data.media import Media
from splat_hf.modeling.hosts.families import position_limit

PASSAGE, PASSAGES, SENTENCES, CHUNK = 2000, 32, 12, 256
CLIPS, INPUTS = 32, 32
PROMPTS = ["Summarize: ", "Write a title for this text: ", "Ask a question about this text: ", "Continue the text: "]


def seconds(runs):
    """The runs take turns, so that a drift in the machine's speed meets all alike."""
    rounds = [[timeit.timeit(run, number=1) for run in runs.values()] for _ in range(6)][1:]
    return dict(zip(runs, map(statistics.median, zip(*rounds, strict=True)), strict=True))


def stretches(tokenizer, path, size):
    ids = tokenizer(Path(path).read_text(encoding="utf-8"), add_special_tokens=False, verbose=False).input_ids
    return [ids[start : start + size] for start in range(0, len(ids) - size, size)]


def passages(models, name, path, speed):
    tokenizer, teacher = transformers.AutoTokenizer.from_pretrained(name), models["teacher"]

    def embed(model, rows):
        ids = [[tokenizer.cls_token_id, *row, tokenizer.sep_token_id] for row in rows]
        batch = tokenizer.pad({"input_ids": ids}, return_tensors="pt")
        return normalize((model(**batch).last_hidden_state * batch.attention_mask[..., None]).sum(dim=1))

    def chunked(ids):
        chunks = [ids[start : start + CHUNK - 2] for start in range(0, len(ids), CHUNK - 2)]
        return normalize(embed(teacher, chunks).mean(dim=0, keepdim=True))

    readers = {
        "teacher, truncating": (teacher, lambda ids: embed(teacher, [ids[: CHUNK - 2]])),
        "teacher, mean over chunks": (teacher, chunked),
        **{key: (m, lambda ids, m=m: embed(m, [ids])) for key, m in models.items() if m is not teacher},
    }
    texts, generator = stretches(tokenizer, path, PASSAGE)[:PASSAGES], random.Random(0)
    if speed:
        return seconds({key: lambda read=read: read(texts[0]) for key, (_, read) in readers.items()})
    queries = []
    for ids in texts:
        later = [line for line in tokenizer.decode(ids[PASSAGE // 2 :]).split(". ")[1:-1] if len(line.split()) >= 8]
        chosen = generator.sample(later, min(SENTENCES, len(later)))
        queries.append(tokenizer([f"{line}." for line in chosen], add_special_tokens=False).input_ids)
    truth = torch.tensor([index for index, rows in enumerate(queries) for _ in rows])
    asked = {model: torch.cat([embed(model, rows) for rows in queries]) for model in models.values()}
    found = {key: asked[model] @ torch.cat(list(map(read, texts))).T for key, (model, read) in readers.items()}
    return {"sentences": len(truth)} | {key: (x.argmax(1) == truth).float().mean().item() for key, x in found.items()}


def edits(first, second):
    row = list(range(len(second) + 1))
    for index, word in enumerate(first, 1):
        above, row = row, [index]
        for place, other in enumerate(second):
            row.append(min(above[place] + (word != other), above[place + 1] + 1, row[-1] + 1))
    return row[-1]


def words_of(text):
    return re.findall(r"[\w']+", text.lower())


def speech(models, name, path, speed):
    processor = transformers.AutoProcessor.from_pretrained(name)
    media = Media([path], "audio")
    clips, files = list(itertools.islice(media, CLIPS)), [file for file, _ in media.parts[0][1][:CLIPS]]
    features = processor(clips, sampling_rate=16_000, return_tensors="pt").input_features

    def transcribe(model, rows, **options):
        texts = processor.batch_decode(model.generate(rows, language="en", **options), skip_special_tokens=True)
        return list(map(words_of, texts))

    if speed:
        fixed = {"min_new_tokens": 48, "max_new_tokens": 48}
        runs = {f"{key}, encoder": lambda m=m: m.get_encoder()(features[:1]) for key, m in models.items()}
        return seconds(runs | {key: lambda m=m: transcribe(m, features[:1], **fixed) for key, m in models.items()})
    said = {
        key: [words for rows in features.split(16) for words in transcribe(model, rows, max_new_tokens=128)]
        for key, model in models.items()
    }
    spoken = [words_of(file.with_suffix(".txt").read_text(encoding="utf-8")) for file in files]
    return {"words": sum(map(len, said["teacher"]))} | {
        key + label: sum(map(edits, wanted, texts)) / sum(map(len, wanted))
        for label, wanted in (("", said["teacher"]), (", against the text", spoken))
        for key, texts in said.items()
    }


def images(models, name, path, speed):
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    pixels = processor(list(Media([path], "images")), return_tensors="pt").pixel_values
    if speed:
        return seconds({key: lambda m=m: m(pixels[:1]) for key, m in models.items()})
    pooled = {key: torch.cat([model(rows).pooler_output for rows in pixels.split(8)]) for key, model in models.items()}
    return {"images": len(pixels)} | {
        k: cosine_similarity(x, pooled["teacher"]).mean().item() for k, x in pooled.items()
    }


def answers(models, name, path, speed):
    tokenizer, teacher = transformers.AutoTokenizer.from_pretrained(name), models["teacher"]
    prompts = itertools.cycle(tokenizer(PROMPTS, add_special_tokens=False).input_ids)
    texts = stretches(tokenizer, path, 512)
    rows = [[*(next(prompts) + ids)[:511], tokenizer.eos_token_id] for ids in texts[:: len(texts) // INPUTS][:INPUTS]]
    inputs = torch.tensor(rows)
    if speed:
        fixed = {"min_new_tokens": 32, "max_new_tokens": 32}
        runs = {f"{key}, encoder": lambda m=m: m.get_encoder()(inputs[:1]) for key, m in models.items()}
        return seconds(runs | {key: lambda m=m: m.generate(inputs[:1], **fixed) for key, m in models.items()})
    losses, total = dict.fromkeys(models, 0.0), 0
    for batch in inputs.split(16):
        labels = teacher.generate(batch, max_new_tokens=64)[:, 1:]
        labels = labels.masked_fill(labels == tokenizer.pad_token_id, -100)
        total += (count := (labels >= 0).sum().item())
        for key, model in models.items():
            losses[key] += model(batch, labels=labels).loss * count
    return {"tokens": total} | {key: ((loss - losses["teacher"]) / total).exp().item() for key, loss in losses.items()}


@torch.no_grad()
def main(task, checkpoint, name, path, *flags):
    auto = {"speech": "AutoModelForSpeechSeq2Seq", "answers": "AutoModelForSeq2SeqLM"}.get(task, "AutoModel")
    load = functools.partial(getattr(transformers, auto).from_pretrained, dtype="float32")
    teacher, config, speed = load(name), transformers.AutoConfig.from_pretrained(checkpoint), "--speed" in flags
    models = {"teacher": teacher}
    longer = position_limit(config.backbone_config) if task == "passages" else None
    for window in [int(flag) for flag in flags if flag.isdigit()] or [config.window]:
        models[f"converted, window {window}"] = load(checkpoint, window=window, exact_tokens=None)
        if not speed:
            sizes = window, config.sinks, config.softmax_layers
            plain = convert(teacher, *sizes, slots=config.slots, max_length=longer)
            plain.config.exact_tokens = None
            plain.build_layers()
            models[f"plain window {window}"] = plain
    measure = {"passages": passages, "speech": speech, "images": images, "answers": answers}[task]
    figures = {key: round(value, 4) for key, value in measure(models, name, path, speed).items()}
    print(json.dumps({"task": task, "teacher model": name, "figure": "seconds" if speed else "quality"} | figures))


if __name__ == "__main__":
    main(*sys.argv[1:])
