"""The experts that cached tokens chose. Kept on the host by page, so a shared prefix brings its choices along."""

from collections.abc import Callable, Sequence

import jax
import numpy as np
from jaxtyping import Int32

from dsv4jax.cache.batch import Batch
from dsv4jax.config import Config
from dsv4jax.config.units import PAGE_TOKENS
from dsv4jax.engine.contract import Admission, Experts, Limits, Span, pages_for


class ExpertLog:
    def __init__(self, config: Config, limits: Limits):
        shape = (limits.dp_size, limits.pages, PAGE_TOKENS, config.num_hidden_layers, config.num_experts_per_tok)
        self._pages = np.zeros(shape, np.min_scalar_type(config.n_routed_experts - 1))

    def expect(
        self,
        admissions: Sequence[Admission],
        spans: Sequence[Span],
        batch: Batch,
        chosen: Int32[jax.Array, "devices*layers tokens k"],
    ) -> Callable[[], list[Experts]]:
        """Takes a step as it is launched; `batch` has a row for each device. Read the steps in order.

        The result waits for the step, and gives each span's choices: from position 0 for a request just admitted.
        """
        chosen.copy_to_host_async()
        admitted, owed = {(admission.dp_rank, admission.slot) for admission in admissions}, []
        for span in spans:
            start, end = 0 if (span.dp_rank, span.slot) in admitted else span.start, span.start + span.length
            owed.append((span.dp_rank, np.array(span.pages[start // PAGE_TOKENS : pages_for(end)]), start, end))

        def read() -> list[Experts]:
            by_layer = np.asarray(chosen).reshape(len(self._pages), -1, *chosen.shape[1:])
            devices, tokens = live = np.nonzero(batch.positions >= 0)
            self._pages[devices, batch.pages[live], batch.positions[live] % PAGE_TOKENS] = by_layer[devices, :, tokens]
            return [self._gather(*request) for request in owed]

        return read

    def _gather(self, device: int, pages: np.ndarray, start: int, end: int) -> Experts:
        page, row = np.divmod(np.arange(start, end), PAGE_TOKENS)
        return Experts(start, self._pages[device, pages[page - page[0]], row])
