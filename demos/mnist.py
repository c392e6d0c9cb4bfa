"""An MLP and LeNet-5 on MNIST-format files, or with no directory on scikit-learn's small digits."""

import argparse
import gzip
import time
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from _common import parse_arguments
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import tinygrad_ml as tg
from tinygrad_ml import nn, optim, stats


def read_idx(data_directory, split, content_name):
    """An array of bytes from a file such as train-images-idx3-ubyte, gzipped or not."""
    paths = sorted(
        path for path in data_directory.glob(f"*{split}-{content_name}?idx*") if path.is_file()
    )
    if not paths:
        raise SystemExit(
            f"{data_directory} has no file like {split}-{content_name}-idx*-ubyte or *.gz"
        )
    content = paths[0].read_bytes()
    try:
        if content.startswith(b"\x1f\x8b"):
            content = gzip.decompress(content)
        if not content.startswith(b"\0\0\x08"):
            raise ValueError("its magic number is wrong")
        shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
        return np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape)
    except (ValueError, EOFError) as error:
        raise SystemExit(f"{paths[0]} is not a valid IDX file of bytes: {error}") from None


def load_images(data_directory):
    """Training images, test images, training labels and test labels. Images are 28 x 28 bytes."""
    if data_directory:
        content_names, splits = ("images", "labels"), ("train", "t10k")
        return [
            read_idx(data_directory, split, content_name)
            for content_name in content_names
            for split in splits
        ]
    digits = load_digits()
    enlarged = np.kron(digits.images * 255 / 16, np.ones((3, 3))).astype(np.uint8)
    images = np.pad(enlarged, ((0, 0), (2, 2), (2, 2)))
    return train_test_split(images, digits.target, stratify=digits.target, random_state=0)


def scale_pixels(images):
    """The data stays in bytes; each batch is turned into floats as it is used."""
    return images.astype(np.float32)[:, None] / 255


def build_mlp():
    return nn.Sequential(scale_pixels, nn.Flatten(), nn.MLP(784, [256, 10], dropout=0.2))


def build_lenet():
    """LeNet-5's layers, with relu and max pooling as is usual today."""
    return nn.Sequential(
        scale_pixels,
        nn.Conv2d(1, 6, 5, padding=2),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(6, 16, 5),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.MLP(400, [120, 84, 10], dropout=0.2),
    )


MODELS = {"mlp": build_mlp, "lenet": build_lenet}

parser = argparse.ArgumentParser()
parser.add_argument(
    "data_directory", nargs="?", type=Path, help="holds the four *-ubyte[.gz] files"
)
parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
parser.add_argument("--epochs", type=int, default=12)
parser.add_argument(
    "--tune", action="store_true", help="hold out the last sixth of the training images to test on"
)
args = parse_arguments(__doc__, parser)
epochs = 1 if args.quick else args.epochs
images, test_images, labels, test_labels = load_images(args.data_directory)
if args.tune:
    images, test_images, labels, test_labels = train_test_split(
        images, labels, test_size=1 / 6, shuffle=False
    )
if args.quick:
    images, labels = images[:1280], labels[:1280]
print(f"{len(images):,} training images, {len(test_images):,} test images")

figure = plt.figure(figsize=(10, 1.7 * len(args.models)), layout="constrained")
subfigures = figure.subfigures(len(args.models), squeeze=False)[:, 0]
for name, subfigure in zip(args.models, subfigures, strict=True):
    tg.seed(0)
    model = MODELS[name]()
    optimizer = optim.AdamW(model.parameters(), lr=0.003, weight_decay=0.05)
    start = time.perf_counter()
    tg.fit(
        model,
        images,
        labels,
        loss=nn.cross_entropy,
        optimizer=optimizer,
        epochs=epochs,
        batch_size=64,
        callbacks=[optim.CosineAnnealingLR(optimizer, T_max=epochs)],
    )
    seconds = time.perf_counter() - start
    predicted = tg.predict(model, test_images).argmax(axis=1)
    (error_indices,) = np.nonzero(predicted != test_labels)
    print(f"{name}, {epochs} epochs in {seconds:.1f} s:")
    print(" ", stats.error_interval(len(error_indices), len(test_labels)))

    subfigure.suptitle(f"{name}: {len(error_indices)} mistakes in {len(test_labels):,} test images")
    axes = subfigure.subplots(1, 10)
    for ax in axes:
        ax.axis("off")
    for ax, row in zip(axes, error_indices, strict=False):
        ax.imshow(test_images[row], cmap="gray_r")
        ax.set_title(f"{test_labels[row]} read as {predicted[row]}", size=10)
figure.savefig(args.out / "mnist.png", dpi=80)
print(f"The picture is {args.out / 'mnist.png'}")
