"""Classifiers of sequences, for batches of many lengths."""

import numpy as np

import tinygrad_ml as tg
from tinygrad_ml import nn

INPUT_SIZE, HIDDEN_SIZE, CLASS_COUNT, BATCH_SIZE = 8, 64, 4, 32


class LoopLSTM(nn.Module):
    def __init__(self):
        self.read = nn.Linear(INPUT_SIZE, 4 * HIDDEN_SIZE)
        self.carry = nn.Linear(HIDDEN_SIZE, 4 * HIDDEN_SIZE)
        self.head = nn.Linear(HIDDEN_SIZE, CLASS_COUNT)

    def run_cell(self, state, x):
        hidden, cell = state
        enter, forget, candidate, leave = tg.split(self.read(x) + self.carry(hidden), 4, axis=1)
        cell = forget.sigmoid() * cell + enter.sigmoid() * candidate.tanh()
        return (leave.sigmoid() * cell.tanh(), cell), None

    def make_state(self, x):
        return (np.zeros((len(x), HIDDEN_SIZE), np.float32),) * 2

    def forward(self, x):
        state = self.make_state(x)
        for time_index in range(x.shape[1]):
            state, _ = self.run_cell(state, x[:, time_index])
        return self.head(state[0])


class ScanLSTM(LoopLSTM):
    def forward(self, x):
        state, _ = tg.scan(self.run_cell, self.make_state(x), x.transpose(1, 0, 2))
        return self.head(state[0])


class LayerLSTM(nn.Module):
    def __init__(self):
        self.lstm = nn.LSTM(INPUT_SIZE, HIDDEN_SIZE, batch_first=True)
        self.head = nn.Linear(HIDDEN_SIZE, CLASS_COUNT)

    def forward(self, x):
        return self.head(self.lstm(x)[0][:, -1])


class Transformer(nn.Module):
    def __init__(self):
        self.read = nn.Linear(INPUT_SIZE, HIDDEN_SIZE)
        layers = [
            nn.TransformerEncoderLayer(HIDDEN_SIZE, 4, 2 * HIDDEN_SIZE, 0.0, batch_first=True)
            for _ in range(2)
        ]
        self.encoder = nn.Sequential(*layers)
        self.head = nn.Linear(HIDDEN_SIZE, CLASS_COUNT)

    def forward(self, x):
        return self.head(self.encoder(self.read(x)).mean(axis=1))


MODELS = {
    "Python loop": LoopLSTM,
    "`tg.scan`": ScanLSTM,
    "`nn.LSTM`": LayerLSTM,
    "Transformer": Transformer,
}


def make_batches():
    """Return 12 batches, whose lengths are 20 to 64 in random order."""
    rng = np.random.default_rng(0)
    return [
        (
            rng.standard_normal((BATCH_SIZE, length, INPUT_SIZE), np.float32),
            rng.integers(CLASS_COUNT, size=BATCH_SIZE),
        )
        for length in rng.permutation(np.arange(20, 65, 4))
    ]
