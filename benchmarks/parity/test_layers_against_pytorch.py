"""Outputs, gradients and initial weights equal PyTorch's. Run with `make test-pytorch`."""

import inspect

import numpy as np
import pytest
import safetensors.torch
import torch
from scipy.stats import ks_2samp
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import tinygrad_ml as tg
from tests.nn.layer_cases import SAMPLERS, call_layer, create_callable, draw_case
from tinygrad_ml import nn

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def convert_arrays(options):
    return {k: torch.tensor(v) if isinstance(v, np.ndarray) else v for k, v in options.items()}


def call_reference(layer, inputs, keywords):
    """Call a PyTorch layer, on a packed sequence if `keywords` has `lengths`."""
    if "lengths" not in keywords:
        return call_layer(layer, inputs, keywords)
    x, *state = inputs
    packed = pack_padded_sequence(x, keywords["lengths"], layer.batch_first, enforce_sorted=False)
    output, final_state = layer(
        packed, tuple(state) if len(state) == 2 else next(iter(state), None)
    )
    padded, _ = pad_packed_sequence(output, layer.batch_first, 0.0, x.shape[layer.batch_first])
    return tg.tree_leaves((padded, final_state))


def compare_case(name, seed, path):
    options, arrays, keywords = draw_case(name, seed)
    ours = create_callable(name, options)
    theirs = create_callable(name, convert_arrays(options), torch.nn, torch.float64)
    values = [tg.Value(x) if x.dtype.kind == "f" else x for x in arrays]
    tensors = [torch.tensor(x, requires_grad=x.dtype.kind == "f") for x in arrays]
    pairs = [pair for pair in zip(values, tensors, strict=True) if pair[1].requires_grad]
    if is_module := isinstance(ours, nn.Module):
        assert list(ours.state_dict()) == list(theirs.state_dict())
        for parameter in ours.parameters():
            nn.init.normal_(parameter)
        tg.save(path, ours)
        theirs.load_state_dict(safetensors.torch.load_file(path))
        pairs += zip(ours.parameters(), theirs.parameters(), strict=True)

    outputs = call_layer(ours, values, keywords)
    references = call_reference(theirs, tensors, convert_arrays(keywords))
    for output, reference in zip(outputs, references, strict=True):
        assert output.shape == reference.shape
        np.testing.assert_allclose(output.numpy(), reference.detach(), rtol=1e-7, atol=1e-8)
        cotangent = np.random.default_rng(seed).normal(size=output.shape)
        (output * cotangent).sum().backward()
        (reference * torch.tensor(cotangent)).sum().backward(retain_graph=True)
    for value, tensor in pairs:
        np.testing.assert_allclose(value.grad, tensor.grad, rtol=1e-6, atol=1e-7)
    if is_module:
        state = ours.state_dict()
        safetensors.torch.save_file(theirs.state_dict(), path)
        tg.load(path, ours)
        for key, array in ours.state_dict().items():
            np.testing.assert_allclose(array, state[key])


@pytest.mark.parametrize("name", SAMPLERS)
def test_outputs_and_gradients_match(name, tmp_path):
    tg.seed(0)
    for seed in range(25):
        try:
            compare_case(name, seed, tmp_path / "weights.safetensors")
        except Exception as error:
            error.add_note(f"seed {seed}: {draw_case(name, seed).options}")
            raise


@pytest.mark.parametrize(
    "create",
    [
        lambda library: library.Conv1d(20, 60, 3, groups=2),
        lambda library: library.ConvTranspose2d(10, 60, 3, groups=2),
        lambda library: library.MultiheadAttention(32, 2, kdim=100),
        lambda library: library.TransformerDecoderLayer(32, 2, 64),
        lambda library: library.LSTM(20, 60, 2, bidirectional=True, proj_size=10),
        lambda library: library.Transformer(32, 2, 1, 1, 64),
        lambda library: library.GRUCell(100, 30),
    ],
)
def test_initial_distributions_match(create):
    tg.seed(0)
    torch.manual_seed(0)
    expected = create(torch.nn).state_dict()
    for name, array in create(nn).state_dict().items():
        assert ks_2samp(array.ravel(), expected[name].ravel().numpy()).pvalue > 1e-4, name


def list_parameters(function):
    """Return the parameters that must agree, or None for a function that is written in C++."""
    try:
        parameters = inspect.signature(function).parameters
    except ValueError:
        return None
    if any(p.kind == p.VAR_POSITIONAL for p in parameters.values()):
        return None
    return {name: p for name, p in parameters.items() if name not in ("self", "dtype")}


def list_borrowed_callables():
    for ours, theirs in [
        (nn, torch.nn),
        (nn.functional, torch.nn.functional),
        (nn.init, torch.nn.init),
        (nn.utils.rnn, torch.nn.utils.rnn),
    ]:
        for name in getattr(ours, "__all__", [name for name in dir(ours) if name.endswith("_")]):
            is_borrowed = hasattr(theirs, name) and name not in ("Parameter", "PackedSequence")
            if is_borrowed and callable(getattr(ours, name)):
                yield pytest.param(getattr(ours, name), getattr(theirs, name), id=name)
                if hasattr(getattr(ours, name), "forward"):
                    pair = (getattr(library, name).forward for library in (ours, theirs))
                    yield pytest.param(*pair, id=f"{name}.forward")


@pytest.mark.parametrize(("ours", "theirs"), list(list_borrowed_callables()))
def test_arguments_have_pytorchs_names_order_and_defaults(ours, theirs):
    actual, expected = list_parameters(ours), list_parameters(theirs)
    if actual is None or expected is None:
        pytest.skip("the signature is variadic or hidden")
    if "input" in expected:  # layers take it as `x`
        actual = {"input" if name == "x" else name: p for name, p in actual.items()}
    positional = [name for name, p in actual.items() if p.kind != p.KEYWORD_ONLY]
    assert positional == list(expected)[: len(positional)]
    for name, parameter in actual.items():
        is_ours = name == "lengths" or (name == "reduction" and ours.__name__ == "forward")
        if not is_ours and parameter.default is not parameter.empty:
            default = expected[name].default
            assert parameter.default == getattr(default, "__name__", default), name
