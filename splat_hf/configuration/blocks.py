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
    """The options of `SplatAttention`. A field left at None takes the default named here, where it applies.

    Args:
        num_codebooks: 64.
        num_anchors: 8 per codebook.
        normalization: "agreement" divides by |w_i| · Σ_j |w_j|, so the output's scale does not depend on the length.
            "reader" divides by Σ |w_i| alone, as the reference does.
        address_frame: learn a linear map before the address, starting as the identity.
        address_offset: add a learned vector, born as long as the address, to every address. Tokens then agree a
            little from the start; signed codes of unrelated tokens cancel, and leave almost nothing to learn from.
        head_gates: learn a gain from 0 to 2 per codebook, starting at 1.
        bias: give the value and output projections a bias.
        rotary: rotate the address by its position. Otherwise each codebook owns a Gaussian window of the document.
        rope_theta: 10,000, the base of the rotary frequencies.
        learn_rotary: False. Learn frequencies and phases per codebook, starting at the fixed rotation.
        window_overlap: 1.5, a window's σ over the spacing of the centres.
        min_window_width: 0, the least σ in tokens.
        global_fraction: 0, the share of codebooks that see the whole document.
        train_windows: False. Learn the centres and widths.
    """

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
    """The options of `CausalSplatAttention`. A field left at None takes the default named here, where it applies.

    Args:
        num_codebooks: 4, each with its own query and key frame.
        address_dim: a quarter of `hidden_size`, from 8 to 128.
        num_anchors: `address_dim`, at most 64. More than twice `address_dim` warns.
        write_rule: "add" sums the writes and divides a read by its mass. "delta" erases before it writes.
        learned_decay: let each token decay the state by a learned amount.
        half_life: 64 tokens, where that decay starts.
        token_shift: mix each token with the one before it, by learned shares, for its query, key and value.
        chunk_size: tokens that attend to each other directly. It changes the speed, not the result.
    """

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
