import json

import datasets
import fsspec
import pytest

from splat_hf.data.rows import Rows, read_texts
from splat_hf.training.data import class_names

TEXTS = ["good, fun", "NA", "null", 'he said "no"', "café"]
LABELS = ["yes", "no", "no", "no", "yes"]
CSV = 'text,label\n"good, fun",yes\nNA,no\nnull,no\n"he said ""no""",no\ncafé,yes\n'
SEMICOLONS = 'text;label\ngood, fun;yes\nNA;no\nnull;no\n"he said ""no""";no\ncafé;yes\n'
RECORDS = [{"text": text, "label": label} for text, label in zip(TEXTS, LABELS, strict=True)]
ORDINARY = {
    "clean.csv": CSV,
    "bom_crlf.CSV": "\ufeff" + CSV.replace("\n", "\r\n"),
    "semicolons.csv": SEMICOLONS,
    "excel_hint.csv": "sep=;\n" + SEMICOLONS,
    "capitals.csv": CSV.replace("text,label", "Text, LABEL "),
    "empty_rows.csv": "\n" + CSV.replace("NA,", ",\n\nNA,") + "\n,\n",
    "title.csv": "Reviews, March\n\n" + CSV,
    "trailing_separator.csv": CSV.replace("\n", ",\n"),
    "escaped.tsv": SEMICOLONS.replace(";", "\t"),
    "literal.tsv": "text\tlabel\n" + "".join(f"{row['text']}\t{row['label']}\n" for row in RECORDS),
    "lines.jsonl": "\ufeff" + "\r\n\r\n".join(map(json.dumps, RECORDS)),
    "array.json": json.dumps(RECORDS, indent=1),
}


def write(folder, name, content):
    path = folder / name
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return str(path)


@pytest.mark.parametrize("name", ORDINARY)
def test_an_ordinary_file_reads_like_a_clean_one(tmp_path, name):
    assert list(Rows(write(tmp_path, name, ORDINARY[name]), labelled="class")) == RECORDS


def test_parquet_and_a_saved_dataset_read_alike(tmp_path):
    dataset = datasets.Dataset.from_list(RECORDS)
    dataset.to_parquet(tmp_path / "rows.parquet")
    features = datasets.Features({"text": datasets.Value("string"), "label": datasets.ClassLabel(names=["yes", "no"])})
    datasets.DatasetDict(train=datasets.Dataset.from_list(RECORDS, features)).save_to_disk(tmp_path / "saved")
    saved = Rows(tmp_path / "saved", labelled="class")
    assert list(Rows(tmp_path / "rows.parquet", labelled="class")) == list(saved) == RECORDS
    assert class_names(saved) == ["yes", "no"]


@pytest.mark.parametrize(
    ("body", "texts"),
    [
        ('"opens\t1\nmiddle\t0\ncloses"\t1\n', ['"opens', "middle", 'closes"']),
        ('"Jaws" is long\t1\n"whole"\t0\n', ['"Jaws" is long', '"whole"']),
        ('"two\nlines"\t1\nplain\t0\n', ["two\nlines", "plain"]),
    ],
)
def test_quotes_in_a_tsv_never_swallow_a_row(tmp_path, body, texts):
    assert list(read_texts(write(tmp_path, "a.tsv", "text\tlabel\n" + body))) == texts


def test_running_text_joins_back_and_can_be_read_twice(tmp_path):
    source = write(tmp_path, "book.txt", "\ufeffone\r\n\r\n two \r\nend")
    lines = read_texts(source)
    assert list(lines) == list(lines) == ["one\n", "\n", " two \n", "end"]


