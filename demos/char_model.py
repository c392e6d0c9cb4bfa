"""A small transformer learns to write "bo met kira, so kira met bo." for new names."""

import re

import matplotlib.pyplot as plt
import numpy as np
from _common import parse_arguments

import tinygrad_ml as tg
from tinygrad_ml import nn, optim

CONSONANTS, VOWELS = list("bdklmnrstv"), list("aeiou")
ALPHABET = ["^", " ", ",", ".", *CONSONANTS, *VOWELS]  # ^ starts a line
LENGTH, WIDTH, HEADS = 32, 32, 4


def generate_sentences(count, rng):
    def generate_name():
        return "".join(rng.choice([CONSONANTS, VOWELS][i % 2]) for i in range(rng.integers(2, 5)))

    return [
        f"{a} met {b}, so {b} met {a}."
        for a, b in ((generate_name(), generate_name()) for _ in range(count))
    ]


def encode_lines(lines):
    return np.array([[ALPHABET.index(c) for c in "^" + line.ljust(LENGTH)] for line in lines])


class Block(nn.Module):
    def __init__(self):
        self.project = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.merge = nn.Linear(WIDTH, WIDTH)
        self.feed_forward = nn.Sequential(nn.LayerNorm(WIDTH), *nn.MLP(WIDTH, [2 * WIDTH, WIDTH]))

    def project_heads(self, x):
        """Queries, keys and values, each of shape (lines, heads, positions, features)."""
        return self.project(x).reshape(*x.shape[:2], 3, HEADS, -1).transpose(2, 0, 3, 1, 4)

    def forward(self, x):
        attended = nn.scaled_dot_product_attention(*self.project_heads(x), is_causal=True)
        x = x + self.merge(attended.swapaxes(1, 2).reshape(x.shape))
        return x + self.feed_forward(x)


class CharacterModel(nn.Module):
    def __init__(self):
        self.characters = nn.Embedding(len(ALPHABET), WIDTH)
        self.positions = nn.Embedding(LENGTH, WIDTH)
        self.layers = nn.Sequential(Block(), Block(), nn.Linear(WIDTH, len(ALPHABET)))

    def embed(self, tokens):
        return self.characters(tokens) + self.positions.weight

    def forward(self, tokens):
        return self.layers(self.embed(tokens))


def generate_lines(model, count):
    tokens = encode_lines([""] * count)
    for position in range(LENGTH):
        logits = tg.predict(model, tokens[:, :-1])[:, position]
        tokens[:, position + 1] = tg.multinomial(tg.softmax(logits, -1))[:, 0]
    return ["".join(ALPHABET[token] for token in line[1:]).rstrip() for line in tokens]


if __name__ == "__main__":
    args = parse_arguments(__doc__)
    tg.seed(0)
    count, epochs, samples = (320, 2, 8) if args.quick else (6400, 15, 200)
    text = generate_sentences(count, np.random.default_rng(0))
    tokens, model = encode_lines(text), CharacterModel()
    optimizer = optim.AdamW(model.parameters(), lr=0.01)
    options = {"optimizer": optimizer, "callbacks": [optim.CosineAnnealingLR(optimizer, epochs)]}
    tg.fit(model, tokens[:, :-1], tokens[:, 1:], loss=nn.cross_entropy, epochs=epochs, **options)

    lines = generate_lines(model, samples)
    valid_lines = [line for line in lines if re.fullmatch(r"(\w+) met (\w+), so \2 met \1\.", line)]
    print(*lines[:5], sep="\n")
    new_count = len({*valid_lines} - {*text})
    print(f"{len(valid_lines)} of {samples} lines repeat both names; {new_count} are new.")

    line = "bo met kira, so kira met bo."
    query, key, _ = model.layers[1].project_heads(
        model.layers[0](model.embed(encode_lines([line])[:, :-1]))
    )
    attention = nn.scaled_dot_product_attention(query, key, np.eye(LENGTH), is_causal=True)
    figure, ax = plt.subplots(figsize=(5, 5), layout="constrained")
    ax.imshow(attention.numpy()[0, :, : len(line), : len(line)].mean(0), cmap="Blues", vmax=0.3)
    ax.set_xticks(range(len(line)), "^" + line[:-1])
    ax.set_yticks(range(len(line)), line)
    ax.set(title="Attention in the second block", xlabel="looks at", ylabel="to write")
    figure.savefig(args.out / "char_model.png", dpi=80)
    print(f"The picture is {args.out / 'char_model.png'}")
