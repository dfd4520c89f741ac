"""What the package adds to `push_to_hub`: a card and a tokenizer that fit the weights."""

import filecmp
import re
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, ModelCard
from transformers import AutoConfig, AutoTokenizer, PreTrainedModel
from transformers.utils import cached_file, logging

from ..configuration.shipping import Repository
from ..modeling.privacy import Files
from ..modeling.saving import fingerprint
from ..modeling.uploads import MEASURED, additions
from .card import TAG, fit_card, lineage, read_card, render_card
from .hub import keep_private

logger = logging.get_logger(__name__)

_OPTIONAL = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}


def prepare_upload(saved: Any, folder: Path, repository: Repository) -> list[str]:
    """Complete the `folder` that a model or a config has just been saved in. Returns the names of the files added."""
    if not isinstance(saved, PreTrainedModel) or not (folder / "config.json").is_file():  # a config, or an adapter
        return []

    repo_id, token, remote = repository.repo_id, repository.token, repository.names
    source, added = saved.name_or_path or getattr(saved, "converted_from", ""), []
    try:
        if source and saved.main_input_name == "pixel_values":
            added = (
                []
                if "preprocessor_config.json" in remote
                else [_copy(source, "preprocessor_config.json", folder, token)]
            )
        elif source:
            there = {"revision": repository.revision, "token": token, "trust_remote_code": False}
            added = _save_tokenizer(saved, source, folder, repo_id, remote, there)
    except (OSError, ValueError) as error:
        logger.warning(f"No tokenizer or image processor was uploaded, so call push_to_hub on yours. {error}")
    keep_private(folder)

    existing = ModelCard.load(folder / "README.md")  # Transformers has put the repository's there
    card = read_card(source, token) if source else None
    if card and _describes(card, saved, source, folder):
        for image in re.findall(r"!\[[^]]*]\(([\w-]+\.png)\)", card.text):
            if cached_file(source, image, token=token, **_OPTIONAL):
                added.append(_copy(source, image, folder, token))
    elif _describes(existing, saved, "", folder):
        card = existing
    else:
        card = render_card(saved, folder, lineage(source, card) if source else None, {}, {})
    card.data["tags"] = [*(card.data.get("tags") or []), TAG]
    fit_card(card, existing, repo_id).save(folder / "README.md")
    return added


def upload_checkpoint(api: HfApi, folder: Path, names: list[str], repo_id: str, revision: str | None = None) -> None:
    """Upload these files and subfolders of a finished checkpoint, with its card fitted to the repository's."""
    repository = Repository(api, repo_id, revision)
    paths = [path for name in names for path in (folder / name, *(folder / name).rglob("*"))]
    files: Files = {path.relative_to(folder).as_posix(): path for path in paths if path.is_file()}
    repository.refuse_to_replace_edits(files)
    existing = repository.read("README.md").decode("utf-8-sig") or "---\n{}\n---\n"
    card = fit_card(ModelCard.load(folder / "README.md"), ModelCard(existing), repo_id)
    files["README.md"] = str(card).encode()
    operations = additions(files, repository)
    api.create_commit(repo_id, operations, commit_message="Upload the trained model", revision=revision)


def _copy(source: str, name: str, folder: Path, token: Any) -> str:
    (folder / name).write_bytes(Path(cached_file(source, name, token=token)).read_bytes())
    return name


def _save_tokenizer(
    model: Any, source: str, folder: Path, repo_id: str, remote: list[str], there: dict[str, Any]
) -> list[str]:
    """Save the tokenizer that came with the model, unless it no longer fits or the repository has one that does."""
    here = there | {"revision": None}
    if (folder / "tokenizer_config.json").is_file():  # the user has saved one beside the model
        source = str(folder)
    elif AutoConfig.from_pretrained(source, **here).vocab_size != model.config.vocab_size:
        raise ValueError("The vocabulary was resized, so the one that came with the model no longer fits.")
    cached_file(source, "tokenizer_config.json", token=there["token"])  # without it, an empty tokenizer would load
    tokenizer = AutoTokenizer.from_pretrained(source, **here)
    if "tokenizer_config.json" in remote:
        size = model.config.vocab_size
        if (
            "config.json" not in remote
            or getattr(AutoConfig.from_pretrained(repo_id, **there), "vocab_size", 0) == size
        ):
            theirs = AutoTokenizer.from_pretrained(repo_id, **there)
            if not theirs.get_vocab().items() < tokenizer.get_vocab().items():
                return []
    return [Path(file).relative_to(folder).parts[0] for file in tokenizer.save_pretrained(folder)]


def _describes(card: ModelCard, model: Any, source: str, folder: Path) -> bool:
    """Whether a card was written for the weights and config in `folder`. One with no mark goes with its `source`."""
    if mark := MEASURED.search(card.text):
        return mark[1] == fingerprint(folder)
    if not source or not model.name_or_path:
        return False
    for file in folder.glob("model*.safetensors"):
        first = cached_file(source, file.name, local_files_only=True, **_OPTIONAL)
        if first is None or Path(first).samefile(file) or not filecmp.cmp(first, file, shallow=False):
            return False
    return (
        type(model.config).from_pretrained(source, local_files_only=True).to_diff_dict() == model.config.to_diff_dict()
    )


def is_replaceable(card: ModelCard) -> bool:
    """Whether a push would put a new card in this one's place."""
    new = ModelCard("---\n{}\n---\nA new card.")
    return fit_card(new, card, "").text == new.text
