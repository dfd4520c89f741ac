"""Tagged words and answered questions: from files to examples."""

import json
import random

import datasets
import pytest
from tiny import tiny_tokenizer
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from splat_hf.data.labelled import IGNORED, question_examples, tagged_examples
from splat_hf.data.rows import Rows
from splat_hf.training.data import class_names

WORDS, TAGS = ["Ada", "O'Hara", "left", "[", "Köln"], ["B-PER", "I-PER", "O", "O", "B-LOC"]
CLASSES = {"O": 0, "B-PER": 1, "I-PER": 2, "B-LOC": 3}
CONLL = "".join(f"{word} NN {tag}\n" for word, tag in zip(WORDS, TAGS, strict=True))
TAGGED = {
    "a.jsonl": json.dumps({"id": 1, "tokens": WORDS, "pos_tags": [0] * 5, "ner_tags": TAGS}),
    "a.conll": f"-DOCSTART- -X- O\n\n{CONLL}\n\n",
    "a.txt": CONLL.replace(" NN ", "\t").replace("\n", "\r\n"),
    "spaced.csv": f"words,labels\n{' '.join(WORDS)},{' '.join(TAGS)}\n",
    "pandas.tsv": f"tokens\ttags\n{WORDS}\t{TAGS}\n",
    "numpy.tsv": f"tokens\ttags\n{WORDS}\t{TAGS}\n".replace(",", ""),
}
CONTEXT = "In 1889, or in 18, it was 18 feet."
ASKED = {"question": "When?", "context": CONTEXT}
QAS = [{"question": "When?", "answers": [{"text": "18", "answer_start": 15}]}]
SQUAD = {"version": "1.1", "data": [{"title": "t", "paragraphs": [{"context": CONTEXT, "qas": QAS}]}]}
ANSWERED = {
    "hub.jsonl": json.dumps(ASKED | {"answers": {"text": ["18"], "answer_start": [15]}}),
    "shifted.jsonl": json.dumps(ASKED | {"answers": [{"text": " 18", "answer_start": 13}]}),
    "squad.json": json.dumps(SQUAD),
    "indented.json": json.dumps(SQUAD, indent=2),
    "plain.csv": f'Question,Context,Answer\nWhen?,"{CONTEXT}",18\n',
    "pandas.tsv": f"question\tcontext\tanswers\nWhen?\t{CONTEXT}\t{ {'text': ['18'], 'answer_start': [15]} }\n",
}


def rows_of(folder, name, text, labelled):
    (folder / name).write_text(text, encoding="utf-8", newline="")
    return Rows(folder / name, labelled=labelled)


