"""Train a network on handwritten digits, then draw and check a neuron's gradients."""

import matplotlib.pyplot as plt
from _common import parse_arguments
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import tinygrad_ml as tg
from tinygrad_ml import Value, nn, optim, stats


def compute_accuracy(outputs, labels):
    return (outputs.argmax(axis=1) == labels).mean()


def neuron(w, x, b):
    return (w * x + b).tanh()


args = parse_arguments(__doc__)
tg.seed(0)

pixels, digits = load_digits(return_X_y=True)
images, test_images, labels, test_labels = train_test_split(
    pixels / 16, digits, test_size=0.25, stratify=digits, random_state=0
)
model = nn.MLP(64, [128, 10], dropout=0.2)
print(model)
history = tg.fit(
    model,
    images,
    labels,
    loss=nn.cross_entropy,
    optimizer=optim.Adam(model.parameters(), lr=0.003),
    epochs=20 if args.quick else 100,
    validation=0.1,
    metrics={"accuracy": compute_accuracy},
)
print(f"\nTrained for {history.epochs} epochs, {'compiled' if history.compiled else 'eagerly'}.")

predicted = tg.predict(model, test_images).argmax(axis=1)
is_misclassified = predicted != test_labels
print(f"Accuracy on {len(is_misclassified)} held-out digits: {1 - is_misclassified.mean():.1%}")
print(stats.error_interval(is_misclassified.sum(), len(is_misclassified)))

print("\nOne neuron's gradients, against finite differences:")
report = tg.gradcheck(neuron, -3.0, 2.0, 6.9)
print(report)
y = neuron(Value(-3.0, label="w"), Value(2.0, label="x"), Value(6.9, label="b"))
y.label = "y"
y.backward()

figure, axes = plt.subplots(1, 10, figsize=(10, 1.5), layout="constrained")
for ax in axes:
    ax.axis("off")
for ax, row in zip(axes, is_misclassified.nonzero()[0], strict=False):
    ax.imshow(test_images[row].reshape(8, 8), cmap="gray_r")
    ax.set_title(f"{test_labels[row]} read as {predicted[row]}", size=10)
figure.savefig(args.out / "digits_mistakes.png", dpi=80)
history.plot().figure.savefig(args.out / "digits_history.png", dpi=80)
tg.draw(y).save(args.out / "digits_neuron.svg")
print("\nThe pictures:")
print(f"  {args.out / 'digits_history.png'}   the loss and the accuracy, epoch by epoch")
print(f"  {args.out / 'digits_mistakes.png'}  digits that the network got wrong")
print(f"  {args.out / 'digits_neuron.svg'}    the neuron's backward pass")
if not report:
    raise SystemExit("The gradient check failed.")
