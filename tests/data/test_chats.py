import csv
import json
import sys
from itertools import count

import datasets
import pytest
from tiny import tiny_tokenizer

from splat_hf.data.chats import turn_marks
from splat_hf.data.rows import Rows
from splat_hf.data.tokens import causal_pieces
from splat_hf.training.examples import build_dataset, packed_examples

# The layout of SmolLM2's: a system turn of its own, no generation tags, and no tool calls.
UNTAGGED = (
    "{% if messages[0].role != 'system' %}<|im_start|>system\nBe kind<|im_end|>\n{% endif %}"
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n{% endfor %}"
)
TAGGED = (
    "{% for tool in tools or [] %}Tool {{ tool.function.name }}. {% endfor %}"
    "{% for turn in messages %}[{{ turn.role }}]{% if turn.role == 'assistant' %}{% generation %}{{ turn.content }}"
    "{% for call in turn.tool_calls %}{{ call.function.name }}({{ call.function.arguments.city }}){% endfor %}"
    "<|im_end|>{% endgeneration %}{% else %}{{ turn.content }}<|im_end|>{% endif %}{% endfor %}"
)
CALL = {"type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}


def turns(*contents):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(contents)]


def chat_tokenizer(template):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    tokenizer.chat_template = template
    return tokenizer


@pytest.fixture
def pack(tmp_path):
    def examples(template, *records, length=128, suffix=".jsonl", **options):
        """Each example's text, and its scored text."""
        path, tokenizer = tmp_path / f"chats{suffix}", chat_tokenizer(template)
        if suffix == ".parquet":
            datasets.Dataset.from_list(list(records)).to_parquet(path)
        elif suffix == ".csv":
            with path.open("w", newline="") as file:
                csv.writer(file).writerows([records[0], *(record.values() for record in records)])
        else:
            path.write_text("\n".join(map(json.dumps, records)))
        return [
            tuple(
                tokenizer.decode([token for token in row[name] if token not in (-100, tokenizer.pad_token_id)])
                for name in ("input_ids", "labels")
            )
            for row in packed_examples(Rows(path), tokenizer, length, **options)
        ]

    return examples


@pytest.mark.parametrize("template", [UNTAGGED, TAGGED], ids=["untagged", "tagged"])
def test_the_labels_are_the_assistants_tokens_and_their_end_marker(pack, template):
    chat = turns("assistant", "assistant", "Café?", "Café!")
    whole = chat_tokenizer(template).apply_chat_template(chat, tokenize=False)
    assert pack(template, {"messages": chat}) == [(whole, "assistant<|im_end|>Café!<|im_end|>")]
    assert (
        whole.endswith(scored := pack(template, {"messages": chat}, assistant_only=False)[0][1]) and "Café?" in scored
    )


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
def test_tool_calls_are_scored_and_their_results_are_not(pack, suffix):
    chat = [
        {"role": "developer", "content": "Be brief"},
        {"role": "user", "content": "Cold?"},
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"role": "tool", "content": "-3"},
        {"role": "assistant", "content": "Yes"},
    ]
    [(text, scored)] = pack(TAGGED, {"messages": chat, "tools": [{"function": {"name": "weather"}}]}, suffix=suffix)
    assert text.startswith("Tool weather. [system]Be brief")
    assert scored == "weather(Oslo)<|im_end|>Yes<|im_end|>"


