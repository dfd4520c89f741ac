"""Model cards: writing one for a saved checkpoint, and fitting it to a repository that has a card already."""

import hashlib
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard, ModelCardData, hf_hub_download, try_to_load_from_cache
from transformers.utils import logging

from ..modeling.hosts.families import position_limit
from ..modeling.saving import MEASURED, fingerprint, measured
from .hub import ABSOLUTE_PATH, HUB_ID, TOKEN, UPLOADED_ID, escape, is_local, keep_private, public

logger = logging.get_logger(__name__)

TAG = "splat-attention"
LICENCE = ("license", "license_name", "license_link")
LINEAGE = ("base_model", *LICENCE)
LOADED_NAME = re.compile(r'(?<=from_pretrained\(")[^"]*')
CHECKSUM = re.compile(r"<!-- splat-hf: checksum (\w+) -->")
# What Transformers writes for a repository with no card, and the mark of a card from release 0.2.0.
STOCK_DESCRIPTION = (
    "This is the model card of a 🤗 transformers model that has been pushed on the Hub. "
    "This model card has been automatically generated."
)
REPLACEABLE = "<!-- Written by splat-hf, and replaced with the weights."


def write_card(
    folder: str | os.PathLike,
    *,
    base_model: str | None,
    recipe: Mapping[str, Any],
    sections: Mapping[str, str],
    model: Any,
) -> None:
    """Write README.md into a saved checkpoint: base model and licence, load snippet, recipe, `sections` and limits.

    `base_model` is a Hub id or a folder. Tokens and local paths are left out. `sections` maps a heading to Markdown:
    pass users' text through `hub.escape` or `hub.table`. Call it last: the card names the saved weights and config.
    """
    keep_private(folder)
    origin = lineage(base_model, read_card(base_model)) if base_model else None
    render_card(model, Path(folder), origin, recipe, sections).save(Path(folder, "README.md"))


def read_card(source: str, token: str | bool | None = None) -> ModelCard | None:
    """The card of a folder or of a Hub model."""
    try:
        readme = Path(source, "README.md")
        if _is_on_hub(source):
            cached = try_to_load_from_cache(source, "README.md")
            readme = Path(cached if isinstance(cached, str) else hf_hub_download(source, "README.md", token=token))
        return ModelCard(readme.read_text(encoding="utf-8-sig"), ignore_metadata_errors=True)
    except Exception as error:  # offline, gated, absent or malformed: none of these should lose a finished run
        logger.info(f"No card found for {source}: {error}")
        return None


def lineage(source: str, card: ModelCard | None) -> dict[str, Any]:
    """Card metadata for a model made from `source`. A folder has no public name, so it passes on its own base model."""
    found = {key: value for key in LINEAGE if card and (value := card.data.get(key))}
    if _is_on_hub(source):
        found["base_model"] = source
        if "://" not in found.get("license_link", "://"):  # a file in that repository
            found["license_link"] = f"https://huggingface.co/{source}/blob/main/{found['license_link']}"
    return public(found)


def render_card(
    model: Any,
    folder: Path,
    origin: Mapping[str, Any] | None,
    recipe: Mapping[str, Any],
    sections: Mapping[str, str],
) -> ModelCard:
    """The card of the model saved in `folder`. `origin` is its `lineage`, or None if it was made from nothing."""
    is_splat, known = type(model.config).model_type == "splat", origin or {}
    heads = (re.search(r"For[A-Z][A-Za-z2]+$", cls.__name__) for cls in type(model).__mro__)
    head = next((match[0] for match in heads if match), "ForCausalLM" if model.can_generate() else "")
    body = {}
    if recipe:
        # JSON keeps every value on its own line, after a key or in quotes, so nothing can close the fence.
        body["Recipe"] = f"```json\n{json.dumps(public(recipe), indent=2, ensure_ascii=False, default=str)}\n```"
    for heading, text in (sections or {"Results": "None were recorded for these weights."}).items():
        body[heading] = ABSOLUTE_PATH.sub("", TOKEN.sub("(token)", text)).strip()
    if is_splat:
        body["Limits"] = "\n".join([body.pop("Limits", ""), "", *(f"- {line}" for line in _limits(model.config))])
    parts = [f"## {escape(heading)}\n\n{text.strip()}" for heading, text in body.items()]
    card = ModelCard.from_template(
        ModelCardData(library_name="transformers", tags=[TAG] if is_splat else None, **known),
        template_path=str(Path(__file__).with_suffix(".md")),
        is_splat=is_splat,
        has_base=origin is not None,
        base=_shown(known.get("base_model", "")),
        licence=_shown(known.get("license_name", known.get("license", ""))),
        auto=f"AutoModel{head}",
        processor=_processor_class(model, head),
        repo_id=UPLOADED_ID,
        measured=measured("\n\n".join(parts), fingerprint(folder)),
    )
    return _signed(card)


