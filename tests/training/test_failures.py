"""Every command ends a failure of the disk or of a file in one line that names the file."""

import contextlib
import os
import shutil
import sys

import pytest
from workflow import SMALL, flags

from splat_hf.cli import main


def command(name, model, data, output):
    return {
        "train": ["train", *flags(**SMALL, model=model, data=data, output_dir=output)],
        "convert": ["convert", str(model), str(output), *flags(data=data, length=128, tokens=256)],
        "eval": ["eval", str(model), *flags(data=data, lengths=32)],
        "inspect": ["inspect", str(model), *flags(data=data)],
    }[name]


def last_line(argv, capsys):
    with pytest.raises(SystemExit) as ending:
        main(argv)
    assert ending.value.code == 1
    return capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize("name", ["train", "convert", "eval", "inspect"])
def test_cut_weights_and_a_lone_surrogate_are_named(files, tmp_path, capsys, name):
    whole = files.plain if name == "convert" else files.llama
    cut = shutil.copytree(whole, tmp_path / "cut")
    os.truncate(cut / "model.safetensors", 20_000)
    assert str(cut / "model.safetensors") in last_line(command(name, cut, files.text, tmp_path / "a"), capsys)
    (data := tmp_path / "a.jsonl").write_text('{"text": "fine"}\n{"text": "cut \\ud83d"}\n')
    assert f"{data}, line 2" in last_line(command(name, whole, data, tmp_path / "b"), capsys)


@contextlib.contextmanager
def files_of_at_most(size):
    import resource

    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.skipif(sys.platform == "win32", reason="a limit on the size of files stands in for a full disk")
@pytest.mark.parametrize(
    ("name", "size", "file"),
    [
        ("train", 500, os.sep + "datasets0"),
        ("train", 100_000, "model.safetensors"),
        ("train", 300_000, "optimizer.pt"),
        ("convert", 100_000, ".safetensors"),
    ],
)
def test_a_write_that_does_not_fit_is_named(files, tmp_path, capsys, name, size, file):
    data = shutil.copy(files.text, tmp_path)
    argv = command(name, files.plain, data, tmp_path / "out")
    with files_of_at_most(size):
        line = last_line(argv, capsys)
    assert f"{file}: the disk is full" in line


@pytest.mark.parametrize(
    "argv",
    [
        "convert m out --column a --column b",
        "eval m --data d --split a --split b",
        "inspect m --tokenizer a --tokenizer b",
    ],
)
def test_a_second_name_for_one_input_is_refused(argv, capsys):
    assert "is given twice" in last_line(argv.split(), capsys)
