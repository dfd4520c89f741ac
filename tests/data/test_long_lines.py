import json
import random
import sys

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast
from workflow import python, sentences

from splat_hf.data import tokens
from splat_hf.data.rows import Rows


@pytest.mark.parametrize("words", [pre_tokenizers.ByteLevel(add_prefix_space=False), pre_tokenizers.Metaspace()])
def test_pieces_give_the_tokens_of_the_whole(tmp_path, monkeypatch, words):
    gaps = random.Random(0)
    text = "".join(sentence + gaps.choice([". ", "\n", "\n\n", "  "]) for sentence, _ in sentences(200))
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = words
    trained.train_from_iterator([text], trainers.BpeTrainer(show_progress=False))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=trained)
    monkeypatch.setattr(tokens, "PIECE_CHARACTERS", 50)
    for name, content in (("a.txt", text), ("a.jsonl", json.dumps({"text": text}))):
        (tmp_path / name).write_text(content)
        found = [token for piece in tokens.token_pieces(Rows(tmp_path / name), tokenizer) for token in piece.tokens]
        assert found == tokenizer(text).input_ids
    for tokenizer.truncation_side in ("left", "right"):
        short = tokens.clip(text, tokenizer, 40)
        first, second = tokenizer([text, short], truncation=True, max_length=40).input_ids
        assert first == second and len(short) < 400


UNDER_A_CAP = """
import json, resource, sys
from splat_hf.cli import main

def run(data):
    for command in json.loads(sys.argv[1]):
        main([part.replace("DATA", data) for part in command])

run("short")  # loads the libraries
size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (size + 2**30, -1))
run("long")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the cap is set through /proc")
def test_every_command_reads_a_line_of_20_megabytes_in_under_a_gigabyte(files, tmp_path):
    for name, line in (("short", "so very good " * 200), ("long", "so very good " * 1_600_000)):
        (tmp_path / f"{name}.txt").write_text(line)
        (tmp_path / f"{name}.csv").write_text(f'text,label\n"{line}",1\nbad,0\n')
    model, text, table = files.llama, tmp_path / "DATA.txt", tmp_path / "DATA.csv"
    train = f"train --model {model} --max_steps 1 --max_length 32 --use_cpu --report_to none --output_dir {tmp_path}"
    commands = [
        f"{train}/DATA-text --data {text} --streaming",
        f"{train}/DATA-rows --data {table} --streaming",
        f"{train}/DATA-classes --data {table} --task classification",
        f"eval {tmp_path}/DATA-classes --data {table}",
        f"eval {model} --data {text} --lengths 32",
        f"convert {files.plain} {tmp_path}/DATA-converted --data {text} --window 4 --length 32 --tokens 64",
        f"inspect {model} --data {table} --length 32",
    ]
    python("-c", UNDER_A_CAP, json.dumps([command.split() for command in commands]))
