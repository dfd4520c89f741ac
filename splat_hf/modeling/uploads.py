"""Makes each upload of a Splat model or of an adapter complete, private and harmless to edits on the Hub.

Trainer and peft upload without calling the model, but they share one Hub client with the rest of Transformers.
`guard_uploads` extends that client. Uploads of other models, and those through any other client, stay as they are.
"""

import hashlib
import os
import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any

from transformers.utils import logging
from transformers.utils.hub import CommitOperationAdd, ModelCard, hf_api

from ..configuration.shipping import Repository, is_untouched, read_code
from .privacy import Files, read_text, with_lines, without_local_paths

logger = logging.get_logger(__name__)

# The part of a model card that holds only for one set of weights and one config.
MEASURED = re.compile(r"<!-- splat-hf: until the end mark, this describes checkpoint (\w+) -->.*?<!-- end -->", re.S)
TRAINER_CHECKSUM = re.compile(r"\n<!-- splat-hf: Trainer's card, checksum (\w+) -->\n")
METADATA_OF_RUN = ("model-index", "base_model", "library_name")
NEVER_UPLOADED = (".git", ".git/*", "*/.git", "*/.git/*", ".cache/huggingface/*", "*/.cache/huggingface/*")


def measured(text: str, checkpoint: str) -> str:
    return f"<!-- splat-hf: until the end mark, this describes checkpoint {checkpoint} -->\n\n{text}\n\n<!-- end -->"


def guard_uploads() -> None:
    client = hf_api()
    if not hasattr(client, "guards_splat_uploads"):  # each checkpoint has its own copy of the class
        client.__class__ = type(type(client).__name__, (GuardedUploads, type(client)), {})


class GuardedUploads:
    """Goes before `HfApi` among the bases of Transformers' Hub client."""

    guards_splat_uploads = True

    def create_commit(self, repo_id: str, operations: Iterable[Any], **options: Any) -> Any:
        """Where `push_to_hub` ends, on a model or on peft's wrapper."""
        operations = list(operations)
        files = {step.path_in_repo: _content(step) for step in operations if isinstance(step, CommitOperationAdd)}
        if _is_guarded(files):
            repository = Repository(self, repo_id, options.get("revision"), options.get("token"))
            others = [step for step in operations if not isinstance(step, CommitOperationAdd)]
            operations = others + additions(files, repository)
        return super().create_commit(repo_id, operations, **options)  # type: ignore[misc]

    def upload_folder(self: Any, *, repo_id: str, folder_path: str | Path, **options: Any) -> Any:
        """What Trainer calls, both during a run and at its end."""
        folder = Path(folder_path).expanduser()
        files = _files_in(folder, options.get("ignore_patterns") or [])
        if not _is_guarded(files):
            return super().upload_folder(repo_id=repo_id, folder_path=folder_path, **options)  # type: ignore[misc]
        files |= _code_of_checkpoint(folder)
        if prefix := options.pop("path_in_repo", None):
            files = {PurePosixPath(prefix, name).as_posix(): content for name, content in files.items()}
        options.pop("ignore_patterns", None)
        if not options.pop("run_as_future", False):
            return self._commit_run(repo_id, files, **options)
        future = self.run_as_future(self._commit_run, repo_id, files, **options)
        future.add_done_callback(_report_failure)
        return future

    def _commit_run(self, repo_id: str, files: Files, commit_message: str | None = None, **options: Any) -> Any:
        repository = Repository(self, repo_id, options.get("revision"), options.get("token"))
        repository.refuse_to_replace_edits(files)
        existing = repository.read("README.md").decode("utf-8-sig")
        files = without_local_paths(files)
        if "README.md" in files:
            files["README.md"] = self._card_of_run(read_text(files["README.md"]), existing, repo_id).encode()
        elif "config.json" in files and MEASURED.search(existing):
            files["README.md"] = _without_results(existing).encode()
        operations = additions(files, repository)
        message = commit_message or "Upload the run"
        return super().create_commit(repo_id, operations, commit_message=message, **options)  # type: ignore[misc]

    def _card_of_run(self, text: str, existing: str, repo_id: str) -> str:
        """Trainer's card, whose text is given, unless a person has written or edited the `existing` one."""
        ours = ModelCard(text)
        theirs = ModelCard(existing or "---\n{}\n---\n")
        is_trainers = TRAINER_CHECKSUM.findall(theirs.text) == [_checksum(theirs.text)]
        if not is_trainers and not self.is_replaceable(theirs):
            logger.warning(f"The card of {repo_id} is kept. To get Trainer's, delete README.md there and push again.")
            return _without_results(existing)
        tags = [*(ours.data.get("tags") or []), *(theirs.data.get("tags") or [])]
        for key, value in theirs.data.to_dict().items():
            if key not in METADATA_OF_RUN:
                ours.data[key] = value
        ours.data["tags"] = list(dict.fromkeys(tags))
        return f"{ours}\n<!-- splat-hf: Trainer's card, checksum {_checksum(ours.text)} -->\n"

    @staticmethod
    def is_replaceable(card: ModelCard) -> bool:
        """Whether a card holds no person's words. The installed package replaces this, since it knows its own cards."""
        return not card.text.strip()


def additions(files: Files, repository: Repository) -> list[CommitOperationAdd]:
    """The steps of a commit that uploads `files` without local paths, and only adds to the repository's .gitignore."""
    files = without_local_paths(files)
    if ".gitignore" in files:
        files[".gitignore"] = with_lines(repository.read(".gitignore"), read_text(files[".gitignore"]).encode())
    return [CommitOperationAdd(name, content) for name, content in files.items()]


def _content(step: CommitOperationAdd) -> Any:
    return Path(step.path_or_fileobj) if isinstance(step.path_or_fileobj, str) else step.path_or_fileobj


def _is_guarded(files: Files) -> bool:
    """Whether these hold a Splat model, or any adapter: its files do not say what kind of model it is for."""
    for name, content in files.items():
        if PurePosixPath(name).name == "adapter_config.json":
            return True
        if PurePosixPath(name).name == "config.json" and re.search(r'"model_type":\s*"splat"', read_text(content)):
            return True
    return False


def _files_in(folder: Path, ignored: Sequence[str]) -> Files:
    patterns = [*ignored, *NEVER_UPLOADED]
    files = {file.relative_to(folder).as_posix(): file for file in sorted(folder.rglob("*")) if file.is_file()}
    return {name: file for name, file in files.items() if not any(fnmatchcase(name, x) for x in patterns)}


def _code_of_checkpoint(folder: Path) -> Files:
    """During a run, Trainer copies a checkpoint's config and weights into `folder`, but not the code that they need."""
    config = folder / "config.json"
    if not config.is_file():
        return {}
    for saved in sorted(folder.glob("checkpoint-*/config.json"), key=os.path.getmtime, reverse=True):
        if saved.read_bytes() == config.read_bytes():
            edited = {file.name for file in folder.glob("splat_*.py") if not is_untouched(read_code(file))}
            return {file.name: file.read_bytes() for file in saved.parent.glob("splat_*.py") if file.name not in edited}
    return {}


def _without_results(card: str) -> str:
    return MEASURED.sub(measured("", "none"), card)


def _checksum(text: str) -> str:
    return hashlib.sha256(" ".join(TRAINER_CHECKSUM.sub("", text).split()).encode()).hexdigest()[:16]


def _report_failure(future: Any) -> None:
    """Trainer never looks at how an upload in the background ended."""
    if not future.cancelled() and future.exception():
        logger.warning(f"An upload during the run failed. {future.exception()}")
