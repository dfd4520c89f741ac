"""`splat-hf export` of a sentence-transformers model."""

import json
import sys

import onnxruntime
import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tiny import tiny_converted, tiny_host, tiny_tokenizer
from transformers import AutoModel, AutoModelForCausalLM

from splat_hf.cli import main
from splat_hf.export import onnx as command

pytestmark = pytest.mark.usefixtures("quick_tracing")
MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
TEXTS = ["A lighthouse.", "The keeper trims the wick and winds the clock.", "Fog"]


def saved(folder, later, model=None, **settings):
    """By default the trunk's positions end within its exact tokens, so that no splat layer has to be traced."""
    host = tiny_host("bert", AutoModel, num_hidden_layers=1, max_position_embeddings=64)
    for part in model or tiny_converted(host=host, softmax_layers=[], exact_tokens=64), tiny_tokenizer():
        part.save_pretrained(folder / "trunk")
    whole = SentenceTransformer(modules=[modules.Transformer(str(folder / "trunk")), *later], device="cpu", **settings)
    whole.save(str(folder / "model"), create_model_card=False)
    return whole


def refusal(folder, capsys):
    with pytest.raises(SystemExit):
        main(["export", str(folder / "model"), str(folder / "out")])
    assert not (folder / "out").exists()
    return capsys.readouterr().err


def test_the_graph_gives_the_embedding_of_encode(tmp_path):
    later = [modules.Pooling(32, MODES), modules.Dense(32 * len(MODES), 12), modules.Normalize()]
    whole = saved(tmp_path, later, prompts={"query": "Q: "}, truncate_dim=10)
    main(["export", str(tmp_path / "model"), str(tmp_path / "out")])
    session = onnxruntime.InferenceSession(tmp_path / "out/model.onnx")
    inputs = tiny_tokenizer()(TEXTS, padding=True, return_token_type_ids=True, return_tensors="np")
    (got,) = session.run(["sentence_embedding"], dict(inputs))
    torch.testing.assert_close(got, whole.encode(TEXTS), atol=1e-5, rtol=0)
    assert json.loads(session.get_modelmeta().custom_metadata_map["prompts"])["query"] == "Q: "


def test_a_decoder_that_embeds_is_traced_without_its_head_or_a_state(tmp_path, monkeypatch, capsys):
    def report_outputs(module, say):
        raise RuntimeError(sorted(module(module.example(7))))

    monkeypatch.setattr(command, "graph_of", report_outputs)
    saved(tmp_path, [modules.Pooling(32, "lasttoken")], model := tiny_converted("qwen3", AutoModelForCausalLM))
    model.save_pretrained(tmp_path / "model")  # such models are published with the head that they were made from
    assert "['last_hidden_state', 'sentence_embedding']" in refusal(tmp_path, capsys)


REFUSED = {
    "LSTM": lambda: [modules.LSTM(32, 4), modules.Pooling(8)],
    "Pooling": lambda: [modules.Pooling(32, include_prompt=False)],
    "WeightedLayerPooling": lambda: [modules.WeightedLayerPooling(32, 1, 0), modules.Pooling(32)],
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_module_that_cannot_be_traced_is_refused_by_name(name, tmp_path, capsys):
    saved(tmp_path, REFUSED[name](), prompts={"query": "Q: "})
    assert f"The module {name} cannot be exported" in refusal(tmp_path, capsys)


def test_a_missing_library_and_a_module_of_the_models_own_are_named(tmp_path, capsys, monkeypatch):
    saved(tmp_path, [modules.Pooling(32)])
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    assert "needs sentence-transformers" in refusal(tmp_path, capsys)
    first, pooling = json.loads((tmp_path / "model/modules.json").read_text())
    (tmp_path / "model/modules.json").write_text(json.dumps([first, pooling | {"type": "mine.Pool"}]))
    assert "The module mine.Pool cannot be exported" in refusal(tmp_path, capsys)