@pytest.mark.parametrize(
    ("template", "record", "scored"),
    [
        (UNTAGGED, {"prompt": "Sky?", "completion": "Blue"}, "Blue<|im_end|>"),
        (UNTAGGED, {"prompt": "2 + 2?", "completion": 4}, "4<|im_end|>"),
        (None, {"prompt": "The sky is", "completion": " blue"}, " blue<eos>"),
        (UNTAGGED, {"prompt": turns("a", "b", "c"), "completion": turns("c", "d")[1:]}, "d<|im_end|>"),
        (UNTAGGED, {"messages": [*turns("a"), turns("a", "b")[1] | {"weight": 0}, *turns("c", "d")]}, "d<|im_end|>"),
        (UNTAGGED, {"messages": turns("a", [{"type": "text", "text": "b"}])}, "b<|im_end|>"),
        (UNTAGGED, {"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": 7}]}, "7<|im_end|>"),
        (UNTAGGED, {"chat_history": [*turns("a"), {"role": "Assistant", "content": "b"}]}, "b<|im_end|>"),
    ],
)
def test_each_form_of_chat_scores_its_answer(pack, template, record, scored):
    assert pack(template, record)[0][1] == scored


@pytest.mark.parametrize("write", [str, json.dumps], ids=["as pandas does", "as JSON"])
def test_turns_in_a_tables_cells_are_turns_and_a_system_column_comes_first(pack, write):
    chat = turns("It's late?", "No")
    expected = pack(UNTAGGED, {"messages": [{"role": "system", "content": "Be brief"}, *chat]})
    for cells in ({"messages": write(chat)}, {"prompt": write(chat[:1]), "completion": write(chat[1:])}):
        assert pack(UNTAGGED, cells | {"system": "Be brief"}, suffix=".csv") == expected


def test_a_tables_prompt_and_completion_do_not_run_together(pack):
    assert pack(None, {"prompt": "It is", "completion": " blue"}, suffix=".csv") == [("It is blue<eos>", " blue<eos>")]


def test_a_turn_a_row_is_not_taken_for_documents_in_silence(pack, caplog):
    pack(UNTAGGED, *turns("a", "b"))
    assert "'content' is read as plain text. For chats, give each its turns as a list" in caplog.text


def test_generation_tags_mark_the_same_tokens(pack):
    chat, tokenizer = turns("a b", " c\n", "d", "a b"), chat_tokenizer(TAGGED)
    tagged = tokenizer.apply_chat_template(chat, return_dict=True, return_assistant_tokens_mask=True)
    marked = [token for token, mark in zip(tagged["input_ids"], tagged["assistant_masks"], strict=True) if mark]
    assert pack(TAGGED, {"messages": chat})[0][1] == tokenizer.decode(marked) == " c\n<|im_end|>a b<|im_end|>"


@pytest.mark.parametrize(
    ("turn", "scored"),
    [
        ("{{ turn.content }}{{ '<eos>' if loop.last else '<|im_end|>' }}", "b<|im_end|>d<eos>"),
        ("{{ turn.content }}", "b<|im_start|>d<|im_start|>"),
        ("{{ '<think>' if turn.role == 'assistant' }}{{ turn.content }}<eos>", "<think>b<eos><think>d<eos>"),
    ],
    ids=["a last answer ends otherwise", "the next turn ends an answer", "an answer opens with a mark"],
)
def test_the_labels_are_what_the_model_must_write_after_its_prompt_in_order_to_stop(pack, turn, scored):
    template = "{% for turn in messages %}<|im_start|>{{ turn.role }}:" + turn + "{% endfor %}"
    template += "{{ '<|im_start|>assistant:' if add_generation_prompt }}"
    assert pack(template, {"messages": turns(*"abcd")})[0][1] == scored


def test_a_template_that_takes_only_parts_is_given_parts(pack):
    template = UNTAGGED.replace("{{ turn.content }}", "{% for part in turn.content %}{{ part.text }}{% endfor %}")
    assert pack(template, {"messages": turns(*"abcd")}) == pack(UNTAGGED, {"messages": turns(*"abcd")})
    assert turn_marks(chat_tokenizer(template)) == turn_marks(chat_tokenizer(UNTAGGED)) is not None


