"""Runs every case on PyTorch and stores the results.

With PyTorch installed, run from the project root: python -m tests.reference.make_expected
"""

from types import SimpleNamespace

import numpy as np
import torch
from safetensors.numpy import save_file
from torch.nn import functional

from tests.reference.cases import CASES, EXPECTED_PATH, Library


def make_margin_loss(margin):
    """Return PyTorch's function for max(0, margin - z t)."""
    return lambda z, t: functional.margin_ranking_loss(z, torch.zeros_like(z), t, margin)


PYTORCH = Library(
    nn=torch.nn,
    functional=SimpleNamespace(
        **vars(functional), hinge_loss=make_margin_loss(1.0), perceptron_loss=make_margin_loss(0.0)
    ),
    optim=SimpleNamespace(**vars(torch.optim) | vars(torch.optim.lr_scheduler)),
    clipping=torch.nn.utils,
    float64=torch.float64,
    leaf=lambda x: torch.tensor(x, requires_grad=True),
    constant=torch.tensor,
    array=lambda x: np.array(x.tolist() if torch.is_tensor(x) else x, np.float64),
    compile=lambda function: function,
)

arrays = {
    f"{case}/{name}": array for case, run in CASES.items() for name, array in run(PYTORCH).items()
}
save_file(arrays, EXPECTED_PATH, metadata={"torch": str(torch.__version__)})
print(f"Stored {len(arrays)} arrays for {len(CASES)} cases in {EXPECTED_PATH}")
