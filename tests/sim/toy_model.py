"""A model whose next token is a hash of all the KV that it reads, so any wrong KV changes it."""

from collections import defaultdict
from dataclasses import replace

from cluster.checkpoint.identity import Identity
from cluster.checkpoint.source import ModelSource
from cluster.kv_messages import Pool
from cluster.messages import BLOCK_TOKENS, AttentionShape, Chunk, blocks_for
from cluster.plan.description import LayerDescription, ModelDescription

LAYERS, CONTEXT = 6, 128
SOURCE = ModelSource("toy", None, identity=Identity({}, {}))
_PARAMETERS, _MODEL_S = 1_500_000_000, 0.3  # The planner predicts about this for a step.
_SHAPE = AttentionShape(8, 2, 64, 0.125)
_WINDOW = 20


class ToyModel:
    """With `is_recurrent`, every other layer keeps a state for each request, and no KV.

    With `is_windowed`, two others see only the last few tokens.
    """

    def __init__(self, vocab_size, is_recurrent, is_windowed=False, layers=LAYERS):
        self.layers, self.layer_s, parameters = layers, _MODEL_S / layers, _PARAMETERS // layers
        self.vocab_size, self.windowed = vocab_size, {0, 4} if is_windowed else set()
        self.recurrent = set(range(1, layers, 2)) if is_recurrent else set()
        whole, half = (
            tuple(
                LayerDescription(size, None, state_bytes=64)
                if layer in self.recurrent
                else LayerDescription(
                    size, replace(_SHAPE, window=_WINDOW * (layer in self.windowed))
                )
                for layer in range(layers)
            )
            for size in (parameters, parameters // 2)
        )
        self.description = ModelDescription(whole, 1, 1, 0, 2, 512, vocab_size, CONTEXT, {2: half})

    def pool_of(self, layer):
        if layer in self.recurrent:
            return Pool.STATES
        return Pool.WINDOW if layer in self.windowed else Pool.MAIN

    def forward(self, memory, layers, chunk, hidden):
        """`hidden` has a number for each token. `memory` is what `empty_memory` returns."""
        full, rest = divmod(chunk.start, BLOCK_TOKENS)
        for layer in layers:
            own, output = memory[layer], []
            if layer in self.windowed:
                hidden = list(_through_window(own, layer, chunk, hidden))
                continue
            if layer in self.recurrent:
                seen = own[chunk.read_slot][0] if chunk.start else 0
            else:
                seen = sum(sum(own[block]) for block in chunk.blocks[:full])
                seen += sum(own[chunk.blocks[full]][:rest])
            for position, value in enumerate(hidden, chunk.start):
                output.append(value := hash((value, seen, layer, position)) % 1_000_003)
                seen += value
                if layer not in self.recurrent:
                    own[chunk.blocks[position // BLOCK_TOKENS]][position % BLOCK_TOKENS] = value
            if layer in self.recurrent:
                own[chunk.slot][0] = seen
            hidden = output
        return hidden

    def sample(self, hidden, seed):
        return hash((hidden[-1], seed)) % self.vocab_size

    def answer(self, prompt, count, seed):
        """What one undisturbed machine generates."""
        memory, blocks = empty_memory(), list(range(blocks_for(CONTEXT)))
        tokens, start = list(prompt), 0
        for _ in range(count):
            chunk, start = Chunk(tokens[start:], start, blocks, None, 0), len(tokens)
            hidden = self.forward(memory, range(self.layers), chunk, chunk.token_ids)
            tokens.append(self.sample(hidden, seed))
        return tokens[len(prompt) :]


def _through_window(memory, layer, chunk, hidden):
    table = chunk.window_blocks or chunk.blocks
    earlier = range(max(0, chunk.start + 1 - _WINDOW), chunk.start)
    seen = [memory[table[at // BLOCK_TOKENS]][at % BLOCK_TOKENS] for at in earlier]
    for position, value in enumerate(hidden, chunk.start):
        seen.append(hash((value, sum(seen[1 - _WINDOW :]), layer, position)) % 1_000_003)
        memory[table[position // BLOCK_TOKENS]][position % BLOCK_TOKENS] = seen[-1]
        yield seen[-1]


def empty_memory():
    """By layer, and then by KV block or state slot."""
    return defaultdict(lambda: defaultdict(lambda: [-1] * BLOCK_TOKENS))