def test_a_template_may_refuse_a_result_that_follows_no_call(pack):
    strict = "{% for turn in messages if turn.role == 'tool' and not messages[1].tool_calls %}"
    strict += "{{ raise_exception('no call') }}{% endfor %}"
    chat = [*turns("Cold?"), {"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "content": "-3"}]
    assert pack(strict + TAGGED, {"messages": chat})[0][1] == "weather(Oslo)<|im_end|>"


def test_older_function_calls_and_a_rows_template_settings_reach_the_template(pack):
    call = {"role": "assistant", "content": "Hm. ", "function_call": CALL["function"]}
    chat = [*turns("Cold?"), call, {"role": "function", "content": "-3"}]
    row = {"messages": chat, "functions": [{"name": "weather"}], "chat_template_kwargs": {"mood": "Calm. "}}
    [(text, scored)] = pack("{{ mood }}" + TAGGED, row)
    assert text.startswith("Calm. Tool weather. ") and "[tool]-3" in text
    assert scored == "Hm. weather(Oslo)<|im_end|>"


def test_a_chat_that_fits_in_a_row_is_not_split_and_a_long_one_loses_no_answer(pack):
    chat, long = turns("q" * 20, "a" * 20), "word " * 2000
    assert [scored for _, scored in pack(TAGGED, *[{"messages": chat}] * 3, length=100)] == [
        "a" * 20 + "<|im_end|>"
    ] * 3
    assert pack(TAGGED, {"messages": turns(long, long)}, length=2**15)[0][1] == long + "<|im_end|>"


@pytest.mark.parametrize(
    ("template", "chat", "message"),
    [
        (None, turns("a", "b"), "line 1 is a chat, but the tokenizer has no chat template"),
        (UNTAGGED, [{"role": "robot", "content": "a"}], "line 2: unknown role 'robot'"),
        (UNTAGGED, turns("a"), "line 2: the assistant says nothing"),
        (UNTAGGED, ["a"], "line 2: expected turns"),
        (UNTAGGED, [{"role": "user", "text": "a"}, turns("a", "b")[1]], "line 2: expected turns"),
        (UNTAGGED, turns("a", "\ud83d"), "line 2: half of a character"),
        (UNTAGGED, [*turns("a"), {"role": "assistant", "tool_calls": [CALL]}], "line 2: .* leaves tool calls out"),
        ("{{ messages[0].content }}", turns("a", "b"), "line 1: .* leaves the assistant's text out"),
        ("{{ raise_exception('no') }}", turns("a", "b"), "line 1: the chat template refuses"),
    ],
)
def test_a_chat_that_cannot_be_trained_on_names_its_line(pack, template, chat, message):
    with pytest.raises(ValueError, match=message):
        pack(template, {"messages": turns("a", "b")}, {"messages": chat})


def answer(**fields):
    return {"role": "assistant"} | fields


@pytest.mark.parametrize("assistant_only", [True, False])
@pytest.mark.parametrize("size", [100, 10_000])
def test_a_chat_whose_question_is_longer_than_a_row_is_skipped_and_counted(pack, caplog, assistant_only, size):
    long, short = {"messages": turns("q" * size, "lost")}, {"messages": turns("q", "kept")}
    [(text, _)] = pack(TAGGED, long, short, long, length=64, assistant_only=assistant_only)
    assert text == "[user]q<|im_end|>[assistant]kept<|im_end|>"
    assert "Skipped 2 chat(s) whose first answer starts beyond max_length 64; the first is" in caplog.text


def test_no_answer_runs_on_into_a_row_without_its_question(pack, caplog):
    chats = [turns("q", "a", "r" * 60, "lost"), turns("q", "b" * 100)]
    rows = pack(TAGGED, *({"messages": chat} for chat in chats), length=40)
    assert [scored for _, scored in rows] == ["a<|im_end|>", "b" * 21]
    assert "Cut off answers of 2 chat(s) at max_length 40" in caplog.text


def test_a_run_that_reuses_cached_examples_is_warned_again(tmp_path, caplog):
    path = tmp_path / "chats.jsonl"
    path.write_text("\n".join(json.dumps({"messages": turns(question, "a")}) for question in ("q", "q" * 99)))
    for _ in range(2):
        caplog.clear()
        build_dataset(packed_examples, Rows(path), chat_tokenizer(TAGGED), 64)
        assert caplog.text.count("Skipped 1 chat(s) whose first answer starts beyond max_length 64;") == 1


@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".parquet"])
@pytest.mark.parametrize(("yes", "no"), [(True, False), ("TRUE", "FALSE"), (1, 0)])
def test_a_rejected_answer_is_skipped_and_counted(pack, caplog, suffix, yes, no):
    rows = [{"prompt": "q", "completion": text, "Label": label} for text, label in (("bad", no), ("good", yes))]
    assert [scored for _, scored in pack(TAGGED, *rows, suffix=suffix)] == ["good<|im_end|>"]
    assert "Skipped 1 row(s) whose label rejects their answer" in caplog.text


