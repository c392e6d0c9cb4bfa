"""Checks file exchange with PyTorch, and writes PyTorch's fixtures for test_pytorch.py.

Run from the project root, with PyTorch installed: python -m tests.training.make_pytorch_files
"""

import tempfile

import tinygrad_ml as tg
from tests.training.test_pytorch import FILES, TOKENS, build_model


def main():
    import torch  # here, since pytest imports this file where PyTorch is not installed
    from safetensors.torch import load_file, save_file

    torch.manual_seed(0)
    torch_model, tokens = build_model(torch.nn), torch.tensor(TOKENS)
    optimizer = torch.optim.SGD(torch_model.parameters(), lr=0.3)
    for _ in range(3):  # so that no weight or buffer is at its initial value
        optimizer.zero_grad()
        torch_model(tokens).sin().mean().backward()
        optimizer.step()
    save_file(torch_model.state_dict(), FILES / "pytorch_model.safetensors")
    save_file(
        {"outputs": torch_model.eval()(tokens).detach()}, FILES / "pytorch_outputs.safetensors"
    )

    model = build_model(tg.nn)
    tg.fit(model, TOKENS, [0, 1, 2, 0], loss=tg.nn.cross_entropy, jit=False)
    with tempfile.TemporaryDirectory() as directory:
        tg.save(f"{directory}/model", model)
        torch_model.load_state_dict(load_file(f"{directory}/model"), strict=True)
    torch.testing.assert_close(torch_model(tokens), torch.tensor(tg.predict(model, TOKENS)))
    print("PyTorch loads our file and gives our outputs.")


if __name__ == "__main__":
    main()
