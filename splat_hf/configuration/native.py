"""The fields of a native `SplatConfig`, with their defaults and checks."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from .blocks import BidirectionalOptions, CausalOptions, check_fields, check_heads, check_option, settle

LAYER_TYPES = ("linear_attention", "full_attention", "deltaformer_attention")
# Successive causal splat layers start at these half-lives, in tokens, so that a trunk begins with several time scales.
HALF_LIVES = (8.0, 128.0, 32.0, 512.0)

_SHARED = ("num_codebooks", "num_anchors", "train_codebooks")
_CAUSAL = ("address_dim", "write_rule", "learned_decay", "chunk_size")
_BIDIRECTIONAL = (
    *("normalization", "address_frame", "address_offset", "head_gates", "rotary", "learn_rotary"),
    *("window_overlap", "min_window_width", "global_fraction", "train_windows"),
)


@dataclass
class NativeOptions:
    """A pre-norm encoder or decoder. docs/configuration.md describes each field.

    A field left at None takes its default where it applies, and stays None where it does not. Setting a field that
    the others make inert is an error.
    """

    vocab_size: int = 32000
    hidden_size: int = 512
    num_hidden_layers: Any = None
    num_attention_heads: Any = None
    intermediate_size: Any = None
    is_causal: bool = True
    layer_types: Any = None
    deltaformer_layers: Any = None
    feed_forward: str = "dense"
    expert_size: Any = None
    rope_theta: Any = None
    hidden_dropout: float = 0.0
    classifier_dropout: float | None = None
    rms_norm_eps: float = 1e-5
    initializer_range: float = 0.02
    tie_word_embeddings: bool = True
    use_cache: bool = True
    pad_token_id: int | None = None
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None

    # Both splat blocks. Transformers reads a config's `temperature` as the sampling temperature, hence the long name.
    num_codebooks: int | None = None
    num_anchors: int | None = None
    address_temperature: float | None = None
    train_codebooks: bool | None = None
    token_shift: bool | None = None

    # The causal block
    address_dim: int | None = None
    write_rule: str | None = None
    learned_decay: bool | None = None
    chunk_size: int | None = None

    # The bidirectional block
    normalization: str | None = None
    address_frame: bool | None = None
    address_offset: bool | None = None
    head_gates: bool | None = None
    rotary: bool | None = None
    learn_rotary: bool | None = None
    window_overlap: float | None = None
    min_window_width: float | None = None
    global_fraction: float | None = None
    train_windows: bool | None = None

    @classmethod
    def of(cls, config: object) -> "NativeOptions":
        """The options that a config holds as flat attributes."""
        return cls(**{field.name: getattr(config, field.name) for field in dataclasses.fields(cls)})

    def __post_init__(self) -> None:
        check_fields(self)
        self._settle_layers()
        self.intermediate_size = self.intermediate_size or 3 * self.hidden_size
        expert_size = max(self.intermediate_size // 4, 1)
        settle(self, self.feed_forward == "anchored", 'feed_forward="anchored"', expert_size=expert_size)
        self.num_attention_heads = self.num_attention_heads or max(self.hidden_size // 64, 1)
        if has_heads := "full_attention" in self.layer_types:
            check_heads(self.hidden_size, self.num_attention_heads)
        rotates = has_heads or (not self.is_causal and self.rotary is not False)
        settle(self, rotates, "a rotary layer", rope_theta=10000.0)
        self._settle_splat()

    def _settle_layers(self) -> None:
        if self.layer_types is not None and not isinstance(self.layer_types, list | tuple):
            raise ValueError(f"layer_types={self.layer_types!r} is not a list. Give one entry per layer.")
        if self.num_hidden_layers is None:
            self.num_hidden_layers = 8 if self.layer_types is None else len(self.layer_types)
            check_option("num_hidden_layers", self.num_hidden_layers)
        if self.layer_types is None:
            self.layer_types = ["linear_attention"] * self.num_hidden_layers
        self.layer_types = list(self.layer_types)
        if len(self.layer_types) != self.num_hidden_layers:
            raise ValueError(
                f"layer_types has {len(self.layer_types)} entries, but num_hidden_layers={self.num_hidden_layers}. "
                "Give one entry per layer."
            )
        for index, kind in enumerate(self.layer_types):
            if kind not in LAYER_TYPES:
                raise ValueError(f"layer_types[{index}]={kind!r} is unknown. Use one of: {', '.join(LAYER_TYPES)}.")
        self._settle_deltaformer()

    def _settle_deltaformer(self) -> None:
        """Keep in `layer_types` only names that Transformers knows, and list the DeltaFormer layers apart.

        AutoTokenizer and Trainer read config.json with the base config class, which refuses any other name. To a
        cache, a DeltaFormer layer is a full-attention one: it holds a key and a (solved) value for each token.
        """
        listed = [] if self.deltaformer_layers is None else self.deltaformer_layers
        with_heads = [index for index, kind in enumerate(self.layer_types) if kind != "linear_attention"]
        if not isinstance(listed, list | tuple) or any(index not in with_heads for index in listed):
            raise ValueError(
                f"deltaformer_layers={listed!r} is not a list of full_attention layers, which are {with_heads}. "
                'Remove it, and write "deltaformer_attention" in layer_types.'
            )
        chosen = [i for i in with_heads if i in listed or self.layer_types[i] == "deltaformer_attention"]
        if chosen and not self.is_causal:
            raise ValueError("deltaformer_attention is causal. Use is_causal=True, or take it out of layer_types.")
        self.deltaformer_layers = chosen or None
        for index in chosen:
            self.layer_types[index] = "full_attention"

    def _settle_splat(self) -> None:
        has_splat = "linear_attention" in self.layer_types
        needed = '"linear_attention" in layer_types'
        settle(self, has_splat, needed, address_temperature=0.1, token_shift=True)
        settle(self, has_splat, needed, **dict.fromkeys(_SHARED + _CAUSAL + _BIDIRECTIONAL))
        if not has_splat:
            return
        settle(self, self.is_causal, "is_causal=True", **dict.fromkeys(_CAUSAL) | {"learned_decay": True})
        settle(self, not self.is_causal, "is_causal=False", **dict.fromkeys(_BIDIRECTIONAL))
        if self.is_causal and self.rope_theta is None and not (self.learned_decay or self.token_shift):
            raise ValueError(
                "With learned_decay=False and token_shift=False, a decoder of splat layers alone has no position "
                "signal. Turn one of them on, or put a full_attention layer in layer_types."
            )
        kind = CausalOptions if self.is_causal else BidirectionalOptions
        block = kind(self.hidden_size, **self.splat_keywords(0))
        for name in self._block_fields():
            setattr(self, name, getattr(block, name))

    def _block_fields(self) -> tuple[str, ...]:
        return _SHARED + (_CAUSAL if self.is_causal else _BIDIRECTIONAL)

    def splat_keywords(self, index: int) -> dict[str, Any]:
        """The options of the splat block in layer `index`."""
        keywords = {name: getattr(self, name) for name in self._block_fields() if getattr(self, name) is not None}
        keywords["temperature"] = self.address_temperature
        if self.learned_decay:
            keywords["half_life"] = HALF_LIVES[self.layer_types[:index].count("linear_attention") % len(HALF_LIVES)]
        if self.is_causal:
            keywords["token_shift"] = self.token_shift
        else:
            keywords |= {"bias": False, "rope_theta": None if self.rotary is False else self.rope_theta}
        return keywords
