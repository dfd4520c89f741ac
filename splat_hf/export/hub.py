"""What a checkpoint needs in order to be published: a model card, its tokenizer, and no token or local path."""

import filecmp
import json
import os
import re
import shutil
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any

from huggingface_hub import ModelCard, ModelCardData, file_exists, hf_hub_download, try_to_load_from_cache
from transformers import AutoTokenizer
from transformers.utils import cached_file, logging

logger = logging.get_logger(__name__)

GENERATED = "<!-- Written by splat-hf, and replaced with the weights. Delete this line to keep your edits. -->"
STOCK_CARD = "This model card has been automatically generated"
TAG = "splat-attention"
UPLOADED_ID = "REPO_ID_OR_FOLDER"
# Trainer pickles its arguments, with output_dir and hub_token, beside the weights, and TensorBoard logs repeat them.
# The Hub leaves out of a commit whatever the .gitignore in it names.
PRIVATE_FILES = ("training_args.bin", "*.tfevents.*")
HUB_ID = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{20,}")
ABSOLUTE_PATH = re.compile(r"(?<![\w:/.<)\]-])(?:~|[A-Za-z]:)?(?:/[^\s/|`'\"]+)+/(?=[^\s/])")
# An underscore inside a word is no markup; an @ or :// would become a link.
MARKUP = re.compile(r"[\\`*\[\]<>|&#!~$@]|:(?=//)|(?<![^\W_])_|_(?![^\W_])")
LIMITS = (
    "Splat layers keep a fixed-size summary of distant tokens, so exact recall from far back can be weaker than with "
    "softmax attention. Only what is listed on this card was measured. Loading without the `splat_hf` package runs the "
    "Python files in this repository."
)


def escape(text: object) -> str:
    """`text` as one line of Markdown that shows as it is written."""
    return re.sub(MARKUP, lambda match: f"&#{ord(match[0])};", " ".join(str(text).split()))


def table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    """A Markdown table whose cells are escaped."""
    lines = ["| " + " | ".join(escape(cell) for cell in row) + " |" for row in (header, *rows)]
    return "\n".join([lines[0], "|" + "---|" * len(header), *lines[1:]])


def public(value: Any) -> Any:
    """A JSON-like value with its tokens removed, and each local path cut down to its last part."""
    if isinstance(value, Mapping):
        return {str(key): public(item) for key, item in value.items() if key not in ("token", "hub_token")}
    if isinstance(value, list | tuple):
        return [public(item) for item in value]
    if isinstance(value, str | os.PathLike):
        text = TOKEN.sub("<token>", os.fspath(value))
        return (PureWindowsPath(text).name or ".") if not isinstance(value, str) or is_local(text) else text
    return value


def is_local(name: str) -> bool:
    """Whether `name` is a path on this machine rather than a name on the Hub."""
    return os.path.exists(name) or bool(re.match(r"~?[/\\]|\.\.?[/\\]|[A-Za-z]:[/\\]", name))


def lineage(source: str | None) -> dict[str, Any]:
    """Card metadata for a model made from `source`: its Hub id and licence, where they are known.

    A local folder has no public name, so it passes on the base model of its own card.
    """
    if not source:
        return {}
    on_hub = not is_local(source) and bool(HUB_ID.fullmatch(source))
    found: dict[str, Any] = {"base_model": source} if on_hub else {}
    try:
        readme = Path(source, "README.md")
        if on_hub:
            cached = try_to_load_from_cache(source, "README.md")
            readme = Path(cached if isinstance(cached, str) else hf_hub_download(source, "README.md"))
        data = ModelCard(readme.read_text(encoding="utf-8-sig"), ignore_metadata_errors=True).data.to_dict()
    except Exception as error:  # offline, gated, absent or malformed: none of these should lose a finished run
        logger.info(f"No licence found for {source}: {error}")
        return found
    return {key: data[key] for key in ("base_model", "license", "license_name") if data.get(key)} | found


def render_card(
    model: Any,
    base_model: str | None,
    recipe: Mapping[str, Any],
    sections: Mapping[str, str],
    repo_id: str = UPLOADED_ID,
) -> str:
    """The text of README.md. `sections` maps a heading to Markdown, in which users' text must be `escape`d."""
    origin = public(lineage(base_model))
    names = [cls.__name__ for cls in type(model).__mro__]
    is_splat = model.config.model_type == "splat"
    head = next((match[0] for name in names if (match := re.search(r"For[A-Z][A-Za-z]+$", name))), "")
    auto = "AutoModel" + (head or ("ForCausalLM" if model.can_generate() else ""))
    processor = "AutoImageProcessor" if "Image" in head else "AutoTokenizer"
    metadata = ModelCardData(library_name="transformers", tags=[TAG] if is_splat else None, **origin)

    def shown(value: Any) -> str:
        return escape(", ".join(map(str, value)) if isinstance(value, list) else value)

    about = []
    if is_splat:
        about.append("A model with splat attention (AbstractPhil): linear-time attention through small codebooks.\n")
    if base_model:
        about.append(f"- Base model: {shown(origin.get('base_model', 'a local checkpoint'))}")
        licence = origin.get("license_name", origin.get("license", "not known; check it before you share this model"))
        about.append(f"- Licence of the base model: {shown(licence)}")
    code = (
        f"from transformers import {auto}, {processor}\n\n"
        f'model = {auto}.from_pretrained("{repo_id}"{", trust_remote_code=True" * is_splat})\n'
        f"{processor.removeprefix('Auto').replace('ImageP', 'p').lower()} = "
        f'{processor}.from_pretrained("{repo_id}"{", trust_remote_code=True" * is_splat})'
    )
    body = {"Load": f"```python\n{code}\n```"}
    if recipe:
        # JSON keeps every value on its own line, after a key or in quotes, so nothing can close the fence.
        body["Recipe"] = f"```json\n{json.dumps(public(recipe), indent=2, ensure_ascii=False, default=str)}\n```"
    for heading, text in sections.items():
        body[heading] = ABSOLUTE_PATH.sub("", TOKEN.sub("(token)", text)).strip()
    if not sections:
        body["Results"] = "None were recorded for these weights."
    if is_splat:
        body["Limits"] = f"{body.pop('Limits', '')}\n\n{LIMITS}".strip()
    parts = [f"---\n{metadata.to_yaml()}\n---", GENERATED, "# Splat model" if is_splat else "# Model", "\n".join(about)]
    parts += [f"## {escape(heading)}\n\n{text}" for heading, text in body.items()]
    return "\n\n".join(part for part in parts if part) + "\n"


