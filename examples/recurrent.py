"""A kind of network: a GRU language model, which samples by carrying its state along.

baton --config-dir examples/conf experiment=quickstart model=recurrent
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from baton.api import Network


class RecurrentNetwork(Network):
    def decoder(self, rows: int, capacity: int) -> Callable[[list[list[int]]], Tensor]:
        # For each row: the tokens that it has read, and its state after them.
        read: list[list[int]] = [[] for _ in range(rows)]
        states: list[Tensor | None] = [None] * rows

        def next_logits(texts: list[list[int]]) -> Tensor:
            for row, text in enumerate(texts):
                if text[: len(read[row])] != read[row]:  # the context has dropped its oldest tokens
                    read[row], states[row] = [], None
                new = text[len(read[row]) :]
                if new:  # a row that has ended has none
                    x = self.module.embedding(torch.tensor([new], device=self.device))
                    states[row] = self.module.gru(x, states[row])[1]
                read[row] = text
            return self.module.head(torch.cat([state[-1] for state in states]))

        return next_logits


class Recurrent(nn.Module):
    network_class = RecurrentNetwork

    def __init__(self, vocab_size: int, width: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocab_size, width)
        self.gru = nn.GRU(width, width, batch_first=True)
        self.head = nn.Linear(width, vocab_size)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.gru(self.embedding(tokens))[0])
