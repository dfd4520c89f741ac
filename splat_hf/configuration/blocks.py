"""The options of the two splat blocks, with their defaults and checks. The layers and the native config share them."""

import dataclasses
import math
import warnings
from dataclasses import dataclass
from typing import Any, Self

_REFERENCE_NAMES = {"M": "num_codebooks", "n_const": "num_codebooks", "K": "num_anchors", "D": "address_dim"} | {
    "tau": "temperature"
}
# The most that each size may be, far above real use. A config.json is checked against these before anything is built.
LIMITS = {
    "vocab_size": 2**22,
    "hidden_size": 2**16,
    **dict.fromkeys(("intermediate_size", "expert_size"), 2**18),
    **dict.fromkeys(("num_hidden_layers", "num_attention_heads"), 2**10),
    **dict.fromkeys(("num_codebooks", "num_anchors"), 2**14),
    **dict.fromkeys(("address_dim", "chunk_size"), 2**12),
}
MOST_ANCHORS = 2**17  # in all the codebooks of a layer, whose state and codes grow with their number
_FRACTIONS = ("dropout", "hidden_dropout", "classifier_dropout", "global_fraction")
_POSITIVE = ("temperature", "address_temperature", "rope_theta", "window_overlap", "rms_norm_eps", "initializer_range")
_LEAST = {"min_window_width": 0, "half_life": 0.01}
_CHOICES = {
    "normalization": ("agreement", "reader"),
    "write_rule": ("add", "delta"),
    "feed_forward": ("dense", "anchored"),
}
_FLAGS = (
    *("train_codebooks", "address_frame", "address_offset", "head_gates", "bias", "rotary", "learn_rotary"),
    *("train_windows", "learned_decay", "token_shift", "is_causal", "tie_word_embeddings"),
)


def check_option(name: str, value: Any) -> None:
    """Refuse a value that the option of this name cannot take, in whichever layer or config it stands."""
    number = value if isinstance(value, int | float) and not isinstance(value, bool) else math.nan
    if name in LIMITS or name == "layer_index":
        least, most = (1, LIMITS[name]) if name in LIMITS else (0, LIMITS["num_hidden_layers"] - 1)
        allowed, wanted = (
            isinstance(number, int) and least <= number <= most,
            f"a whole number from {least} to {most:,}",
        )
    elif name in _FRACTIONS:
        allowed, wanted = 0 <= number <= 1, "a number from 0 to 1"
    elif name in _POSITIVE:
        allowed, wanted = 0 < number < math.inf, "a number above 0"
    elif name in _LEAST:
        allowed, wanted = _LEAST[name] <= number < math.inf, f"a number of at least {_LEAST[name]}"
    elif name in _CHOICES:
        allowed, wanted = value in _CHOICES[name], f"one of: {', '.join(_CHOICES[name])}"
    else:
        allowed, wanted = name not in _FLAGS or isinstance(value, bool), "True or False"
    if not allowed:
        raise ValueError(f"{name}={value!r} is not allowed. Use {wanted}.")


def check_fields(options: Any) -> None:
    """Check every field of a dataclass, except those left at a default of None."""
    for field in dataclasses.fields(options):
        if (value := getattr(options, field.name)) is not None or field.default is not None:
            check_option(field.name, value)


def check_heads(hidden_size: int, num_attention_heads: int) -> None:
    if hidden_size % (2 * num_attention_heads):
        raise ValueError(
            f"hidden_size={hidden_size} over num_attention_heads={num_attention_heads} is not an even number, "
            "which rotary heads need. Make hidden_size a multiple of twice num_attention_heads."
        )


def settle(options: object, applies: bool, condition: str, **defaults: Any) -> None:
    """Give the fields left at None their defaults where they apply, and refuse them where they would be inert."""
    for name, default in defaults.items():
        value = getattr(options, name)
        if applies and value is None:
            setattr(options, name, default)
        elif not applies and value is not None:
            raise ValueError(f"{name}={value!r} has no effect without {condition}. Remove it, or use {condition}.")


@dataclass
class _BlockOptions:
    hidden_size: int
    temperature: float = 0.1
    train_codebooks: bool = True
    dropout: float = 0.0

    @classmethod
    def from_keywords(cls, hidden_size: int, keywords: dict[str, Any]) -> Self:
        known = sorted(field.name for field in dataclasses.fields(cls))
        for name in keywords:
            if name not in known:
                renamed = _REFERENCE_NAMES.get(name)
                cure = f"It is called {renamed}" if renamed in known else f"Use one of: {', '.join(known)}"
                raise ValueError(f"Unknown option {name!r}. {cure}.")
        return cls(hidden_size, **keywords)

    def _check_anchors(self: Any) -> None:
        if self.num_codebooks * self.num_anchors > MOST_ANCHORS:
            raise ValueError(
                f"num_codebooks={self.num_codebooks} × num_anchors={self.num_anchors} is not allowed. "
                f"Use at most {MOST_ANCHORS:,} anchors in all."
            )


@dataclass
class BidirectionalOptions(_BlockOptions):
    """Of `SplatAttention`; docs/blocks.md describes each. A field left at None takes its default where it applies."""

    num_codebooks: int = 64
    num_anchors: int = 8
    normalization: str = "agreement"
    address_frame: bool = True
    address_offset: bool = False
    head_gates: bool = False
    bias: bool = True
    rotary: bool = True
    rope_theta: Any = None
    learn_rotary: Any = None
    window_overlap: Any = None
    min_window_width: Any = None
    global_fraction: Any = None
    train_windows: Any = None

    def __post_init__(self) -> None:
        check_fields(self)
        self._check_anchors()
        settle(self, self.rotary, "rotary=True", rope_theta=10000.0, learn_rotary=False)
        windows = {"window_overlap": 1.5, "min_window_width": 0.0, "global_fraction": 0.0, "train_windows": False}
        settle(self, not self.rotary, "rotary=False", **windows)
        if self.rotary and self.hidden_size % 2:
            raise ValueError(f"hidden_size={self.hidden_size} is odd. Use an even one, or rotary=False.")
        if self.train_windows and self.global_codebooks == self.num_codebooks:
            raise ValueError(
                "train_windows has no effect when global_fraction leaves no window. Lower global_fraction."
            )

    @property
    def global_codebooks(self) -> int:
        return round(self.num_codebooks * self.global_fraction)


@dataclass
class CausalOptions(_BlockOptions):
    """Of `CausalSplatAttention`, likewise."""

    num_codebooks: int = 4
    address_dim: Any = None
    num_anchors: Any = None
    write_rule: str = "add"
    learned_decay: bool = False
    half_life: Any = None
    token_shift: bool = False
    chunk_size: int = 128

    def __post_init__(self) -> None:
        check_fields(self)
        self.address_dim = self.address_dim or min(max(self.hidden_size // 4, 8), 128)
        self.num_anchors = self.num_anchors or min(self.address_dim, 64)
        self._check_anchors()
        settle(self, self.learned_decay, "learned_decay=True", half_life=64.0)
        if self.num_anchors > 2 * self.address_dim:
            warnings.warn(
                f"num_anchors={self.num_anchors} exceeds 2 × address_dim={self.address_dim}, so anchors will crowd "
                "into near duplicates. Raise address_dim, or add codebooks instead of anchors.",
                stacklevel=2,
            )