@pytest.mark.parametrize("verdict", [{"weight": "0"}, {"weight": "false"}, {"label": False}])
def test_a_rejected_turn_is_not_scored(pack, verdict):
    chat = [*turns("a"), answer(content="bad", **verdict), *turns("c", "d")]
    assert pack(TAGGED, {"messages": chat})[0][1] == "d<|im_end|>"


@pytest.mark.parametrize(
    ("turn", "message"),
    [
        (answer(Content="b"), "the key 'content', and found 'Content'"),
        (answer(Content="b", tool_calls=[CALL]), "the key 'content', and found 'Content'"),
        (answer(content="b", Weight=0), "the key 'weight', and found 'Weight'"),
        (answer(text="b"), "expected turns with a 'content'"),
        (answer(content=None, tool_calls=[]), "expected turns with a 'content'"),
        ({"role": "system", "text": "b"}, "expected turns with a 'content'"),
        (answer(content=" "), "says nothing in turn 2"),
    ],
)
def test_a_turn_whose_content_cannot_be_found_is_refused(pack, turn, message):
    with pytest.raises(ValueError, match=f"line 1: .*{message}"):
        pack(TAGGED, {"messages": [*turns("a"), turn, *turns("c", "d")]})


@pytest.mark.parametrize(
    ("cells", "message"),
    [({"label": "bad"}, "must be true, false, 1 or 0, not 'bad'"), ({"Context": "c"}, "'Context' holds input")],
)
def test_a_column_that_bears_on_a_completion_is_not_ignored(pack, cells, message):
    with pytest.raises(ValueError, match=f"line 1: .*{message}"):
        pack(TAGGED, {"prompt": "q", "completion": "a"} | cells)


@pytest.mark.parametrize(
    "record",
    [{"messages": turns("a", "b")}, {"prompt": turns("a", "b", "c"), "completion": turns("c", "d")[1:]}],
    ids=["messages", "prompt and completion"],
)
def test_chats_written_by_to_csv_are_refused_with_the_cause(tmp_path, record):
    datasets.Dataset.from_list([record]).to_csv(tmp_path / "chats.csv")
    with pytest.raises(ValueError, match=r"line 2: .*NumPy.*to_csv.*JSONL"):
        Rows(tmp_path / "chats.csv")


# Like DeepSeek-R1's, this keeps only what follows an answer's reasoning.
FORGETFUL = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}:{{ turn.content.split('</think>')[-1] }}<eos>{% endfor %}"
    "{{ '<|im_start|>assistant:<think>' if add_generation_prompt }}"
)
# Like GLM's, this has no end marker, and shows the reasoning of the last answer only.
ENDLESS = (
    "{% for turn in messages %}{% set parts = turn.content.split('</think>') %}"
    "{% if turn.role == 'assistant' %}<|im_start|>{{ parts[0] if loop.last and parts[1:] else '<think>' }}</think>"
    "{% else %}<|im_end|>{% endif %}{{ parts[-1] }}{% endfor %}{{ '<|im_start|>' if add_generation_prompt }}"
)
REASONED = "<think>why</think>so"


