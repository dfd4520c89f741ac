"""No column that holds input is left out in silence."""

import json

import pytest

from splat_hf.data.rows import Rows

ASKED = {"instruction": "Who?", "context": "", "response": "Ada"}
WITH_CONTEXT = ASKED | {"context": "Ada left."}


@pytest.fixture
def read(tmp_path):
    def rows(*records, **options):
        (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
        return list(Rows(tmp_path / "a.jsonl", **options))

    return rows


@pytest.mark.parametrize("name", ["context", "Passage", "system", "history"])
def test_a_sources_context_is_refused_at_the_first_row_that_has_one(read, name):
    with pytest.raises(ValueError, match=f"line 2: the column '{name}' holds input.*--pair-column {name}"):
        read(ASKED, ASKED | {name: "Ada left."}, labelled="target")


def test_the_options_that_the_error_names_add_the_context_or_go_without_it(read, caplog):
    [row] = read(WITH_CONTEXT, labelled="target", pair_column="context")
    assert row == {"text": "Who?", "text_pair": "Ada left.", "label": "Ada"}
    assert not caplog.text
    assert read(WITH_CONTEXT, labelled="target", column="instruction") == [{"text": "Who?", "label": "Ada"}]
    assert "the column 'context' is not read" in caplog.text


@pytest.mark.parametrize(
    ("labelled", "record"),
    [
        ("target", {"source": "a", "target": "b"}),
        ("class", {"text": "a", "label": "b"}),
        (None, {"prompt": "a", "completion": "b"}),
    ],
)
def test_any_other_column_of_text_is_named_once(read, caplog, labelled, record):
    record = record | {"Background": "Long ago", "row_id": "a7", "year": 1951}
    read(record, record, labelled=labelled)
    assert [message.partition(": ")[2] for message in caplog.messages] == ["the column 'Background' is not read."]


def test_a_rejected_target_is_skipped(read, caplog):
    records = [{"prompt": "q", "completion": text, "label": text == "good"} for text in ("bad", "good")]
    assert read(*records, labelled="target") == [{"text": "q", "label": "good"}]
    assert "Skipped 1 row(s) whose label rejects their answer" in caplog.text
