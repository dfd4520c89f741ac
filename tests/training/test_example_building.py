import tracemalloc
from itertools import islice

import pytest
import torch
from tiny import tiny_converted, tiny_tokenizer
from workflow import sentences

from splat_hf.data import tokens as tokenising
from splat_hf.data.rows import Rows
from splat_hf.training import examples


@pytest.fixture(scope="module")
def tokenizer():
    return tiny_tokenizer()


def documents(path, texts):
    path.write_text("text\n" + "\n".join(texts))
    return Rows(path)


def test_packing_keeps_every_token_and_marks_each_document(tmp_path, tokenizer):
    first, second = examples.packed_examples(documents(tmp_path / "a.csv", ["abc", "defgh"]), tokenizer, 6)
    a, b, c, d, e, f, g, h = tokenizer("abcdefgh", add_special_tokens=False).input_ids
    end, pad = tokenizer.eos_token_id, tokenizer.pad_token_id
    assert first["input_ids"] + second["input_ids"] == [a, b, c, end, d, e, f, g, h, end, pad, pad]
    assert first["position_ids"] + second["position_ids"] == [0, 1, 2, 3, 0, 1, 0, 1, 2, 3, 0, 1]
    assert first["labels"] + second["labels"] == [-100, b, c, end, -100, e, -100, g, h, end, -100, -100]


def test_a_packed_document_does_not_read_the_one_before_it(tmp_path, tokenizer):
    model = tiny_converted("llama", window=2, sinks=1, softmax_layers=[1]).eval()

    def logits(opening):
        rows = documents(tmp_path / "a.csv", [opening, "the second document"])
        batch = examples.build_collator("causal_lm", tokenizer)(list(examples.packed_examples(rows, tokenizer, 32)))
        return model(**batch, use_cache=False).logits[0, 10:]

    torch.testing.assert_close(logits("aaaaaaaaa"), logits("bbbbbbbbb"))


def test_a_text_file_is_one_document_however_it_is_cut(files, tokenizer, monkeypatch):
    monkeypatch.setattr(tokenising, "PIECE_CHARACTERS", 50)
    expected = tokenizer(files.text.read_text(), add_special_tokens=False).input_ids
    pieces = list(tokenising.causal_pieces(Rows(files.text), tokenizer))
    assert [token for piece in pieces for token in piece.tokens] == [*expected, tokenizer.eos_token_id]
    assert sum(piece.starts for piece in pieces) == 1 < len(pieces)
    rows = [row["input_ids"] for row in examples.masked_examples(Rows(files.text), tokenizer, 16)]
    assert [token for row in rows for token in row] == expected
    assert {len(row) for row in rows[:-1]} == {16}


def test_every_masked_batch_has_a_target(tokenizer):
    collate = examples.build_collator("masked_lm", tokenizer)
    assert all((collate([{"input_ids": [70, token]}])["labels"] != -100).any() for token in range(20))


def test_an_edited_file_is_not_served_from_the_cache(tmp_path, tokenizer):
    def first_row(text):
        rows = documents(tmp_path / "a.csv", [text])
        return examples.build_dataset(examples.packed_examples, rows, tokenizer, 8)[0]["input_ids"]

    assert first_row("abc") != first_row("abcd")


def test_cut_rows_are_reported_and_an_unknown_label_is_refused(files, tokenizer, caplog):
    rows = Rows(files.classes, labelled="class")
    built = list(examples.labelled_examples(rows, tokenizer, 4, {"Positive": 0, "Negative": 1}))
    assert [row["labels"] for row in built[:2]] == [1, 0]
    assert "64 row(s) reach max_length 4" in caplog.text
    with pytest.raises(ValueError, match="has the label 'negative'"):
        examples.build_dataset(examples.labelled_examples, rows, tokenizer, 4, {"a": 0, "b": 1})


def test_streaming_ten_times_the_data_takes_no_more_memory(tmp_path, tokenizer, monkeypatch):
    monkeypatch.setattr(examples, "SHUFFLE_BUFFER", 20)

    def peak(count):
        rows = documents(tmp_path / "a.csv", [text for text, _ in sentences(count)])
        length = sum(1 for _ in examples.packed_examples(rows, tokenizer, 256))
        stream = examples.build_dataset(examples.packed_examples, rows, tokenizer, 256, stream_seed=0)
        tracemalloc.start()
        try:
            assert sum(1 for _ in islice(stream, 2 * length)) == 2 * length  # it starts again by itself
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(50)  # first use imports modules
    assert peak(8000) < 1.1 * peak(800)


def test_a_stream_takes_from_every_source_at_once(tmp_path, tokenizer, monkeypatch):
    monkeypatch.setattr(examples, "SHUFFLE_BUFFER", 2)
    for letter in "ab":
        (tmp_path / f"{letter}.txt").write_text(letter * 5000)
    rows = Rows([tmp_path / "a.txt", tmp_path / "b.txt"])
    stream = examples.build_dataset(examples.packed_examples, rows, tokenizer, 8, stream_seed=0)
    assert {tokenizer.decode(row["input_ids"][0]) for row in islice(stream, 10)} == {"a", "b"}
