"""A run that uses every kind of state. As a script, it is the process that the tests kill."""

import sys

import numpy as np
lazy import pandas as pd

import tinygrad_ml as tg
from tinygrad_ml import nn, optim

X = np.sin(np.arange(200.0) ** 2).reshape(50, 4).round(3)


def run(path, epochs, jit, seed=0, callbacks=(), patience=1000):
    tg.seed(seed)
    layers = [nn.Linear(4, 6), nn.BatchNorm1d(6), nn.ReLU(), nn.Dropout(0.2), nn.Linear(6, 3)]
    model = nn.Sequential(*layers)
    optimizer = optim.AdamW(model.parameters(), lr=0.05)
    history = tg.fit(
        model,
        X,
        X[:, :3].argmax(axis=1),
        loss=nn.cross_entropy,
        optimizer=optimizer,
        epochs=epochs,
        batch_size=16,
        validation=0.2,
        patience=patience,
        metrics={"largest": lambda outputs, y: outputs.max()},
        callbacks=[optim.StepLR(optimizer, step_size=4, gamma=0.9), *callbacks],
        checkpoint=path,
        jit=jit,
    )
    return model, history


class TwoInputs(nn.MLP):
    def forward(self, left, right):
        return super().forward(tg.concatenate([left, right], axis=1))


def run_with_groups(path, epochs, seed=0):
    """A run whose checkpoint has every optional entry."""
    tg.seed(seed)
    model = TwoInputs(4, [3, 3], dtype=np.float64)
    groups = [{"params": model[0].parameters(), "name": "body"}, {"params": model[2].parameters()}]
    optimizer = optim.AdamW(groups, lr=0.05)
    optimizer.phase, optimizer.phases, optimizer.log = "start", set(), np.array([], str)

    def record_phase(history):
        optimizer.phase = f"after epoch {history.epochs}"
        optimizer.phases.add(optimizer.phase)
        optimizer.log = np.append(optimizer.log, optimizer.phase)

    phases = [
        optim.OneCycleLR(optimizer, [0.05, 0.1], total_steps=12),
        optim.LambdaLR(optimizer, lambda step: 9 / (1 + step)),
    ]
    schedules = [
        optim.SequentialLR(optimizer, phases, [12]),
        optim.ReduceLROnPlateau(optimizer, patience=3, threshold=0.9),
    ]
    history = tg.fit(
        model,
        {"left": pd.DataFrame(X[:, :2], columns=["a", "b"]), "right": X[:, 2:]},
        X[:, :3].argmax(axis=1),
        loss=nn.cross_entropy,
        optimizer=optimizer,
        epochs=epochs,
        batch_size=16,
        callbacks=[*schedules, record_phase],
        checkpoint=path,
        jit=False,
        record_layers=True,
        drop_last=True,
        schedule_interval="step",
    )
    return optimizer, history


if __name__ == "__main__":
    path, jit, seed = sys.argv[1], sys.argv[2] == "True", int(sys.argv[3])
    run(path, 10**6, jit, seed, [lambda history: print(history.epochs, flush=True)], 10**6)
