"""Times passes over batches of many lengths."""

import time

import tinygrad_ml as tg
from startup.sequence_models import MODELS, make_batches
from tinygrad_ml import nn, optim


def measure_first_pass(name, interface):
    """Yield the seconds of each pass and its last loss. `interface` is "eager", "jit" or "fit"."""
    tg.seed(0)
    model, batches = MODELS[name](), make_batches()
    optimizer = optim.Adam(model.parameters())

    def step(x, y):
        optimizer.zero_grad()
        loss = nn.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        return loss

    def fit_batch(x, y):
        return tg.fit(model, x, y, loss=nn.cross_entropy, optimizer=optimizer, epochs=1).loss[0]

    start = time.perf_counter()  # importing the compiler counts
    run = tg.jit(step) if interface == "jit" else {"eager": step, "fit": fit_batch}[interface]
    while True:
        for batch in batches:
            loss = run(*batch)
        yield time.perf_counter() - start, loss if interface == "fit" else loss.item()
        start = time.perf_counter()