def _processor_class(model: Any, head: str) -> str:
    reads = model.main_input_name
    if head in ("ForImageTextToText", "ForSpeechSeq2Seq", "ForCTC") or hasattr(model.config, "vision_config"):
        return "AutoProcessor"
    return {"input_ids": "AutoTokenizer", "pixel_values": "AutoImageProcessor"}.get(reads, "AutoFeatureExtractor")


def fit_card(card: ModelCard, existing: ModelCard, repo_id: str) -> ModelCard:
    """The card to upload over `existing`. What a person wrote there stays, and results stay only with their weights."""
    old, new = MEASURED.search(existing.text), MEASURED.search(card.text)
    generated = REPLACEABLE in existing.text or _is_untouched(existing)
    stock = ModelCard.from_template(ModelCardData(), model_description=STOCK_DESCRIPTION).text
    if not generated and existing.text.split() not in ([], stock.split()):
        stale = old and not (new and new[1] == old[1])
        return ModelCard(str(existing).replace(old[0], new[0] if new else "")) if old and stale else existing

    ours, theirs = card.data.to_dict(), existing.data.to_dict()
    text = card.text.replace(UPLOADED_ID, repo_id)
    if untouched := _is_untouched(card):
        text = LOADED_NAME.sub(repo_id, text)
    if ours.get("base_model") == repo_id:  # a repository is not its own base
        ours["base_model"] = theirs.get("base_model")
        text = text.replace(f"Base model: {_shown(repo_id)}\n", f"Base model: {_shown(ours['base_model'] or 'none')}\n")
    if generated:
        theirs = {key: value for key, value in theirs.items() if key not in LINEAGE}
    elif "license" in theirs:
        ours = {key: value for key, value in ours.items() if key not in LICENCE}
    tags = list(dict.fromkeys([*ours.get("tags", []), *theirs.get("tags", [])]))
    fitted = ModelCard(f"---\n{ModelCardData(**ours | theirs | {'tags': tags}).to_yaml()}\n---\n{text}")
    # Left unsigned, a licence that a person chose counts as an edit, and so outlives the next push too.
    return _signed(fitted) if untouched and not theirs.keys() & set(LINEAGE) else fitted


def _limits(config: Any) -> list[str]:
    lines = []
    if config.backbone_config is None:
        full = [index for index in range(config.num_hidden_layers) if index not in config.splat_layers]
    else:
        full = config.softmax_layers
        if config.untrained:
            lines.append(
                "**The splat layers are untrained.** Once an input outgrows what they see exactly, expect poor output."
            )
        elif not config.calibrated:
            lines.append("The splat layers were fine-tuned, but never calibrated. `splat-hf convert` calibrates them.")
        if limit := position_limit(config.backbone_config):
            lines.append(f"The table of learned positions limits an input to {limit:,} tokens.")
            if config.splat_kind.startswith("converted encoder") and limit <= (config.exact_tokens or 0):
                lines.append(
                    "Every such input gets full attention, unless the model is loaded with fewer `exact_tokens`."
                )
    if full:
        lines.append(
            f"These layers, counted from 0, keep full attention: {', '.join(map(str, full))}. Their cost grows with "
            "the square of the length, and they are not built for inputs longer than those they were trained on."
        )
    has_slots = config.splat_kind.startswith("converted decoder") and config.slots
    if has_slots and config.slot_shares is None:
        lines.append(
            f"**No scorer was fitted**, so the {config.slots} slots of a head only lengthen its window of "
            f"{config.window} tokens. Beyond {config.attached_options().exact():,} tokens, an early detail may not be "
            "recalled."
        )
    elif has_slots:
        lines.append(
            f"Beyond {config.attached_options().exact():,} tokens, a splat layer sees exactly only its latest tokens "
            f"(at least {config.window}) and those in its slots ({config.slots} a head, on average). The rest is a "
            "fixed-size summary, so a detail that lost its slot may not be recalled."
        )
    elif config.splat_layers:
        lines.append(
            "A splat layer keeps a fixed-size summary of distant tokens, so exact recall from far back is weak."
        )
    return [*lines, "Only what is listed on this card was measured."]


def _is_on_hub(source: str) -> bool:
    return not is_local(source) and bool(HUB_ID.fullmatch(source))


def _shown(value: Any) -> str:
    return escape(", ".join(map(str, value)) if isinstance(value, list) else value)


def _checksum(card: ModelCard) -> str:
    """Covers what a person might edit, and not what a push rewrites."""
    words = LOADED_NAME.sub("", CHECKSUM.sub("", MEASURED.sub("", card.text))).split()
    return hashlib.sha256(repr((words, [card.data.get(key) for key in LINEAGE])).encode()).hexdigest()[:16]


def _signed(card: ModelCard) -> ModelCard:
    return ModelCard(f"{CHECKSUM.sub('', str(card)).rstrip()}\n\n<!-- splat-hf: checksum {_checksum(card)} -->\n")


def _is_untouched(card: ModelCard) -> bool:
    return CHECKSUM.findall(card.text) == [_checksum(card)]
