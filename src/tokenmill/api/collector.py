"""The one way out: merges a request's updates into the outputs that its caller reads."""

import logging
from abc import ABC, abstractmethod
from typing import Generic, TypeVar

from tokenmill.api.failures import report_failure
from tokenmill.api.memory import MemoryFullError
from tokenmill.api.size_limit import SizeLimit
from tokenmill.engine.request import ChoiceUpdate, Request
from tokenmill.exceptions import TokenmillError, VLLMValidationError
from tokenmill.lora.request import LoRARequest

logger = logging.getLogger(__name__)

Output = TypeVar("Output")


class Collector(ABC, Generic[Output]):
    """A driver's handle on a request. Once `error` is set, the driver must abort the request."""

    def __init__(self, request: Request, limit: SizeLimit, prompt_output_bytes: int) -> None:
        self.request = request
        self.limit = limit
        self.prompt_output_bytes = prompt_output_bytes  # Of the prompt's scores or vectors.
        self.lora_request: LoRARequest | None = None
        self.error: TokenmillError | None = None
        self.has_output = False  # Whether to call `take`.
        self._num_unfinished = request.prepared.n

    @property
    def finished(self) -> bool:
        return not self._num_unfinished

    def add(self, update: ChoiceUpdate) -> None:
        if self.error is None and update.error is not None:
            logger.error("Request %r failed.", self.request.prepared.label, exc_info=update.error)
        # A conflict is the caller's fault, so it is not logged.
        self.error = self.error or update.error or update.conflict
        if self.error is None:
            try:
                self._absorb(update)
            except (VLLMValidationError, MemoryFullError) as error:
                self.error = error.with_traceback(None)
            except MemoryError as error:
                self.error = report_failure(error)
        self._num_unfinished -= update.finish_reason is not None
        self.has_output = self.finished

    @abstractmethod
    def take(self) -> Output:
        """The output that is due. It clears `has_output`."""

    @abstractmethod
    def _absorb(self, update: ChoiceUpdate) -> None:
        """Keeps what the update brings, as long as the request has not failed."""
