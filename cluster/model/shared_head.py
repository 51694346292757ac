"""The final norm and the LM head, on a stage that lacks the last layer."""

import numpy as np
import torch

from cluster.messages import Chunk, HeadInput, Sampling
from cluster.model.runner import Runner


class SharedHead:
    """It runs the same code as the last stage would have, so the logits have the same bits."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self._fused = runner, runner.fused_head()
        self._shape = runner.traced_model.trace.layers[-1].shape

    def logits(self, chunks: list[Chunk], head_input: HeadInput) -> np.ndarray:
        """Each chunk is one token."""
        hidden = np.frombuffer(head_input.data, np.float32).reshape(-1, *self._shape).copy()
        if head_input.is_fused:
            assert self._fused
            return self._fused.run(hidden)
        runner, end = self._runner, len(self._runner.traced_model.layers)
        inputs, boundary = runner.backend.inputs(chunks), {"hidden": torch.from_numpy(hidden)}
        return runner.run((end, end), inputs, boundary, head=True)["logits"].numpy()

    def warm_up(self) -> None:
        row = np.ones(self._shape, np.float32).tobytes()
        for is_fused in {False, bool(self._fused)}:
            self.logits([Chunk([0], 0, [], Sampling())], HeadInput(row, is_fused))
