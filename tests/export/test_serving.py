"""`transformers serve` on a folder as it was saved."""

import os
import socket
import subprocess
import sys
import time

import pytest
from tiny import tiny_converted, tiny_host, tiny_tokenizer

openai = pytest.importorskip("openai")

TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
CHAT = [{"role": "user", "content": "Tell me about the lighthouse."}]
SERVE = "import sys; sys.modules['splat_hf'] = None; from transformers.cli.transformers import main; main()"


def reply(model, tokenizer):
    inputs = tokenizer.apply_chat_template(CHAT, return_tensors="pt", return_dict=True)
    output = model.generate(**inputs, max_new_tokens=12, do_sample=False)
    return tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def test_a_served_folder_replies_as_generate_does_without_the_package(tmp_path):
    model, teacher, tokenizer = tiny_converted(), tiny_host(), tiny_tokenizer()
    tokenizer.chat_template = TEMPLATE
    for each in (model, teacher):  # printable ASCII alone, so that no character is split between tokens
        each.lm_head.weight.data[94:] = 0
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "out")
    expected = reply(model, tokenizer)
    assert expected != reply(teacher, tokenizer)

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = ["--trust-remote-code", "--device", "cpu", "--host", "127.0.0.1", "--port", str(port)]
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_MODULES_CACHE": str(tmp_path / "modules")}
    log = tmp_path / "log"
    with log.open("w") as output:
        command = [sys.executable, "-c", SERVE, "serve", "out", *options]
        server = subprocess.Popen(command, cwd=tmp_path, env=environment, stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + 180
        while f"127.0.0.1:{port}" not in log.read_text():
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=5)
        request = {"model": "out", "messages": CHAT, "max_tokens": 12, "temperature": 0}
        assert client.chat.completions.create(**request).choices[0].message.content == expected
        pieces = client.chat.completions.create(**request, stream=True)
        assert "".join(piece.choices[0].delta.content or "" for piece in pieces if piece.choices) == expected
    finally:
        server.kill()
        server.wait()


def test_continuous_batching_is_refused_with_the_reason():
    with pytest.raises(ValueError, match="cannot hold a splat state"):
        tiny_converted().generate_batch([[1, 2, 3]])
