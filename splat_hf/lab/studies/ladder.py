"""The report's training ladder at a small size: a native encoder learns a teacher's sentence embeddings.

The student answers from its first token, as in the report, so it knows the sentence only through attention (and,
in the arms with token shift, its first two words directly).

Shapes: N sentences, T tokens, E the teacher's width.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity, normalize
from transformers import AutoModel

from ...configuration.config import SplatConfig
from ...data.tokens import clip
from ...evaluation.health import effective_rank
from ...evaluation.loading import checked_length, load_config, load_model, load_tokenizer
from ...modeling.public import SplatModel
from .fit import Batch, fit, seed_by_name
from .study import Arm, Measure, Run, Settings, Study

TEACHER = "sentence-transformers/all-MiniLM-L6-v2"
SIZE = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "is_causal": False}
BATCH, MOST_TOKENS, LEAST_SENTENCES = 64, 64, 100

# The options under study are all spelled out, so that the arms stay what they are when a default changes.
_SOFTMAX: dict[str, Any] = {"layer_types": ["full_attention"] * 2, "feed_forward": "dense"}
_WINDOWS = _SOFTMAX | {"layer_types": ["linear_attention"] * 2, "num_codebooks": 16, "num_anchors": 8}
_WINDOWS |= {"rotary": False, "normalization": "reader", "token_shift": False, "address_offset": False}
_WINDOWS |= {"address_frame": False, "train_codebooks": False}
_ROTARY = _WINDOWS | {"rotary": True, "learn_rotary": False}
_TRAINED = _ROTARY | {"address_frame": True, "train_codebooks": True}
_OURS = _TRAINED | {"normalization": "agreement"}
ARMS = {
    "softmax": Arm("softmax, dense feed-forward", _SOFTMAX),
    "anchored": Arm("softmax, anchored feed-forward", _SOFTMAX | {"feed_forward": "anchored"}, "softmax"),
    "windows": Arm("frozen windows", _WINDOWS, "softmax"),
    "rotary": Arm("rotary", _ROTARY, "windows"),
    "frame": Arm("+ address frame", _ROTARY | {"address_frame": True}, "rotary"),
    "codebooks": Arm("+ trained codebooks", _TRAINED, "frame"),
    "agreement": Arm("+ our normalisation", _OURS, "codebooks"),
    "warmup": Arm("with address warm-up", _OURS, "agreement", address_warmup=True),
    "frequencies": Arm("with learned frequencies", _OURS | {"learn_rotary": True}, "agreement"),
    "shift": Arm("with token shift", _OURS | {"token_shift": True}, "agreement"),
    "offset": Arm("with address offset", _OURS | {"address_offset": True}, "agreement"),
    "both": Arm("with shift and offset", _OURS | {"address_offset": True, "token_shift": True}, "shift"),
    "bag": Arm("control: no attention, mean of tokens", _SOFTMAX, "softmax"),
}


class Sentences(NamedTuple):
    ids: Tensor  # [N, T], 0 for padding
    targets: Tensor  # [N, E]

    def batch(self, rows: Tensor) -> Batch:
        ids = self.ids[rows]
        return {"ids": ids[:, : (ids != 0).sum(dim=1).max()], "targets": self.targets[rows]}


class Student(nn.Module):
    def __init__(self, arm: Arm, vocabulary: int, width: int, seed: int) -> None:
        super().__init__()
        self.encoder = seed_by_name(SplatModel(SplatConfig(vocab_size=vocabulary, **SIZE, **arm.fields)), seed)
        self.attends = arm is not ARMS["bag"]
        if not self.attends:
            for layer in self.encoder.layers:
                layer.self_attn = _Silence()
        torch.manual_seed(seed)
        self.head = nn.Linear(SIZE["hidden_size"], width)

    def forward(self, ids: Tensor, targets: Tensor) -> dict[str, Tensor]:
        live = ids != 0
        states = self.encoder(ids, attention_mask=live).last_hidden_state
        embeddings = self.head(states[:, 0] if self.attends else _mean_of_tokens(states, live))
        return {"loss": 1 - cosine_similarity(embeddings, targets).mean(), "embeddings": embeddings}


class _Silence(nn.Module):
    def forward(self, x: Tensor, **context: Any) -> Tensor:
        return torch.zeros_like(x)


def _mean_of_tokens(states: Tensor, live: Tensor) -> Tensor:
    return (states * live.unsqueeze(-1)).sum(dim=1) / live.sum(dim=1, keepdim=True)


@torch.no_grad()
def embed(texts: list[str], teacher: str) -> Sentences:
    """The distinct sentences in order of length: their token ids plus 1, and the teacher's unit mean of tokens."""
    length = min(checked_length(load_config(teacher), None), MOST_TOKENS)
    lines = [line for text in texts if (line := text.strip())]
    tokenizer = load_tokenizer(teacher)
    encoded = tokenizer([clip(line, tokenizer, length) for line in lines], truncation=True, max_length=length).input_ids
    # Equal tokens are one sentence, which must not be on both sides of the split.
    rows = sorted(set(map(tuple, encoded)), key=lambda row: (len(row), row))
    if len(rows) < LEAST_SENTENCES:
        raise ValueError(f"The ladder needs {LEAST_SENTENCES} different sentences, and --data has {len(rows)}.")
    model = load_model(AutoModel, teacher)
    ids, targets = nn.utils.rnn.pad_sequence([torch.tensor(row) + 1 for row in rows], batch_first=True), []
    for part in ids.to(model.device).split(BATCH):
        part = part[:, : (part != 0).sum(dim=1).max()]
        states = model(input_ids=(part - 1).clamp_min(0), attention_mask=(part != 0).long()).last_hidden_state
        targets.append(normalize(_mean_of_tokens(states, part != 0), dim=-1).cpu())
    return Sentences(ids, torch.cat(targets))


