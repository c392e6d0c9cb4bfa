"""An encoder-decoder transformer sorts lists of 3 to 8 digits, writing one digit at a time."""

import matplotlib.pyplot as plt
import numpy as np
from _common import parse_arguments

import tinygrad_ml as tg
from tinygrad_ml import nn, optim

MAX_LENGTH, WIDTH, EPOCHS = 8, 32, 8
PADDING, START = 10, 11  # the tokens after the digits


def sample_lists(count, rng):
    """Return padded lists, and the same lists sorted."""
    is_padding = np.arange(MAX_LENGTH) >= rng.integers(3, MAX_LENGTH + 1, (count, 1))
    lists = np.where(is_padding, PADDING, rng.integers(10, size=is_padding.shape))
    return lists, np.sort(lists)


def shift_right(tokens):
    """Return the decoder's input: at each position, the token before it."""
    return np.insert(tokens[:, :-1], 0, START, axis=1)


class Sorter(nn.Module):
    def __init__(self):
        self.embedding = nn.Embedding(START + 1, WIDTH)
        self.positions = nn.Parameter(tg.randn(MAX_LENGTH, WIDTH), dtype=np.float32)
        self.transformer = nn.Transformer(WIDTH, 2, 1, 1, 64, dropout=0.0, batch_first=True)
        self.head = nn.Linear(WIDTH, PADDING + 1)

    def forward(self, source, previous):
        is_padding = source == PADDING
        features = self.transformer(
            self.embedding(source),  # without positions: the order of the source is irrelevant
            self.embedding(previous) + self.positions,
            src_key_padding_mask=is_padding,
            memory_key_padding_mask=is_padding,
            tgt_is_causal=True,
        )
        return self.head(features)


def decode_greedily(model, lists):
    tokens = np.full_like(lists, PADDING)
    for index in range(MAX_LENGTH):
        tokens[:, index] = tg.predict(model, (lists, shift_right(tokens)))[:, index].argmax(1)
    return tokens


def compute_attention(model, source, result):
    """Return the decoder's attention to `source`, averaged over the heads."""
    attention, calls = model.transformer.decoder.layers[0].multihead_attn, []
    handle = attention.register_forward_hook(lambda module, args, output: calls.append(args))
    model(source[None], shift_right(result[None]))
    handle.remove()
    query, key, value, padding_mask, *_ = calls[0]
    return attention(query, key, value, padding_mask)[1].numpy()[0]


if __name__ == "__main__":
    args = parse_arguments(__doc__)
    tg.seed(0)
    rng, model = np.random.default_rng(0), Sorter()
    lists, targets = sample_lists(64 if args.quick else 12_800, rng)
    optimizer = optim.Adam(model.parameters(), lr=0.004)
    inputs = (lists, shift_right(targets))
    schedule = optim.CosineAnnealingLR(optimizer, EPOCHS)
    tg.fit(
        model,
        inputs,
        targets,
        loss=nn.cross_entropy,
        optimizer=optimizer,
        epochs=EPOCHS,
        callbacks=schedule,
    )

    lists, targets = sample_lists(20 if args.quick else 1000, rng)
    results = decode_greedily(model, lists)
    print(f"{(results == targets).all(1).mean():.1%} of new lists are sorted without an error")

    index = np.argmax([len(set(row) - {PADDING}) for row in lists])
    figure, ax = plt.subplots(figsize=(4, 3.2))
    figure.colorbar(ax.imshow(compute_attention(model, lists[index], results[index]), cmap="Blues"))
    ax.set_xticks(range(MAX_LENGTH), lists[index])
    ax.set_yticks(range(MAX_LENGTH), results[index])
    ax.set(title="The decoder's attention", xlabel="input", ylabel="digit written")
    figure.savefig(args.out / "transformer.png", dpi=80, bbox_inches="tight")
    print(f"The picture is {args.out / 'transformer.png'}")
