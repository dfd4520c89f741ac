"""Write the model card of a converted or trained checkpoint."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .hub import keep_private, render_card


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
    pass users' text through `hub.escape` or `hub.table`.
    """
    text = render_card(model, base_model, recipe, sections)
    Path(folder).mkdir(parents=True, exist_ok=True)
    Path(folder, "README.md").write_text(text, encoding="utf-8")
    keep_private(folder)
