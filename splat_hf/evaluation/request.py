"""What `splat-hf eval` is asked to measure."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..data.labelled import LABELLED_TASKS
from ..data.rows import Rows
from .loading import check_stacks, load_config
from .plots import check_plot_path
from .recall import MAX_KEYS

TASK_OPTIONS = {
    ("perplexity", "position"): ("windows",),
    ("position",): ("bands",),
    ("recall",): ("needles", "depths", "trials", "keys", "seed"),
    ("recall", "position"): ("plot",),
    tuple(LABELLED_TASKS): ("metric", "batch_size", "pair_column", "label_column"),
}
LIMITS = {"windows": 2**20, "bands": 1024, "trials": 10_000, "keys": MAX_KEYS, "batch_size": 2**16}


@dataclass
class Request:
    """The command's options, checked. Its `--help` describes each."""

    model: str
    data: Sequence[str]
    task: Sequence[str] = ()
    teacher: str | None = None
    slots: int | None = None
    lengths: Sequence[int] = ()
    windows: int = 8
    bands: int = 8
    needles: Sequence[str] = ("digits",)
    depths: Sequence[float] = (0.1, 0.3, 0.5, 0.7, 0.9)
    trials: int = 2
    keys: int = 1
    seed: int = 0
    plot: str | None = None
    metric: Sequence[str] = ()
    batch_size: int = 32
    split: str = "validation"
    text_column: str | None = None
    pair_column: str | None = None
    label_column: str | None = None
    streaming: bool = False
    tokenizer: str | None = None
    device: str | None = None
    dtype: str = "float32"

    def __post_init__(self) -> None:
        for name, limit in LIMITS.items():
            if not 1 <= getattr(self, name) <= limit:
                raise ValueError(f"--{name.replace('_', '-')} must be from 1 to {limit:,}; got {getattr(self, name)}.")
        if not all(0 <= depth <= 1 for depth in self.depths):
            raise ValueError(f"--depths must lie between 0 and 1; got {self.depths}.")
        check_plot_path(self.plot)
        self.names = {"model": self.model} | ({"teacher": self.teacher} if self.teacher else {})
        self.configs = {role: load_config(name) for role, name in self.names.items()}
        self.task = self.task or self._default_tasks()
        if len(set(self.task)) > 1 and LABELLED_TASKS.keys() & self.task:
            raise ValueError("Only perplexity, position and recall can be measured in one run.")
        for config in self.configs.values():
            check_stacks(config, self.task[0])
        for tasks, options in TASK_OPTIONS.items():
            for name in options:
                if getattr(self, name) != getattr(Request, name) and not set(tasks) & set(self.task):
                    raise ValueError(f"--{name.replace('_', '-')} does nothing without --task {' or '.join(tasks)}.")

    def _default_tasks(self) -> list[str]:
        config = self.configs["model"]
        for name, task in LABELLED_TASKS.items():
            if any(saved.endswith(f"For{task.head}") for saved in config.architectures or []):
                return ["regression" if name == "classification" and config.num_labels == 1 else name]
        if config.is_encoder_decoder:
            return ["seq2seq"]
        return ["perplexity", "recall"] if self.plot else ["perplexity"]

    def rows(self) -> Rows:
        columns = {"column": self.text_column, "pair_column": self.pair_column, "label_column": self.label_column}
        labelled = LABELLED_TASKS[self.task[0]].labelled if self.task[0] in LABELLED_TASKS else None
        return Rows(self.data, labelled=labelled, split=self.split, streaming=self.streaming, **columns)
