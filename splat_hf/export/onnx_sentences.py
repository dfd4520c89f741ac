"""A sentence-transformers model as one graph: its trunk, and then the modules that make an embedding of the states."""

import json
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers.utils import cached_file

from .onnx_check import TOLERANCE
from .onnx_modules import OnePass, Tensors

EMBEDDING = "sentence_embedding"
LENGTH = 7  # of the sample on which each module is tried


def is_embedder(source: str) -> bool:
    """Whether a folder or Hub model is a `SentenceTransformer`. Refuses one whose modules cannot be loaded."""
    modules = _json_of(source, "modules.json") or []
    kind = (_json_of(source, "config_sentence_transformers.json") or {}).get("model_type", "SentenceTransformer")
    if len(modules) < 2 or kind == "CrossEncoder":  # a cross-encoder's scores are its head's logits
        return False
    names = [module["type"] for module in modules]
    if kind != "SentenceTransformer":
        raise _refusal(names[1], f"it is part of a {kind}, and only a SentenceTransformer's modules are traced")
    for name in names:
        if not name.startswith("sentence_transformers."):
            raise _refusal(name, "it is not one of sentence-transformers' own")
    if find_spec("sentence_transformers") is None:
        raise ValueError('Exporting its pooling needs sentence-transformers. In the clone, run: pip install ".[onnx]"')
    return True


def _json_of(source: str, name: str) -> Any:
    file = cached_file(source, name, _raise_exceptions_for_missing_entries=False)
    return None if file is None else json.loads(Path(file).read_bytes())


def _refusal(module: str, cause: str) -> ValueError:
    return ValueError(f"The module {module} cannot be exported: {cause}. To do without it, take it off modules.json.")


class Embedder(OnePass):
    """The outputs of `model`, the trunk of the sentence-transformers model `source`, and what its `encode` gives."""

    def __init__(self, model: Any, source: str) -> None:
        from sentence_transformers import SentenceTransformer

        super().__init__(model)
        whole = SentenceTransformer(source, device="cpu", model_kwargs={"dtype": torch.float32}).eval()
        self.later = nn.ModuleList(list(whole)[1:])
        self.width = whole.truncate_dim
        self.settings = {name: getattr(whole, name) for name in ("max_seq_length", "prompts", "default_prompt_name")}
        self._check(whole)

    def forward(self, inputs: Tensors) -> Tensors:
        outputs = super().forward(inputs)
        features = inputs | {"token_embeddings": outputs["last_hidden_state"]}
        for module in self.later:
            features = module(features)
        return outputs | {EMBEDDING: features[EMBEDDING][:, : self.width]}

    @torch.no_grad()
    def _check(self, whole: Any) -> None:
        """Try each module alone, so that a refusal is quick and can name it."""
        inputs = self.example(LENGTH)
        features = inputs | {"token_embeddings": super().forward(inputs)["last_hidden_state"]}
        for module in self.later:
            name = type(module).__name__
            if not getattr(module, "include_prompt", True) and any(whole.prompts.values()):
                raise _refusal(name, "it leaves out the prompt, and the graph is not told where that ends")
            if hasattr(module, "layer_weights"):
                raise _refusal(name, "it reads the states of every layer, and only the last are traced")
            features = _traced_alone(module, features)
        if EMBEDDING not in features:
            raise ValueError("No module in modules.json pools the tokens, so there is no embedding to export.")
        wanted = whole(dict(inputs))[EMBEDDING]
        if not (features[EMBEDDING] - wanted).abs().max() <= TOLERANCE * wanted.abs().max():
            raise _refusal(type(whole[0]).__name__, "its settings give other states than the model's last ones")


def _traced_alone(module: nn.Module, features: Tensors) -> Tensors:
    """The features after `module`, which must trace with an open batch and length."""
    open_sizes = {
        name: dict.fromkeys(range(1 if name == EMBEDDING else min(x.ndim, 2)), torch.export.Dim.AUTO)
        for name, x in features.items()
    }
    try:
        torch.export.export(module, (dict(features),), dynamic_shapes=(open_sizes,))
        return module(dict(features))
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0]
        raise _refusal(type(module).__name__, f"tracing it gave {type(error).__name__}: {first_line}") from error
