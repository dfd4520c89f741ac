"""From a file of chats to a served assistant: `convert`, `train`, `transformers serve` and its clients."""

import io
import json
import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest
from tiny import tiny_converted, tiny_host, tiny_tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer
from workflow import flags, run, sentences

from splat_hf.cli import main

openai = pytest.importorskip("openai")

TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<eos>{% endfor %}"
    "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)
CHAT = [{"role": "user", "content": "Tell me about the lighthouse."}]
SERVE = "from transformers.cli.transformers import app; app()"  # its `main` would first ask PyPI for a newer version


def reply(model, tokenizer, chat=CHAT):
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    output = model.generate(**inputs, max_new_tokens=12, do_sample=False)
    return tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


@contextmanager
def serving(name, folder):
    """The address of a server that runs in `folder`. None of its processes can import the package."""
    (folder / "splat_hf.py").write_text("raise ImportError")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = ["--trust-remote-code", "--device", "cpu", "--host", "127.0.0.1", "--port", str(port)]
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_MODULES_CACHE": str(folder / "modules")}
    log = folder / "log"
    with log.open("w") as output:
        command = [sys.executable, "-c", SERVE, "serve", name, *options]
        server = subprocess.Popen(command, cwd=folder, env=environment, stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + 300
        while f"127.0.0.1:{port}" not in log.read_text():
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        server.kill()
        server.wait()


def test_a_model_converted_and_tuned_on_chats_is_served_with_the_replies_of_generate(tmp_path, monkeypatch):
    from transformers.cli.chat import Chat

    teacher, tokenizer, chats = tiny_host("qwen3"), tiny_tokenizer(), tmp_path / "chats.jsonl"
    tokenizer.chat_template = TEMPLATE
    teacher.lm_head.weight.data[94:] = 0  # printable ASCII alone, so that no character is split between tokens
    for part in (teacher, tokenizer):
        part.save_pretrained(tmp_path / "teacher")
    answers = ([*CHAT, {"role": "assistant", "content": text}] for text, _ in sentences(8))
    chats.write_text("\n".join(json.dumps({"messages": turns}) for turns in answers))
    options = flags(data=chats, window=4, slots=2, length=32, tokens=64)
    main(["convert", str(tmp_path / "teacher"), str(tmp_path / "converted"), *options])
    run(tmp_path / "out", model=tmp_path / "converted", data=chats, tune="lora", max_length=96, learning_rate=1e-2)

    model = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    expected = reply(model, tokenizer)
    teacher.load_state_dict(model.state_dict(), strict=False)
    assert len(expected) == 12 and expected != reply(teacher, tokenizer)  # a server that ran the host would show
    # The server has its own way to find a Qwen's tool calls, which it would not use for a Splat model.
    assert "tool_calls" in AutoTokenizer.from_pretrained(tmp_path / "out").response_template["fields"]

    with serving("out", tmp_path) as address:
        client = openai.OpenAI(base_url=address, api_key="none", max_retries=5)
        request = {"model": "out", "messages": CHAT, "max_tokens": 12, "temperature": 0}
        assert client.chat.completions.create(**request).choices[0].message.content == expected
        pieces = client.chat.completions.create(**request, stream=True)
        assert "".join(piece.choices[0].delta.content or "" for piece in pieces if piece.choices) == expected

        long_chat = [{"role": "user", "content": CHAT[0]["content"] * 40}]  # the teacher takes 1,024 tokens
        answer = client.chat.completions.create(**request | {"messages": long_chat}).choices[0].message.content
        assert answer == reply(model, tokenizer, long_chat)

        monkeypatch.setattr(sys, "stdin", io.StringIO(f"{CHAT[0]['content']}\nn\n!save\n!exit\n"))
        Chat("out", address, ["do_sample=False", "max_new_tokens=12"], user="me", save_folder=str(tmp_path / "saved"))
    [saved] = (tmp_path / "saved").rglob("*.json")
    assert json.loads(saved.read_text())["chat_history"] == [*CHAT, {"role": "assistant", "content": expected}]


def test_continuous_batching_is_refused_with_the_reason():
    with pytest.raises(ValueError, match="cannot hold a splat state"):
        tiny_converted().generate_batch([[1, 2, 3]])