def word_pieces():
    """A BERT-like tokenizer of single letters."""
    letters = sorted(set("".join(WORDS) + CONTEXT + "When?abcdefgh"))
    names = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *letters, *(f"##{letter}" for letter in letters)]
    tokenizer = Tokenizer(models.WordPiece({name: index for index, name in enumerate(names)}, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    inputs = ["input_ids", "token_type_ids", "attention_mask"]
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="[PAD]", model_input_names=inputs)


@pytest.mark.parametrize("name", TAGGED)
def test_tagged_words_are_read_as_people_save_them(tmp_path, name):
    rows = rows_of(tmp_path, name, TAGGED[name], "tags")
    assert list(rows) == [{"text": " ".join(WORDS), "words": WORDS, "label": TAGS}]
    assert class_names(rows) == sorted(CLASSES)


def test_a_data_sets_tags_keep_their_names_and_order(tmp_path):
    table = datasets.Dataset.from_dict({"tokens": [WORDS], "ner_tags": [[CLASSES[tag] for tag in TAGS]]})
    table.cast_column("ner_tags", datasets.Sequence(datasets.ClassLabel(names=list(CLASSES)))).save_to_disk(tmp_path)
    rows = Rows(tmp_path, labelled="tags")
    assert class_names(rows) == list(CLASSES) and next(iter(rows))["label"] == TAGS


@pytest.mark.parametrize("name", ANSWERED)
def test_answers_are_read_as_people_save_them(tmp_path, name):
    expected = {"text": "When?", "text_pair": CONTEXT, "label": [(15, "18")]}
    assert list(rows_of(tmp_path, name, ANSWERED[name], "answers")) == [expected]


@pytest.mark.parametrize(
    ("labelled", "row", "message"),
    [
        ("tags", {"tokens": ["a", "b"], "tags": ["O"]}, r"line 1: 2 word\(s\) have 1 tag"),
        ("tags", {"tokens": ["a"], "tags": [-1]}, "line 1: a word has no tag"),
        ("tags", {"tokens": ["a"], "tags": None}, "line 1: expected a list"),
        ("tags", "a O\nb\n", "line 2: expected a word and its tag"),
        ("answers", ASKED | {"answer": "1999"}, "line 1: the answer '1999' is not in the context"),
        ("answers", ASKED | {"answers": {"start": 3}}, "line 1: expected an answer's text"),
        ("answers", ASKED | {"context": "", "answer": ""}, "line 1: the row needs both"),
        ("answers", ASKED | {"context": "a" * 2**21, "answer": "a"}, "line 1: a text of over 1,048,576"),
        ("answers", {"question": "When?", "answer": "18"}, "line 1: no column is named as the pair"),
    ],
)
def test_a_bad_row_is_refused_with_its_line(tmp_path, labelled, row, message):
    with pytest.raises(ValueError, match=message):
        rows_of(tmp_path, *(("a.txt", row) if isinstance(row, str) else ("a.jsonl", json.dumps(row))), labelled)


@pytest.mark.parametrize("make", [tiny_tokenizer, word_pieces])
@pytest.mark.parametrize("length", [5, 14, 17, 64])
def test_every_word_is_tagged_once_at_its_first_token_however_long_the_row(tmp_path, make, length):
    tokenizer, rows = make(), rows_of(tmp_path, "a.conll", CONLL * 3, "tags")
    examples = list(tagged_examples(rows, tokenizer, length, CLASSES))
    pairs = [pair for one in examples for pair in zip(one["input_ids"], one["labels"], strict=True)]
    found = [(tokenizer.decode(token), label) for token, label in pairs if label != IGNORED]
    assert found == [(word[0], CLASSES[tag]) for word, tag in zip(WORDS, TAGS, strict=True)] * 3
    for example in examples:
        assert len(example["input_ids"]) <= length
        assert length < 14 or next(label for label in example["labels"] if label != IGNORED) != CLASSES["I-PER"]
        assert make is tiny_tokenizer or (example["input_ids"][0], example["input_ids"][-1]) == (2, 3)


@pytest.mark.parametrize("make", [tiny_tokenizer, word_pieces])
def test_some_window_marks_the_answer_and_no_window_marks_anything_else(tmp_path, make):
    tokenizer, generator = make(), random.Random(0)
    for _ in range(40):
        words = ["".join(generator.choices("abcdefg", k=3)) for _ in range(generator.randint(0, 30))]
        words.insert(generator.randint(0, len(words)), "hh h")
        row = {"question": "a b" * generator.randint(1, 20), "context": " ".join(words), "answer": "hh h"}
        length = generator.randint(20, 90)
        examples = list(question_examples(rows_of(tmp_path, "a.jsonl", json.dumps(row), "answers"), tokenizer, length))
        spans = [one["input_ids"][one["start_positions"] : one["end_positions"] + 1] for one in examples]
        marked = [span for span, one in zip(spans, examples, strict=True) if one["end_positions"]]
        assert marked == [tokenizer("hh h", add_special_tokens=False).input_ids] * max(len(marked), 1)
        assert max(len(one["input_ids"]) for one in examples) <= length


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "sentence_id,words,labels\n0,Ada,B-PER\n0,left,O\n", "line 2: every row has one word"),
        ("a.csv", "My tags\n\nSentence #;Words;Labels\n1;Ada;B-PER\n;;\n;left;O\n", "line 4: every row has one word"),
        ("a.tsv", "tokens\ttags\nAda\tB-PER\nleft\tO\n\nBo\tB-PER\n", "line 2: every row has one word"),
        ("a.jsonl", '{"words": "Ada", "label": 1}\n{"words": "left", "label": 0}', "line 1: every row has one word"),
        ("a.conll", "1\tAda\tB-PER\n2\tleft\tO\n\n1\tBo\tB-PER\n", "line 1: the first column numbers"),
        ("a.conll", "# id = 7\n0 Ada B-PER\n1-2 left O\n", "line 2: the first column numbers"),
        ("a.conll", "s1 Ada B-PER\ns1 left O\n\ns2 Bo B-PER\n", "line 1: the first column .* names their sentence"),
        ("a.conll", "#\tnews\nAda\tB-PER\n", "line 1: .* may be a comment"),
        ("a.conll", "Bo\tO\n\n#id\t7\n\nAda\tB-PER\n", "line 3: .* may be a comment"),
        ("a.conll", "# sent_id\t1\nAda\tNN\t1\n", "line 1: .* may be a comment"),
        ("a.conll", "Word\tTag\nAda\tB-PER\n", "line 1: a header"),
        ("a.conll", "Tags of March\n\nAda NN\n", "line 3: .* same columns as on line 1"),
        ("a.conll", "March tags\n\nAda\tNN\n", "line 1: 'March tags' may be a title"),
        ("a.conll", "March tags\n\nAda B-PER\n", "line 1: 'March tags' may be a title"),
        ("a.conll", "B-PER\tAda\nO\tleft\n", "line 1: the first column holds tags"),
        ("a.conll", '"Ada"\t"B-PER"\n', "line 1: the cells are in quotes"),
    ],
)
def test_a_file_whose_words_or_sentences_would_be_guessed_is_refused(tmp_path, name, text, message):
    with pytest.raises(ValueError, match=message):
        list(rows_of(tmp_path, name, text, "tags"))


