"""The demos' models and steps in PyTorch, for demo_steps.py."""

import torch
from demo_steps import (
    DIGITS,
    IMAGES,
    PIXELS,
    TOKENS,
    char_model,
    curve_fit,
    gan,
    make_supervised_step,
    pinn,
    rbm,
)
from torch import nn
from torch.nn import functional as F


def generate_torch_steps(threads):
    torch.set_num_threads(threads)
    for demo in (
        make_pinn_step,
        make_curve_fit_step,
        make_char_model_step,
        make_gan_step,
        make_rbm_step,
        make_hmm_step,
    ):
        yield demo.__name__.removeprefix("make_").removesuffix("_step"), *demo()


def build_mlp(*sizes, activation=nn.ReLU):
    pairs = zip(sizes, sizes[1:], strict=False)
    return nn.Sequential(
        *[part for pair in pairs for part in (nn.Linear(*pair), activation())][:-1]
    )


def make_adam(params, **options):
    return torch.optim.Adam(params, fused=True, **options)


def apply_update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def differentiate(y, x):
    return torch.autograd.grad(y.sum(), x, create_graph=True)[0]


def make_pinn_step():
    network = build_mlp(1, 32, 32, 1, activation=nn.Tanh)
    optimizer = make_adam(network.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20000)

    def step():
        t = torch.rand(128, 1, requires_grad=True)
        u = 1 + torch.tanh(8 * t) ** 2 * network(8 * t - 4)
        speed = differentiate(u, t)
        residual = (differentiate(speed, t) + pinn.FRICTION * speed) / pinn.STIFFNESS + u
        apply_update(optimizer, residual.square().mean())
        schedule.step()

    return network.parameters(), step, ()


def make_curve_fit_step():
    params = [torch.tensor(guess, requires_grad=True) for guess in curve_fit.INITIAL_GUESS]
    background, rate, height, centre, width = params

    def step(x, y):
        peak = height * torch.exp(-0.5 * ((x - centre) / width) ** 2)
        errors = (background * torch.exp(-rate * x) + peak - y) / curve_fit.NOISE
        (0.5 * (errors**2).sum()).backward()

    return params, step, (torch.tensor(curve_fit.x), torch.tensor(curve_fit.y))


def make_char_model_step():
    width, letters = char_model.WIDTH, len(char_model.ALPHABET)
    characters, positions = nn.Embedding(letters, width), nn.Embedding(char_model.LENGTH, width)
    options = {"dropout": 0.0, "batch_first": True, "norm_first": True}
    blocks = [
        nn.TransformerEncoderLayer(width, char_model.HEADS, 2 * width, **options) for _ in "12"
    ]
    output = nn.Linear(width, letters)
    params = list(nn.ModuleList([characters, positions, *blocks, output]).parameters())
    mask = nn.Transformer.generate_square_subsequent_mask(char_model.LENGTH)

    def model(tokens):
        x = characters(tokens) + positions.weight
        for block in blocks:
            x = block(x, mask, is_causal=True)
        return output(x).flatten(0, 1)

    step = make_supervised_step(model, F.cross_entropy, torch.optim.AdamW(params, fused=True))
    return params, step, (torch.tensor(TOKENS[:, :-1]), torch.tensor(TOKENS[:, 1:]).flatten())


def make_gan_step():
    generator, discriminator = build_mlp(gan.LATENT_SIZE, 64, 64, 2), build_mlp(2, 64, 64, 1)
    generator_optimizer = make_adam(generator.parameters(), lr=1e-3, betas=(0.5, 0.999))
    discriminator_optimizer = make_adam(discriminator.parameters(), lr=2e-3, betas=(0.5, 0.999))
    centres, log_loss = torch.tensor(gan.CENTRES), F.binary_cross_entropy_with_logits
    yes, no = torch.ones(gan.BATCH_SIZE, 1), torch.zeros(gan.BATCH_SIZE, 1)

    def step():
        fake = generator(torch.randn(gan.BATCH_SIZE, gan.LATENT_SIZE))
        real = centres[torch.randint(8, (gan.BATCH_SIZE,))] + gan.MODE_STD * torch.randn(
            gan.BATCH_SIZE, 2
        )
        logits = discriminator(real.requires_grad_())
        penalty = gan.PENALTY * differentiate(logits, real).square().mean()
        apply_update(
            discriminator_optimizer,
            log_loss(logits, yes) + log_loss(discriminator(fake.detach()), no) + penalty,
        )
        apply_update(generator_optimizer, log_loss(discriminator(fake), yes))

    return [*generator.parameters(), *discriminator.parameters()], step, ()


def make_rbm_step():
    up, bias = nn.Linear(64, rbm.HIDDEN_COUNT), torch.zeros(64, requires_grad=True)
    params = [*up.parameters(), bias]
    optimizer = make_adam(params, lr=0.005)

    def sample_bernoulli(logits):
        return (torch.rand_like(logits) < logits.sigmoid()).float()

    def compute_free_energy(pixels):
        return -(pixels @ bias) - F.softplus(up(pixels)).sum(-1)

    def step(pixels):
        dreamt = pixels
        with torch.no_grad():
            for _ in range(rbm.GIBBS_STEPS):
                dreamt = sample_bernoulli(
                    torch.addmm(bias, sample_bernoulli(up(dreamt)), up.weight)
                )
        apply_update(optimizer, (compute_free_energy(pixels) - compute_free_energy(dreamt)).mean())

    return params, step, (torch.tensor(PIXELS),)


def make_hmm_step():
    network, transitions = build_mlp(64, 32, 10), torch.zeros(10, 10, requires_grad=True)
    params = [*network.parameters(), transitions]

    def loss(scores, digits):
        moves, (alpha, *later) = transitions.log_softmax(1), scores.unbind(1)
        for emission in later:
            alpha = (alpha[:, :, None] + moves).logsumexp(1) + emission
        emitted = scores.gather(2, digits[:, :, None]).sum((1, 2))
        return (alpha.logsumexp(1) - emitted - moves[digits[:, :-1], digits[:, 1:]].sum(1)).mean()

    step = make_supervised_step(network, loss, make_adam(params))
    return params, step, (torch.tensor(IMAGES), torch.tensor(DIGITS))
