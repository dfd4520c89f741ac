"""What can be known about the Triton path without a GPU."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from tiny import run_without_package

from splat_hf import SplatConfig, SplatForCausalLM
from splat_hf.ops.triton import BLOCKS_PER_PROGRAM, address_constants, step_constants, use_triton

ROOT = Path(__file__).resolve().parents[2]
SMALLEST_SHARED_MEMORY = 99 * 1024


def compile_kernel(name, pointers, constants, architecture, **options):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    from splat_hf.ops import triton_kernels

    kernel = getattr(triton_kernels, name)
    signature = {arg: "constexpr" if arg in constants else pointers.get(arg, "i32") for arg in kernel.arg_names}
    source = triton.compiler.ASTSource(kernel, signature, constants)
    return triton.compile(source, target=GPUTarget("cuda", architecture, 32), options=options)


def launch_of(name, dtype):
    """A kernel's pointer types, constants and options. In bf16 the shapes are the largest, and in fp32 odd ones."""
    half = dtype == torch.bfloat16
    data = "*bf16" if half else "*fp32"
    if name == "decode_step":
        pointers = dict.fromkeys(("query", "key", "value"), data) | dict.fromkeys(("state", "read"), "*fp32")
        if half:
            return pointers | {"log_decay": "*fp32", "starts": "*u8"}, step_constants(3, 512, 512), 4
        return pointers, step_constants(1, 10, 7) | {"log_decay": None, "starts": None}, 4
    pointers = dict.fromkeys(("x", "code", "grad_code", "grad_x"), data) | {"anchors": "*fp32", "grad_anchors": "*fp32"}
    constants = address_constants(*((64, 128) if half else (5, 19)), dtype)
    if name == "address_forward":
        return pointers, constants | {"LEAST": 1e-18}, 4
    return pointers, constants | {"BLOCKS": BLOCKS_PER_PROGRAM}, 8


@pytest.mark.parametrize(("architecture", "dtype"), [(80, torch.float32), (80, torch.bfloat16), (90, torch.bfloat16)])
@pytest.mark.parametrize("name", ["address_forward", "address_backward", "decode_step"])
def test_each_kernel_compiles_ahead_of_time(name, architecture, dtype, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    pointers, constants, warps = launch_of(name, dtype)
    compiled = compile_kernel(name, pointers, constants, architecture, num_warps=warps, num_stages=1)
    assert f".target sm_{architecture}" in compiled.asm["ptx"]
    assert compiled.asm["cubin"]
    assert compiled.metadata.shared <= SMALLEST_SHARED_MEMORY


def test_the_switch_leaves_cpu_tensors_to_pytorch(monkeypatch):
    monkeypatch.setenv("SPLAT_HF_TRITON", "1")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    assert not use_triton(torch.ones(1))


def test_the_gpu_command_passes_in_the_interpreter_without_the_optional_packages(tmp_path):
    pytest.importorskip("triton")
    absent = ("matplotlib", "datasets", "evaluate", "peft", "accelerate")
    code = (
        f"import runpy, sys; sys.modules.update(dict.fromkeys({absent}));"
        f"runpy.run_path({str(ROOT / 'benchmarks' / 'gpu.py')!r}, run_name='__main__')"
    )
    options = "--device cpu --cases causal --lengths 8 --width 64 --rounds 1 --matmul-size 64 --results cpu.json"
    environment = os.environ | {
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTEST_ADDOPTS": "-k 'not no_waiting and not simulated'",
    }
    result = subprocess.run(
        [sys.executable, "-c", code, *options.split()], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
    assert " passed" in result.stdout and "skipped" not in result.stdout
    assert all(row["seconds"] for row in json.loads((tmp_path / "cpu.json").read_text())["rows"])


def test_a_checkpoint_loads_from_a_folder_and_from_the_hub_without_triton(tmp_path):
    model = SplatForCausalLM(SplatConfig(vocab_size=40, hidden_size=16, layer_types=["linear_attention"])).eval()
    prompt = torch.arange(12)[None]
    model.save_pretrained(tmp_path / "saved")
    assert list((tmp_path / "saved").glob("*triton_kernels.py"))
    # A filled download cache takes Transformers down its Hub route, which checks the imports of every file.
    repository, commit = tmp_path / "hub" / "models--someone--tiny", "0" * 40
    shutil.copytree(tmp_path / "saved", repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    code = f"""
sys.modules["triton"] = None
import os, pytest, torch, transformers
prompt = torch.tensor({prompt.tolist()})
for name in ("saved", "someone/tiny"):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, trust_remote_code=True)
    print(model(prompt).logits[0, -1].tolist())
os.environ.update(SPLAT_HF_TRITON="1", TRITON_INTERPRET="1")
with pytest.raises(ImportError, match="SPLAT_HF_TRITON=1 needs Triton"):
    model(prompt)
"""
    output = run_without_package(code, tmp_path, HF_HUB_CACHE=str(tmp_path / "hub"), HF_HUB_OFFLINE="1")
    logits = torch.tensor([json.loads(line) for line in output.splitlines()])
    torch.testing.assert_close(logits, model(prompt).logits[:, -1].expand(2, -1))
