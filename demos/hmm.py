"""A network reads noisy digits, and a hidden Markov model on top learns that they mostly count up.

Both are trained together, through the forward algorithm.
"""

import matplotlib.pyplot as plt
import numpy as np
from _common import parse_arguments
from sklearn.datasets import load_digits

import tinygrad_ml as tg
from tinygrad_ml import nn, optim

LENGTH = 12
INCREMENTS = {1: 0.75, 0: 0.15, 5: 0.1}  # increment from one digit to the next: probability


def sample_sequences(images, labels, count, rng):
    increments = rng.choice(list(INCREMENTS), (count, LENGTH), p=list(INCREMENTS.values()))
    digits = (rng.integers(10, size=(count, 1)) + increments.cumsum(1)) % 10
    examples = np.array([rng.choice(images[labels == digit], 100) for digit in range(10)])
    clean = examples[digits, rng.integers(100, size=digits.shape)]
    return np.float32(clean + rng.normal(0, 0.6, clean.shape)), digits


class SequenceClassifier(nn.Module):
    def __init__(self):
        self.network = nn.MLP(64, [32, 10])
        self.transitions = nn.Parameter(np.zeros((10, 10), np.float32))

    def forward(self, images):
        """Each state's log-likelihood of each image, up to a constant."""
        return self.network(images)

    def compute_log_partition(self, scores):
        """The forward algorithm: the log of the summed probability of every path."""
        log_transitions, alpha = self.transitions.log_softmax(1), scores[:, 0]
        for t in range(1, LENGTH):
            alpha = (alpha[:, :, None] + log_transitions).logsumexp(1) + scores[:, t]
        return alpha.logsumexp(1)

    def loss(self, scores, digits):
        """Return the negative log-probability of the true path, given the images."""
        emission_scores = tg.take_along_axis(scores, digits[:, :, None], 2).sum((1, 2))
        transition_scores = self.transitions.log_softmax(1)[digits[:, :-1], digits[:, 1:]].sum(1)
        return (self.compute_log_partition(scores) - emission_scores - transition_scores).mean()


if __name__ == "__main__":
    args = parse_arguments(__doc__)
    tg.seed(0)
    rng, (images, labels) = np.random.default_rng(0), load_digits(return_X_y=True)
    x, y = sample_sequences(images[:1300] / 16, labels[:1300], 320 if args.quick else 6400, rng)
    x_test, y_test = sample_sequences(images[1300:] / 16, labels[1300:], 500, rng)
    classifier, baseline = SequenceClassifier(), nn.MLP(64, [32, 10])
    for model, loss in ((classifier, classifier.loss), (baseline, nn.cross_entropy)):
        tg.fit(model, x, y, loss=loss, optimizer=optim.Adam(model.parameters(), lr=0.003))

    # The gradient of the forward algorithm is the backward one: each state's posterior.
    posterior = tg.grad(lambda scores: classifier.compute_log_partition(scores).sum())(
        tg.predict(classifier, x_test)
    )
    predictions = {
        "Network alone": tg.predict(baseline, x_test),
        "With the Markov model": posterior,
    }
    for name, scores in predictions.items():
        print(f"{name}: {(scores.argmax(2) != y_test).mean():.1%} of held-out digits wrong")

    figure, (sequence_ax, transition_ax) = plt.subplots(1, 2, figsize=(9, 2.6), width_ratios=[2, 1])
    shown = {"Truth": y_test[0]} | {
        name: scores[0].argmax(1) for name, scores in predictions.items()
    }
    sequence_ax.imshow(np.hstack(x_test[0].reshape(-1, 8, 8)), cmap="gray_r", vmin=0, vmax=1.5)
    sequence_ax.set(title="A held-out sequence", xticks=[], yticks=[])
    colours = np.where(np.array([*shown.values()]) == y_test[0], "white", "mistyrose")
    sequence_ax.table([*shown.values()], colours, "center", rowLabels=[*shown], bbox=(0, -2, 1, 2))
    figure.colorbar(transition_ax.imshow(classifier.transitions.softmax(1).numpy(), cmap="Blues"))
    transition_ax.set(
        title="Learned transitions", xlabel="next digit", ylabel="digit", xticks=range(10)
    )
    figure.savefig(args.out / "hmm.png", dpi=80, bbox_inches="tight")
    print(f"The picture is {args.out / 'hmm.png'}")
