"""Whatever a table holds and however it was saved, the reader returns every row that was written, or raises."""

import csv
import io
import json
import random

import pytest

from splat_hf.data.rows import Rows

WORDS = [
    "good",
    "review",
    "text",
    "label",
    "NA",
    "café",
    "5",
    '"',
    '"so"',
    ",",
    ", ",
    ";",
    "|",
    "\t",
    "\n",
    " ",
    "\\",
    "#",
]
OTHER_COLUMNS = ["id", "type", "label"]


def random_table(generator):
    """Returns the suffix, the content, the text column's name, and the texts."""
    style = generator.choice(["csv", "semicolons", "quoted", "escaped tabs", "plain tabs", "jsonl"])
    name = generator.choice(["text", "Review", "body"])
    header = [name, *generator.sample(OTHER_COLUMNS, generator.randint(0, 2))]
    generator.shuffle(header)
    # With both a tab and a line break in its cells, an escaped table can be, byte for byte, another plain one.
    banned = {"plain tabs": "\t\n", "escaped tabs": generator.choice("\t\n")}.get(style, "")
    words = [word for word in WORDS if word not in banned]

    def cell():
        return "".join(generator.choices(words, k=generator.choice([1, 1, 2, 5]))).strip() or "x"

    rows = [[cell() for _ in header] for _ in range(generator.randint(1, 6))]
    rows = [row for row in rows if row != header or len(header) == 1]
    texts = [row[header.index(name)] for row in rows]
    if style == "jsonl":
        return ".jsonl", "".join(json.dumps(dict(zip(header, row, strict=True))) + "\n" for row in rows), name, texts
    file = io.StringIO()
    delimiter = {"csv": ",", "quoted": ",", "semicolons": ";"}.get(style, "\t")
    quoting = csv.QUOTE_ALL if style == "quoted" else csv.QUOTE_MINIMAL
    ending = generator.choice(["\n", "\r\n"])
    writer = csv.writer(file, delimiter=delimiter, quoting=quoting, lineterminator=ending)
    file.write(generator.choice(["", "", "\ufeff", "My data" + 2 * ending]))
    for row in [header, *rows]:
        if style == "plain tabs":
            file.write("\t".join(row) + ending)
        else:
            writer.writerow(row)
        file.write(ending * (generator.random() < 0.15))
    return (".tsv" if delimiter == "\t" else ".csv"), file.getvalue(), name, texts


@pytest.mark.parametrize("seed", range(2))
def test_a_table_gives_every_row_or_an_error(tmp_path, seed):
    generator, read, tables = random.Random(seed), 0, 1000
    for _ in range(tables):
        suffix, content, name, texts = random_table(generator)
        path = tmp_path / f"table{suffix}"
        path.write_bytes(content.encode())
        column = name if name == "body" and generator.random() < 0.5 else None
        try:
            found = [row["text"] for row in Rows(path, column=column)]
        except ValueError as error:
            assert path.name in str(error)
            continue
        read += 1
        if suffix == ".tsv":  # `"a, b"` is written alike by those who escape and by those who do not
            found, texts = ([text.replace('"', "").strip() for text in part] for part in (found, texts))
        assert found == texts, content
    assert read > 0.75 * tables  # a sixth have no known column