@pytest.mark.parametrize(
    ("name", "text", "sentences"),
    [
        ("a.conll", "#\tO\n1\tO\n\n#oslo\tB-LOC\n", ["# 1", "#oslo"]),
        ("a.conll", "1 CD O\n2 CD O\n\nAda NN B-PER\nleft VB O\n", ["1 2", "Ada left"]),
        ("a.csv", "words,labels\nHi,O\nAda left,B-PER O\nBo,B-PER\n", ["Hi", "Ada left", "Bo"]),
    ],
)
def test_hashes_numbers_and_lone_words_can_be_sentences(tmp_path, name, text, sentences):
    assert [row["text"] for row in rows_of(tmp_path, name, text, "tags")] == sentences


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", json.dumps(ASKED | {"answer": "18", "answer_start": 26})),
        ("a.jsonl", json.dumps(ASKED | {"answers": ["18"], "answer_start": [26]})),
        ("a.jsonl", json.dumps(ASKED | {"answers": {"Text": ["18"], "Answer_Start": [26]}})),
        ("a.csv", f"Question;Context;Answer;Answer Start\nWhen?;{CONTEXT};18;26,0\n"),
    ],
)
def test_an_answers_offset_is_used_wherever_it_is_given(tmp_path, caplog, name, text):
    assert [row["label"] for row in rows_of(tmp_path, name, text, "answers")] == [[(26, "18")]]
    assert not caplog.text


@pytest.mark.parametrize("offset", [float("inf"), 1e300, 2.5, "soon", True])
def test_an_offset_that_is_no_whole_number_is_refused_with_its_line(tmp_path, offset):
    for cells in ({"answer": "18", "answer_start": offset}, {"answers": {"text": ["18"], "answer_start": [offset]}}):
        with pytest.raises(ValueError, match=r"line 1: answer_start .* whole number"):
            rows_of(tmp_path, "a.jsonl", json.dumps(ASKED | cells), "answers")


@pytest.mark.parametrize(
    ("cells", "warning"),
    [
        ({"question": "When? " * 20, "answer": "feet"}, "Cut 1 long question(s) to fit max_length 32;"),
        ({"answer": CONTEXT}, "holds the whole answer of 1 question(s);"),
        ({"answer": "18"}, "nearest of several places in 1 row(s) with no right answer_start;"),
    ],
)
def test_what_a_question_loses_is_counted(tmp_path, caplog, cells, warning):
    list(question_examples(rows_of(tmp_path, "a.jsonl", json.dumps(ASKED | cells), "answers"), tiny_tokenizer(), 32))
    assert warning in caplog.text


def test_a_tag_whose_word_has_no_token_is_counted(tmp_path, caplog):
    rows = rows_of(tmp_path, "a.jsonl", json.dumps({"tokens": ["Ada", " "], "tags": ["B-PER", "O"]}), "tags")
    list(tagged_examples(rows, word_pieces(), 16, CLASSES))
    assert "no token of its own in 1 row(s);" in caplog.text


@pytest.mark.parametrize(
    ("labelled", "record"),
    [
        ("answers", ASKED | {"answers": {"text": ["18"], "answer_start": [15]}}),
        ("answers", ASKED | {"answers": ["18", "89"]}),
        ("tags", {"tokens": ["a"] * 1001, "tags": ["O"] * 1001}),
    ],
)
def test_lists_that_to_csv_has_spoilt_are_refused_with_the_cause(tmp_path, labelled, record):
    datasets.Dataset.from_list([record]).to_csv(tmp_path / "a.csv")
    with pytest.raises(ValueError, match=r"line 2: .*NumPy.*to_csv.*JSONL"):
        Rows(tmp_path / "a.csv", labelled=labelled)
