"""The progress bar of `fit`."""

import sys
from typing import Any

lazy from tqdm import tqdm

from tinygrad_ml.training.history import History


def is_interactive() -> bool:
    """Return whether stderr is a terminal or a notebook, as opposed to a file or a pipe."""
    is_notebook = type(sys.stderr).__module__.startswith("ipykernel")
    return is_notebook or (sys.stderr is not None and sys.stderr.isatty())


class ProgressBar:
    """A bar that counts batches, so that it also advances within a long epoch."""

    def __init__(
        self, is_enabled: bool, history: History, epochs: int, batches_per_epoch: int
    ) -> None:
        self.history, self.epochs, self.batches_per_epoch = history, epochs, batches_per_epoch
        self.bar: Any = None
        if is_enabled:
            self.bar = tqdm(
                desc=f"epoch {history.epochs}/{epochs}",
                initial=history.epochs * batches_per_epoch,
                total=epochs * batches_per_epoch,
                bar_format="{l_bar}{bar}| {elapsed}<{remaining}{postfix}",
                miniters=1,
            )

    def update_batches(self, count: int) -> None:
        """Show that `count` batches have run since the last epoch in the history."""
        if self.bar is not None:
            self.bar.update(self.history.epochs * self.batches_per_epoch + count - self.bar.n)

    def update_epochs(self) -> None:
        """Show the last epoch in the history, with its losses and metrics."""
        if self.bar is not None:
            self.bar.set_description(f"epoch {self.history.epochs}/{self.epochs}", refresh=False)
            self.bar.set_postfix_str(self.history.summary(), refresh=False)
            self.update_batches(0)

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()