def split(sentences: Sentences, validation: bool) -> tuple[Sentences, Sentences]:
    """Eight tenths to train on, and the validation tenth or the test tenth. Each stays in order of length.

    Ids are renumbered to the tokens that training sees, and all others become 1.
    """
    count = len(sentences.ids)
    order = torch.randperm(count, generator=torch.Generator().manual_seed(0))
    test, tuning, train = (part.sort().values for part in order.tensor_split([count // 10, count // 5]))
    seen = sentences.ids[train].unique()
    numbers = torch.ones(int(sentences.ids.max()) + 1, dtype=torch.long)
    numbers[seen] = torch.arange(2, len(seen) + 2)
    numbers[0] = 0
    scored = tuning if validation else test
    ids, targets = numbers[sentences.ids], sentences.targets
    return Sentences(ids[train], targets[train]), Sentences(ids[scored], targets[scored])


def score(embeddings: Tensor, targets: Tensor) -> dict[str, float]:
    """Top-1 is the share of embeddings that are nearer their own target than any other sentence's."""
    similarity = normalize(embeddings, dim=-1) @ targets.T
    top = (similarity.argmax(dim=1) == torch.arange(len(targets))).float().mean()
    return {"cosine": similarity.diagonal().mean().item(), "top1": top.item(), "rank": effective_rank(embeddings)}


def prepare(texts: list[str], settings: Settings) -> Run:
    train, held_out = split(embed(texts, str(settings.teacher)), settings.validation)
    count = len(train.ids)

    def draw(generator: torch.Generator) -> Batch:
        """Sentences of about one length, so that little is padding. Every sentence is equally likely."""
        pools = torch.arange(count).tensor_split(max(count // (8 * BATCH), 1))
        pool = pools[int(torch.randint(len(pools), (), generator=generator))]
        return train.batch(pool[torch.randperm(len(pool), generator=generator)[:BATCH]])

    def run(arm: Arm, seed: int) -> dict[str, float]:
        student = Student(arm, int(train.ids.max()) + 1, train.targets.shape[1], seed)
        fit(student, draw, settings.steps, settings.learning_rate, seed, arm.address_warmup)
        student.cpu()
        with torch.no_grad():
            parts = torch.arange(len(held_out.ids)).split(BATCH)
            embeddings = torch.cat([student(**held_out.batch(rows))["embeddings"] for rows in parts])
        size = sum(weight.numel() for weight in student.encoder.layers.parameters())
        return score(embeddings, held_out.targets) | {"parameters": size}

    return run


LADDER = Study(
    "ladder",
    ARMS,
    {
        "parameters": Measure("Parameters in layers", 0, compared=False),
        "cosine": Measure("Held-out cosine"),
        "top1": Measure("Retrieval top-1"),
        "rank": Measure("Effective rank", 1),
    },
    Settings(learning_rate=2e-3, teacher=TEACHER),
    prepare,
)
