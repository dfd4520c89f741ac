"""A conversion that is killed, repeated on other inputs, or started twice."""

import os
import random
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from tiny import tiny_host, tiny_tokenizer

from splat_hf.cli import main
from splat_hf.conversion import checkpoint, sampling, source
from splat_hf.conversion.origin import Origin
from splat_hf.conversion.recipe import Recipe
from splat_hf.conversion.workspace import Workspace

OPTIONS = {"window": 4, "softmax_layers": 1, "num_anchors": 4, "length": 32, "tokens": 192, "train": "lora"}


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("gc.collect", lambda: 0)  # Trainer calls it, and that takes longer than a tiny conversion
    tiny_host(num_hidden_layers=2).save_pretrained("host")
    tiny_tokenizer().save_pretrained("host")
    Path("data").mkdir()
    Path("data/a.txt").write_text("".join(random.Random(0).choices("abcdefg \n", k=1500)))


@pytest.fixture
def convert(monkeypatch):
    """A conversion without its report, which takes most of a tiny one's time."""

    def save_report(report, folder, *rest):
        (folder / "report.txt").write_text(str(report))

    report = SimpleNamespace(before_distillation=None, finish=lambda model: {"rows": 1})
    monkeypatch.setattr(checkpoint, "Report", lambda: report)
    monkeypatch.setattr(checkpoint, "save_report", save_report)

    def run(data=("data",), **options):
        return checkpoint.convert_checkpoint(Origin("host"), Path("out"), data, Recipe(**OPTIONS | options))[1]

    return run


def contents(folder="out"):
    return {path: path.read_bytes() if path.is_file() else None for path in Path(folder).rglob("*")}


def states_left_by_kills(run):
    """The output folder before each change to a name in it, and halfway through each file written between those."""
    states, written = [{}], set()

    def look():
        now, state = contents(), states[-1]
        stamps = {path: (path.stat().st_mtime_ns, path.stat().st_ino) for path, data in now.items() if data}
        for path in sorted((path for path in stamps if stamps[path] not in written), key=stamps.get):
            states.append(state | {path: now[path][: len(now[path]) // 2]})
            state = state | {path: now[path]}
        written.update(stamps.values())
        states.append(now)

    with pytest.MonkeyPatch.context() as patch:
        for name in ("mkdir", "rename", "replace", "unlink", "remove", "rmdir"):
            call = getattr(os, name)
            patch.setattr(os, name, lambda *args, call=call, **kwargs: look() or call(*args, **kwargs))
        run()
    # A checkpoint's code files are all written and moved alike, so one of them stands for all.
    first = min(path.name for path in Path("out").glob("*.py"))
    distinct = {
        frozenset((path, data) for path, data in state.items() if path.suffix != ".py" or path.name == first): state
        for state in states
    }
    return list(distinct.values())


def test_a_kill_at_any_write_resumes_to_the_files_of_an_unbroken_run(convert):
    states = states_left_by_kills(convert)
    whole = contents()
    assert not any(path.name.startswith(".partial") for path in whole)
    assert {"layers.draft", "trainer_state.json", "record.draft"} <= {path.name for state in states for path in state}
    assert any(Path("out/model.safetensors") in state and Path("out/config.json") not in state for state in states)
    for state in states:
        if Path("out/config.json") in state:  # it looks like a checkpoint, so it must be one
            assert whole.items() <= state.items()
        shutil.rmtree("out")
        for path, data in state.items():
            (path if data is None else path.parent).mkdir(parents=True, exist_ok=True)
            if data is not None:
                path.write_bytes(data)
        assert convert() == {"rows": 1}
        assert contents() == whole, sorted(map(str, state))


def interrupt(run, owner, name):
    def stop(*args):
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises((KeyboardInterrupt, SystemExit)):
        patch.setattr(owner, name, stop)
        run()


def test_the_command_prints_its_report_after_a_kill_at_the_last_move(capsys, monkeypatch):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in OPTIONS.items()]
    line, replace = ["convert", "host", "out", "--data", "data", *flags], Path.replace
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="9"):
        patch.setattr(Path, "replace", lambda a, b: sys.exit(9) if b == Path("out/config.json") else replace(a, b))
        main(line)
    monkeypatch.setattr(Origin, "host", None)
    with pytest.raises(SystemExit):
        main([*line, "--seed", "1"])
    assert "another seed (0, and now 1)" in capsys.readouterr().err
    main(line)
    assert "teacher" in capsys.readouterr().out and Path("out/config.json").exists()


@pytest.mark.parametrize("hashed", [True, False])
def test_resuming_on_changed_inputs_is_refused_by_name(convert, monkeypatch, hashed):
    monkeypatch.setattr(source, "MOST_HASHED_BYTES", 2**32 * hashed)
    interrupt(convert, checkpoint, "save_report")
    for name in ("data/a.txt", "host/model.safetensors", "host/tokenizer.json"):
        file, stat = Path(name), os.stat(name)
        before = file.read_bytes()
        file.write_bytes(before + b" " if name.endswith("json") else before[:-1] + bytes([before[-1] ^ 1]))
        with pytest.raises(ValueError, match=f"another version of {name}"):
            convert()
        file.write_bytes(before)
        if not hashed:
            os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    Path("data/b.txt").write_text("More text.\n")
    with pytest.raises(ValueError, match=r"another version of data/b\.txt"):
        convert()
    Path("data/b.txt").unlink()
    assert convert()


def test_sampled_text_is_kept_for_a_resume(convert, monkeypatch):
    monkeypatch.setattr(sampling, "MOST_ROWS", 4)
    convert(data=[])
    whole = contents()
    shutil.rmtree("out")
    sample_batch, sizes = sampling._sample_batch, []

    def killed_in_second_batch(model, tokenizer, generators, *rest):
        sizes.append(len(generators))
        if len(sizes) == 2:
            raise KeyboardInterrupt
        return sample_batch(model, tokenizer, generators, *rest)

    monkeypatch.setattr(sampling, "_sample_batch", killed_in_second_batch)
    with pytest.raises(KeyboardInterrupt):
        convert(data=[])
    with pytest.raises(ValueError, match="another seed"):
        convert(data=[], seed=1)
    interrupt(lambda: convert(data=[]), checkpoint, "save_report")
    convert(data=[])
    assert sizes == [4, 4, 4, 2]  # ten rows, and the batch that was killed
    assert contents() == whole


def test_a_run_that_saved_nothing_binds_no_later_one(convert):
    interrupt(convert, Origin, "host")
    Path("data/b.txt").write_text("More text.\n")
    assert convert()


def test_what_comes_from_the_hub_is_known_by_its_commit(monkeypatch):
    monkeypatch.setattr(source, "cached_file", lambda name, file, revision: f"cache/snapshots/{revision}/{file}")
    monkeypatch.setattr(source, "dataset_info", {"you/text": SimpleNamespace(sha="def")}.get)
    monkeypatch.setattr(source, "is_offline_mode", lambda: False)
    versions = source.input_versions("you/model", "abc", ["you/text:part"], Path("out"))
    assert versions == {"version of you/model": "abc", "version of you/text:part": "def"}


def test_a_second_conversion_into_one_folder_is_refused(convert):
    with Workspace(Path("out"), {}).claimed():
        before = contents()
        with pytest.raises(ValueError, match="Another conversion is writing to out"):
            convert()
        assert contents() == before


def test_a_kill_releases_the_folder(convert):
    hold = "import filelock; lock = filelock.FileLock('out/.partial/lock'); lock.acquire(); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", hold], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        with pytest.raises(ValueError, match="Another conversion"):
            convert()
        holder.kill()
    assert convert()
