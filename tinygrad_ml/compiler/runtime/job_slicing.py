"""Splits a long job into short native calls, between which Python handles Ctrl-C."""

import time
from typing import Any

_NATIVE_CALL_SECONDS = 0.012


class JobSlicer:
    """Runs the job of an `Executable` in slices, whose size follows the measured speed."""

    def __init__(self, executable: Any) -> None:
        self._executable = executable
        self._slice_size = 1

    def run_slice(self, stop: int) -> None:
        """Run the next batches of the job: at least one, and none from index `stop` on."""
        job = self._executable.job
        start, start_time = job.completed_batch_count, time.perf_counter()
        job.target_batch_count = min(stop, start + self._slice_size)
        self._executable.run()
        batches_per_second = (job.target_batch_count - start) / (
            time.perf_counter() - start_time + 1e-6
        )
        self._slice_size = 1 + int(_NATIVE_CALL_SECONDS * batches_per_second)
