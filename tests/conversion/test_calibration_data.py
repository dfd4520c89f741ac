"""What a conversion reads, and what its distillation keeps."""

import itertools
import json
import re

import pytest
import torch
from tiny import tiny_converted, tiny_host, tiny_tokenizer
from transformers import AutoModel
from workflow import python

from splat_hf import convert
from splat_hf.conversion import calibration, distillation, sampling
from splat_hf.conversion.recipe import Recipe
from splat_hf.modeling.cache import carried_cache

RECIPE = Recipe(window=4, length=64, tokens=2048)
TEMPLATE = "{% for turn in messages %}[{{ turn.role }}]{{ turn.content }}<eos>{% endfor %}"


def read(sources, family="llama", tokenizer=None, batches=32):
    """The text of the first training batches."""
    tokenizer = tokenizer or tiny_tokenizer()
    config = tiny_host(family).config
    opened = calibration.open_calibration(list(map(str, sources)), tokenizer, config, RECIPE)
    return [
        tokenizer.decode(row)
        for batch in itertools.islice(opened.batches(64, 0), batches)
        for row in batch["input_ids"]
    ]


@pytest.mark.parametrize("family", ["llama", "bert"])
def test_a_folder_is_drawn_from_the_whole_of_every_file(tmp_path, family):
    for letter, lines in (("a", 40_000), ("b", 40_000), ("c", 50)):
        (tmp_path / f"{letter}.txt").write_text("".join(f"{letter}{line:05}.\n" for line in range(lines)))
    text = "".join(read([tmp_path], family, batches=32 if family == "llama" else 400))
    quarters = {(letter, int(line) // 10_000) for letter, line in re.findall(r"([abc])(\d{5})", text)}
    assert {letter for letter, _ in quarters} == set("abc")
    assert {quarter for _, quarter in quarters} == {0, 1, 2, 3}


def test_a_cross_encoder_reads_each_passage_after_a_query(files):
    config = tiny_host("bert", AutoModel, sentence_transformers={"activation_fn": "torch.nn.Identity"}).config
    tokenizer = tiny_tokenizer()
    tokenizer.model_input_names = ["input_ids", "token_type_ids", "attention_mask"]
    opened = calibration.open_calibration([str(files.text)], tokenizer, config, RECIPE)
    for batch in (opened.held_out[0], next(opened.batches(256, 0))):
        for row, kinds, live in zip(*(batch[name] for name in tokenizer.model_input_names), strict=True):
            query, passage = (tokenizer.decode(row[(kinds == kind) & (live == 1)]) for kind in (0, 1))
            assert 0 < len(query) <= len(passage) and query.split()[0] in files.text.read_text().split()


def test_chats_are_read_through_the_template(tmp_path):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = TEMPLATE
    (tmp_path / "chats.jsonl").write_text((json.dumps({"prompt": "a", "completion": "b"}) + "\n") * 50)
    assert all("<eos>[user]a<eos>[assistant]b<eos>" in row for row in read([tmp_path], tokenizer=tokenizer))


def test_without_data_a_chat_model_writes_both_sides(monkeypatch):
    monkeypatch.setattr(sampling, "TURN_TOKENS", (5, 9))
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = TEMPLATE
    for batch in calibration.sample_calibration(tiny_converted(), tokenizer, Recipe(4, length=64, tokens=64)).held_out:
        roles = re.findall(r"(?:^|<eos>)\[(user|assistant)]", tokenizer.decode(batch["input_ids"][0]))
        assert roles[:4] == ["user", "assistant"] * 2


def sampled_batches(model, rows):
    """The rows in each batch that the teacher starts, and the held-out text."""
    sizes = []

    def note(module, args, kwargs):
        if not carried_cache(kwargs):
            sizes.append(len(kwargs["input_ids"]))

    with model.register_forward_pre_hook(note, with_kwargs=True):
        recipe = Recipe(4, length=16, tokens=16 * (rows - 4))
        held_out = calibration.sample_calibration(model, tiny_tokenizer(), recipe).held_out
    return sizes[1:], [batch["input_ids"].tolist() for batch in held_out]  # the first call measures a token


def test_sampling_batches_grow_with_grouped_heads_and_room_and_leave_the_text_as_it_is(monkeypatch):
    grouped, plain = (convert(tiny_host(num_key_value_heads=heads, num_hidden_layers=8)) for heads in (1, 4))
    whole, text = sampled_batches(grouped, 40)
    assert whole == [40]
    plain_row = 16 * (8 + 1) * 2 * 32 * 4  # tokens, layers and a working copy, keys and values, width, bytes
    monkeypatch.setattr(sampling, "MOST_CPU_BYTES", 4 * plain_row)
    assert sampled_batches(plain, 12)[0] == [4, 4, 4]
    assert sampled_batches(grouped, 40) == ([12, 12, 12, 4], text)


def test_sampling_fits_the_fullest_gpu(monkeypatch):
    first, second = torch.device("cuda:0"), torch.device("cuda:1")
    monkeypatch.setattr(sampling, "_token_bytes", lambda model: {first: 2**17, second: 2**17})
    monkeypatch.setattr(torch.accelerator, "get_memory_info", {first: (2**36, 2**37), second: (2**34, 2**37)}.get)
    assert sampling.rows_that_fit(None, 2048) == 32


def test_a_lora_distilled_into_bfloat16_weights_is_kept_whole(files, monkeypatch):
    updates, merged = [], distillation.merged

    def note_and_merge(adapter):
        updates.append(adapter.model.model.layers[0].mlp.up_proj.get_delta_weight("default"))
        return merged(adapter)

    monkeypatch.setattr(distillation, "merged", note_and_merge)
    host = tiny_host().bfloat16()
    model = convert(host, 4, slots=2, data=files.text, tokenizer=tiny_tokenizer(), length=32, tokens=384, train="lora")
    kept = model.model.layers[0].mlp.up_proj.weight - host.model.layers[0].mlp.up_proj.weight
    assert (kept - updates[0]).norm() < 0.01 * updates[0].norm()
    assert {weight.dtype for weight in model.parameters()} == {torch.float32}


def test_distillation_resumes_past_a_half_written_state_from_any_random_state(files, tmp_path):
    opened = calibration.open_calibration([str(files.text)], tiny_tokenizer(), tiny_host().config, RECIPE)

    def distilled(folder, seed):
        model = tiny_converted()
        torch.manual_seed(seed)
        distillation.distil(model, opened, 3 * 64, "lora", tmp_path / folder, 0)
        return model.state_dict()

    whole = distilled("a", 1)
    torch.testing.assert_close(distilled("b", 2), whole, atol=0, rtol=0)
    (tmp_path / "b" / "checkpoint-3" / "trainer_state.json").write_text('{"best_')
    torch.testing.assert_close(distilled("b", 3), whole, atol=0, rtol=0)


TWO_PROCESSES = """
import sys
from accelerate import PartialState
from tiny import tiny_converted, tiny_tokenizer
from splat_hf.conversion import sampling

state = PartialState(cpu=True)
sampling.MOST_ROWS = 2 + state.process_index
rows = sampling.sample_rows(tiny_converted(), tiny_tokenizer(), 5, 8, 0)
with open(f"{sys.argv[1]}/{state.process_index}.txt", "w") as file:
    file.write(str(rows))
"""


def test_two_processes_share_the_sampling_and_both_get_the_rows_of_one(tmp_path):
    (tmp_path / "sample.py").write_text(TWO_PROCESSES)
    launch = ["accelerate.commands.launch", "--multi_gpu", "--num_processes", "2", "--main_process_port", "29641"]
    python("-m", *launch, tmp_path / "sample.py", tmp_path)
    alone = sampling.sample_rows(tiny_converted(), tiny_tokenizer(), 5, 8, 0)
    assert [(tmp_path / f"{rank}.txt").read_text() for rank in range(2)] == [str(alone)] * 2
