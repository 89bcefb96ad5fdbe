"""Failures that may not be caused by a run's settings, and the limits on retrying them."""

import math
import re
from collections import Counter
from dataclasses import dataclass

from ray.exceptions import ActorUnavailableError, NodeDiedError

from recbole_h2o.errors import is_out_of_memory_error
from recbole_h2o.tuning.state import TrialStatus

_MAX_ATTEMPTS = 2
# Spot instances are often preempted. There is still a limit, because a run can also crash its node.
_MAX_ATTEMPTS_AFTER_NODE_LOSS = 4


@dataclass(frozen=True)
class RetryableFailure:
    """A failed attempt. `status` and `reason` are recorded for the run if the attempt was its last."""

    status: TrialStatus
    reason: str
    detail: str = ""  # Ray's error message
    is_node_loss: bool = False


class RetryCounter:
    """The failure counts of one run. Node losses are counted separately, since the run rarely causes them."""

    def __init__(self) -> None:
        self._counts: Counter[bool] = Counter()  # by `is_node_loss`

    def record_failure(self, failure: RetryableFailure) -> bool:
        """Count `failure`, and return whether the run may be retried."""
        self._counts[failure.is_node_loss] += 1
        max_attempts = _MAX_ATTEMPTS_AFTER_NODE_LOSS if failure.is_node_loss else _MAX_ATTEMPTS
        return self._counts[failure.is_node_loss] < max_attempts

    def get_gpu_fraction(self, default_fraction: float) -> float:
        """Return the GPU fraction for the next attempt.

        After any failure but a node loss it is a full GPU, in case another run had exhausted the memory.
        """
        return math.ceil(default_fraction) if self._counts[False] else default_fraction


class GpuError(Exception):
    """Raised to terminate a worker, since after some CUDA errors a process cannot use its GPU again."""

    def __init__(self, failure: RetryableFailure) -> None:
        super().__init__(failure)
        self.failure = failure


def classify_ray_error(error: BaseException | None) -> RetryableFailure:
    """Return the failure that corresponds to `error`, which Ray raised for a trial or a task."""
    if isinstance(cause := getattr(error, "cause", None), GpuError):
        return cause.failure
    detail = str(error)
    if cause is not None:
        reason = f"Its worker raised {type(cause).__name__}: {cause}"
        return RetryableFailure("failed", reason.splitlines()[0], detail)
    # For an actor, Ray reports the death of its node only in the message.
    if isinstance(error, NodeDiedError | ActorUnavailableError) or re.search(
        "node has died|NodeDied", detail
    ):
        return RetryableFailure("failed", "The node that it ran on was lost.", detail, is_node_loss=True)
    if error and is_out_of_memory_error(error):
        return RetryableFailure(
            "out of memory", "Ray killed its worker because its node was out of memory.", detail
        )
    return RetryableFailure("failed", "Its worker process died, most often from a lack of memory.", detail)
