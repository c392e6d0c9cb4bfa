"""An LSTM adds up the two marked numbers in sequences of 5 to 40 steps.

Each batch is padded to 40 steps and passed with its lengths, so one compiled step serves them all.
"""

import matplotlib.pyplot as plt
import numpy as np
from _common import parse_arguments

import tinygrad_ml as tg
from tinygrad_ml import nn, optim

MIN_LENGTH, MAX_LENGTH = 5, 40


def sample_sequences(count, rng):
    """Return the inputs, which are (number, marker) pairs and lengths, and the sums."""
    lengths = rng.integers(MIN_LENGTH, MAX_LENGTH + 1, count)
    sequences = [
        np.column_stack([rng.uniform(-1, 1, length), rng.permutation(length) < 2])
        for length in lengths
    ]
    x = np.float32(nn.utils.rnn.pad_sequence(sequences, batch_first=True))
    return (x, lengths), x.prod(2).sum(1)


class Adder(nn.Module):
    def __init__(self):
        self.lstm = nn.LSTM(2, 32, batch_first=True)
        self.head = nn.Linear(32, 1)

    def forward(self, x, lengths):
        _, (h_n, _) = self.lstm(x, lengths=lengths)
        return self.head(h_n[-1])[:, 0]


if __name__ == "__main__":
    args = parse_arguments(__doc__)
    tg.seed(0)
    rng, model = np.random.default_rng(0), Adder()
    inputs, sums = sample_sequences(128 if args.quick else 6400, rng)
    optimizer = optim.Adam(model.parameters(), lr=0.005)
    tg.fit(model, inputs, sums, loss=nn.mse_loss, optimizer=optimizer, epochs=10)

    (x, lengths), sums = sample_sequences(500, rng)
    errors = tg.predict(model, (x, lengths)) - sums
    print(f"Held-out rms error: {np.sqrt(np.mean(errors**2)):.3f}")
    print(f"Always answering 0: {np.sqrt(np.mean(sums**2)):.3f}")

    index = np.where(lengths == MAX_LENGTH, abs(sums), 0).argmax()
    sequence = x[index, : lengths[index]]
    numbers, is_marked, steps = sequence[:, 0], sequence[:, 1] == 1, np.arange(len(sequence))
    figure, ax = plt.subplots(figsize=(8, 3))
    ax.bar(steps, numbers, color=np.where(is_marked, "tab:orange", "lightgray"))
    ax.step(steps, sequence.prod(1).cumsum(), "k--", where="mid", label="sum of the marked numbers")
    ax.plot(model.head(model.lstm(sequence)[0]).numpy(), label="the output layer, at each step")
    ax.set(title="A held-out sequence", xlabel="step")
    ax.legend()
    figure.savefig(args.out / "lstm.png", dpi=80, bbox_inches="tight")
    print(f"The picture is {args.out / 'lstm.png'}")