@pytest.mark.parametrize(
    ("name", "content", "kind", "message"),
    [
        ("a.csv", "title,body\nx,y\n", None, r"no column is named as the text.*\['title', 'body'\]"),
        ("a.csv", "sentence,content\nx,y\n", None, "could each be the text"),
        ("a.csv", "first row,1\nsecond row,0\n", "class", r"Columns: \['first row', '1'\]"),
        ("a.csv", "text,Text\nx,y\n", None, "same name"),
        ("a.csv", "text,label\nx,1\ngood, fun,1\n", "class", "line 3: 3 cells"),
        ("a.csv", 'text,label\nx,1\n"opens,1\ny,0\n', "class", "line 3: unbalanced quote"),
        ("a.csv", "text,label\nx,1\ny,\n", "class", "line 3: the row has no label"),
        ("a.csv", "text,score\nx,n/a\n", "number", "line 2: 'n/a'"),
        ("a.csv", "text;score\nx;1,234\n", "number", "decimals or thousands"),
        ("a.csv", "text,label\n", "class", "holds no text"),
        ("a.csv", "text\ncafé\n".encode("cp1252"), None, "not UTF-8"),
        ("a.jsonl", '{"text": "x"}\n{"text": }\n', None, "line 2: not valid JSON"),
        ("a.jsonl", '{"text": "x"}\n{"body": "y"}\n', None, "line 2: no column 'text'"),
        ("a.jsonl", '{"text": ["x"]}\n', None, "holds a list"),
        ("a.jsonl", r'{"text": "cut \ud83d"}', None, r"a.jsonl, line 1: half of a character"),
        ("a.txt", "x\n", "class", "has no labels"),
        ("a.parquet", "text\n", None, "not a Parquet file"),
        ("a.xlsx", "x", None, "must end in one of"),
    ],
)
def test_an_ambiguous_or_broken_file_names_the_cause(tmp_path, name, content, kind, message):
    with pytest.raises(ValueError, match=message):
        list(Rows(write(tmp_path, name, content), labelled=kind))


def test_a_row_without_text_is_reported(tmp_path, caplog):
    assert list(read_texts(write(tmp_path, "a.csv", "id,text\n1,x\n2,\n3,y\n"))) == ["x", "y"]
    assert "Skipped 1 row(s)" in caplog.text
    assert "line 3" in caplog.text


def test_labels_merge_across_spellings_and_sort_as_numbers(tmp_path):
    def names(*labels):
        content = "text,label\n" + "".join(f"x,{label}\n" for label in labels)
        return class_names(Rows(write(tmp_path, "a.csv", content), labelled="class"))

    assert names("pos", "Neg", "POS ", "neg") == ["Neg", "pos"]
    assert names("10", "2", "2.0", "-1") == ["-1", "2", "10"]
    with pytest.raises(ValueError, match="regression"):
        names("0.5", "1")


def test_pairs_and_decimal_commas_are_recognised(tmp_path):
    rows = Rows(write(tmp_path, "a.csv", "Sentence 1;Sentence 2;Score\na;b;3,8\n"), labelled="number")
    assert list(rows) == [{"text": "a", "text_pair": "b", "label": 3.8}]


def test_a_folder_never_mixes_its_splits(tmp_path):
    for name in ("train-0", "train-1", "dev", "test"):
        write(tmp_path, f"{name}.csv", f"text\n{name}\n")
    assert list(read_texts(str(tmp_path))) == ["train-0", "train-1"]
    assert list(read_texts(str(tmp_path), split="validation")) == ["dev"]
    with pytest.raises(ValueError, match="no file named for the split 'other'"):
        read_texts(str(tmp_path), split="other")


