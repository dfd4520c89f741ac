import json
import os
import sys
from types import SimpleNamespace

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")

import pytest
import torch
from tiny import tiny_converted, tiny_host, tiny_tokenizer
from workflow import sentences

from splat_hf.ops import precision

precision.EMULATED = None  # every machine tests bf16 as a GPU runs it; test_matmul.py tests the widened form
torch.set_num_threads(1)  # the models are tiny, and a second thread only waits


@pytest.fixture(scope="session", autouse=True)
def private_dataset_cache(tmp_path_factory):
    datasets = sys.modules.get("datasets")  # a GPU machine may lack it
    cache = tmp_path_factory.mktemp("datasets")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_DATASETS_CACHE", str(cache))
        if datasets:
            patch.setattr(datasets.config, "HF_DATASETS_CACHE", cache)
        yield


@pytest.fixture(scope="module")
def quick_tracing():
    """Filling this cache slows a trace, and pays only in a deep model."""
    with torch._dynamo.config.patch(fake_tensor_cache_enabled=False):
        yield


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    """Saved tiny models, and small data files for each task."""
    folder = tmp_path_factory.mktemp("inputs")
    for family in ("llama", "gpt_neox"):
        tiny_converted(family, window=4, sinks=1, softmax_layers=[1]).save_pretrained(folder / family)
        tiny_tokenizer().save_pretrained(folder / family)
    for part in (tiny_host("gpt_neox"), tiny_tokenizer()):  # a softmax model that renames a key on saving
        part.save_pretrained(folder / "plain")
    rows = list(sentences(64))
    contents = {
        "text.txt": [text for text, _ in rows],
        "documents.jsonl": [json.dumps({"text": text}) for text, _ in rows],
        "classes.tsv": ["text\tlabel", *(f"{text}\t{('negative', 'positive')[label]}" for text, label in rows)],
        "scores.csv": ["sentence1,sentence2,score", *(f"a film,{text},{label + 0.5}" for text, label in rows)],
    }
    for name, lines in contents.items():
        (folder / name).write_text("\n".join(lines) + "\n")
    return SimpleNamespace(**{path.stem: path for path in folder.iterdir()})