def keep_private(folder: str | os.PathLike) -> None:
    """Cut local paths out of a saved config, and keep Trainer's private files out of any upload of `folder`."""

    def clean(settings: dict[str, Any]) -> dict[str, Any]:
        paths = ("_name_or_path", "name_or_path", "base_model_name_or_path")
        return {key: value for key, value in settings.items() if key not in paths or not is_local(str(value))}

    for file in (Path(folder, "config.json"), Path(folder, "tokenizer_config.json")):
        if file.is_file():
            text = file.read_text(encoding="utf-8")
            if (cleaned := json.loads(text, object_hook=clean)) != json.loads(text):
                file.write_text(json.dumps(cleaned, indent=2) + "\n", encoding="utf-8")
    _ignore_private_files(Path(folder))
    if re.fullmatch(r"checkpoint-\d+", Path(folder).name):  # during a run, Trainer uploads the folder above
        _ignore_private_files(Path(folder).parent)


def _ignore_private_files(folder: Path) -> None:
    ignore = folder / ".gitignore"
    lines = ignore.read_text(encoding="utf-8").splitlines() if ignore.is_file() else []
    if missing := [name for name in PRIVATE_FILES if name not in lines]:
        ignore.write_text("\n".join(lines + missing) + "\n", encoding="utf-8")


class SplatHubMixin:
    """Makes `push_to_hub` upload a tokenizer and a model card as well. Goes before `PreTrainedModel` in the bases."""

    name_or_path: str
    config: Any

    def _upload_modified_files(
        self, working_dir: str | os.PathLike[str], repo_id: str, *args: Any, **kwargs: Any
    ) -> Any:
        # Both `push_to_hub` and `save_pretrained(push_to_hub=True)` end here, with the checkpoint in `working_dir`.
        # A model that was just converted has no name of its own; its config has the teacher's.
        folder, source = Path(working_dir), self.name_or_path or self.config.name_or_path
        if source and getattr(self, "main_input_name", None) == "pixel_values":
            _copy_image_processor(source, folder, repo_id, kwargs.get("token"))
        elif source and not (folder / "tokenizer_config.json").exists():
            _copy_tokenizer(source, folder, repo_id, kwargs.get("token"))
        readme = folder / "README.md"
        existing = readme.read_text(encoding="utf-8") if readme.exists() else STOCK_CARD
        if GENERATED in existing or STOCK_CARD in existing:
            card = ModelCard(_card_of_same_weights(source, folder) or render_card(self, source, {}, {}))
            asked = ModelCard(existing).data.get("tags") if readme.exists() else None  # from push_to_hub(tags=...)
            card.data["tags"] = list(dict.fromkeys([*(card.data.get("tags") or []), TAG, *(asked or [])]))
            readme.write_text(str(card).replace(UPLOADED_ID, repo_id), encoding="utf-8")
        keep_private(folder)
        return super()._upload_modified_files(working_dir, repo_id, *args, **kwargs)  # type: ignore[misc]


def _copy_tokenizer(source: str, folder: Path, repo_id: str, token: str | bool | None) -> None:
    """Save the tokenizer that came with the model, unless the repository has one of its own."""
    if file_exists(repo_id, "tokenizer_config.json", token=token):
        return
    try:
        cached_file(source, "tokenizer_config.json", token=token)
        AutoTokenizer.from_pretrained(source, token=token, trust_remote_code=False).save_pretrained(folder)
    except (OSError, ValueError):
        logger.warning("No tokenizer was found beside this model. Upload yours with tokenizer.push_to_hub().")


def _copy_image_processor(source: str, folder: Path, repo_id: str, token: str | bool | None) -> None:
    """The same for a vision model, whose processor is one file."""
    name = "preprocessor_config.json"
    if (folder / name).exists() or file_exists(repo_id, name, token=token):
        return
    try:
        shutil.copyfile(str(cached_file(source, name, token=token)), folder / name)
    except OSError:
        logger.warning("No image processor was found beside this model. Upload yours with processor.push_to_hub().")


def _card_of_same_weights(source: str, folder: Path) -> str | None:
    """The card of the folder that the model came from, if the weights have not changed since it was written."""
    readme, weights = Path(source, "README.md"), [file.name for file in folder.glob("*.safetensors")]
    if not source or not readme.is_file() or filecmp.cmpfiles(source, folder, weights, shallow=False)[0] != weights:
        return None
    return readme.read_text(encoding="utf-8")