def test_a_path_that_names_two_splits_belongs_to_one(tmp_path):
    for name in ("train_test/train", "train_test/test", "train/test_pilot"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        write(tmp_path, f"{name}.csv", f"text\n{name}\n")
    assert set(read_texts(str(tmp_path))) == {"train_test/train", "train/test_pilot"}
    assert list(read_texts(str(tmp_path), split="test")) == ["train_test/test"]


def test_only_a_hub_name_reaches_the_hub_loader(tmp_path, monkeypatch):
    calls = []

    def load_dataset(*args, **kwargs):
        calls.append((args, kwargs))
        return datasets.Dataset.from_list(RECORDS).to_iterable_dataset()

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    for source in ("typo.txt", "nowhere/train.jsonl", "data/typo", "./a/b", "corpus", str(tmp_path / "typo")):
        with pytest.raises(FileNotFoundError, match="No such file"):
            read_texts(source)
    assert list(read_texts("owner/name:subset", streaming=True)) == TEXTS
    assert calls == [(("owner/name", "subset"), {"split": "train", "streaming": True})]


@pytest.mark.parametrize(
    "content",
    [
        "body,type\nfine,news\nnice,review\ndull,review\n",
        "body,type\n\ntext,label\n",
        ",body\n0,review\n1,more\n",
        "body\nfine\nreview\nmore\n",
        'body,type\nfine,news\n"a|text|b|c",news\n',
    ],
)
def test_a_row_is_never_taken_for_the_header(tmp_path, content):
    with pytest.raises(ValueError, match=r"no column is named as the text. Columns: \['body'"):
        read_texts(write(tmp_path, "a.csv", content))


@pytest.mark.parametrize("ending", [".gz", ".zst", ".bz2", ".xz"])
def test_a_compressed_file_reads_alike_and_a_cut_one_is_named(tmp_path, ending):
    for name in ("lines.jsonl", "escaped.tsv"):
        path = tmp_path / (name + ending)
        with fsspec.open(path, "wb", compression="infer") as file:
            file.write(ORDINARY[name].encode())
        assert b"good, fun" not in path.read_bytes()[:20]
        assert list(Rows(path, labelled="class")) == RECORDS
        path.write_bytes(path.read_bytes()[:-12])
        with pytest.raises(ValueError, match=f"{path.name} is damaged"):
            list(Rows(path))


def test_several_sources_are_all_read(tmp_path):
    sources = [write(tmp_path, "notes [1].md", "# Title\n"), write(tmp_path, "a.csv", CSV)]
    assert list(read_texts(sources)) == ["# Title\n", *TEXTS]


@pytest.mark.parametrize(
    ("train", "test"),
    [
        (["Emma.txt", "The Girl on the Train.txt"], []),
        (["The Acid Test.txt", "The Girl on the Train.txt"], []),
        (["Train.txt", "Val McDermid/Broken Ground.txt", "the_acid_test.txt", "notes.md"], []),
        (["emma.jsonl", "the_girl_on_the_train.jsonl"], []),
        (["wiki.train.txt"], ["wiki.test.txt"]),
        (["corpus.txt", "Training Day.txt"], ["corpus_test.txt"]),
        (["imdb_train.jsonl"], ["held_out_test.jsonl"]),
        (["data/train-00000-of-00001.jsonl"], ["data/test-00000-of-00001.jsonl"]),
    ],
)
def test_a_word_in_a_title_names_no_split(tmp_path, train, test):
    for name in train + test:
        write(tmp_path, name, json.dumps({"text": name}) if name.endswith(".jsonl") else name)
    assert sorted(read_texts(tmp_path)) == sorted(train)
    assert not test or list(read_texts(tmp_path, split="test")) == test


def test_a_table_that_may_be_held_out_is_neither_trained_on_nor_dropped(tmp_path):
    for name in ("notes.csv", "blood_test_results.csv"):
        write(tmp_path, name, CSV)
    with pytest.raises(ValueError, match=r"blood_test_results\.csv may or may not be the test split"):
        read_texts(tmp_path)


def test_a_linked_folder_is_read(tmp_path):
    write(tmp_path, "books/a.txt", "near")
    write(tmp_path, "elsewhere/b.txt", "far")
    (tmp_path / "books" / "more").symlink_to(tmp_path / "elsewhere")
    assert list(read_texts(tmp_path / "books")) == ["near", "far"]