@pytest.mark.parametrize(
    ("template", "record", "loss"),
    [
        (FORGETFUL, {"messages": turns("a", REASONED)}, "the assistant's reasoning"),
        (FORGETFUL, {"messages": turns("so", "<think>so</think>so")}, "the assistant's reasoning"),
        (FORGETFUL, {"messages": [*turns("a"), answer(content="b", thinking="why")]}, "the assistant's reasoning"),
        (ENDLESS, {"messages": turns("a", REASONED, "c", REASONED)}, "the assistant's reasoning"),
        (UNTAGGED.replace("turn.content", "turn.content[:20]"), {"messages": turns("a", "b" * 30)}, "the assistant's"),
        (UNTAGGED.replace("in messages", "in messages[-2:]"), {"messages": turns(*"ab"), "system": "c"}, "the system"),
        (UNTAGGED, {"messages": turns(*"ab"), "tools": [{"function": {"name": "weather"}}]}, "the list of tools"),
    ],
)
def test_a_template_that_drops_a_part_of_a_chat_is_refused(pack, template, record, loss):
    with pytest.raises(ValueError, match=f"line 1: the chat template leaves {loss}"):
        pack(template, record)


def test_an_answer_that_is_not_scored_may_lose_its_reasoning(pack):
    row = {"prompt": turns("a", REASONED, "c"), "completion": [answer(content=REASONED)]}
    assert pack(ENDLESS, row)[0][1] == REASONED + "<|im_end|>"


def test_measuring_a_model_on_chats_that_lose_a_part_is_only_warned_of(tmp_path, caplog):
    (tmp_path / "chats.jsonl").write_text(json.dumps({"messages": turns("a", REASONED)}))
    tokenizer = chat_tokenizer(FORGETFUL)
    [piece] = causal_pieces(Rows(tmp_path / "chats.jsonl"), tokenizer)
    assert tokenizer.decode(piece.tokens).endswith("assistant:so<eos>")
    assert "leaves the assistant's reasoning out" in caplog.text


@pytest.mark.parametrize(
    ("template", "scored"),
    [
        (ENDLESS, "<think></think>b<|im_end|><think></think>d<|im_end|>"),
        (
            "{% for turn in messages %}<|im_start|>{{ turn.content + '\\n' }}{% endfor %}",
            "b\n<|im_start|>d\n<|im_start|>",
        ),
        ("{% for turn in messages %}#{{ turn.content }}{% endfor %}", "b#d<eos>"),
    ],
    ids=["as GLM's", "with line ends", "with no special token"],
)
def test_a_last_answer_is_taught_to_stop_though_the_template_does_not_end_it(pack, template, scored):
    assert pack(template, {"messages": turns(*"abcd")})[0][1] == scored


def test_the_work_of_reading_a_chat_grows_with_its_turns_and_no_faster(tmp_path):
    def steps(exchanges):
        """How many Python functions and generators are entered, the template's included."""
        exchange = [*turns("q"), answer(tool_calls=[CALL]), {"role": "tool", "content": "-3"}, answer(content="a")]
        (tmp_path / "chat.jsonl").write_text(json.dumps({"messages": exchange * exchanges}))
        rows, counter = Rows(tmp_path / "chat.jsonl"), count()
        sys.setprofile(lambda *_: next(counter))
        try:
            [example] = packed_examples(rows, tokenizer, 128 * exchanges)
        finally:
            sys.setprofile(None)
        scored = [token for token in example["labels"] if token != -100]
        assert tokenizer.decode(scored) == "weather(Oslo)<|im_end|>a<|im_end|>" * exchanges
        return next(counter)

    tokenizer = chat_tokenizer(TAGGED)
    steps(1)  # compiles the template
    assert steps(250) < 12 * steps(25)
