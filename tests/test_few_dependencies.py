"""GPU machines often have neither `datasets` nor `evaluate`."""

import subprocess
import sys

CODE = """
import sys
sys.modules["datasets"] = sys.modules["evaluate"] = None
from splat_hf.cli import main
main(["convert", *sys.argv[1:], *"--window 4 --length 32 --tokens 256 --num-anchors 8 --slots 4".split()])
main("bench --cases causal --lengths 32 --width 64 --rounds 1 --matmul-size 64 --device cpu --results r.json".split())
"""


def test_convert_from_a_text_file_and_bench_need_neither_datasets_nor_evaluate(files, tmp_path):
    command = [sys.executable, "-c", CODE, files.plain, "out", "--data", files.text]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    assert (tmp_path / "out" / "model.safetensors").is_file()
    assert '"seconds"' in (tmp_path / "r.json").read_text()
