import json
from types import SimpleNamespace

import datasets
import pytest
from tiny import tiny_converted, tiny_host, tiny_tokenizer
from workflow import sentences


@pytest.fixture(scope="session", autouse=True)
def private_dataset_cache(tmp_path_factory):
    cache = tmp_path_factory.mktemp("datasets")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_DATASETS_CACHE", str(cache))
        patch.setattr(datasets.config, "HF_DATASETS_CACHE", cache)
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
