"""Strings and enum members in an optimiser or a schedule are saved and restored."""

import enum
import types

import numpy as np
import pytest

import tinygrad_ml as tg
from tinygrad_ml import nn, optim

Phase = enum.Enum("Phase", "WARMUP DECAY")
StrPhase = enum.StrEnum("StrPhase", "WARMUP DECAY")
IntPhase = enum.IntEnum("IntPhase", "WARMUP DECAY")
Option = enum.Flag("Option", "CLIP LOG")


class TwoPhaseSchedule(optim.Schedule):
    def __init__(self, optimizer, phase="warmup", mode="min"):
        self.phase, self.mode = phase, mode
        super().__init__(optimizer)

    def next_lr(self, lr, count):
        if count == 2:
            self.phase = "decay"
        return lr * (2.0 if self.phase == "warmup" else 0.5)


def make_training_objects(**options):
    tg.seed(0)
    model = nn.Linear(2, 2)
    optimizer = optim.SGD(model.parameters(), lr=0.01)
    return model, optimizer, TwoPhaseSchedule(optimizer, **options)


def run_fit(checkpoint, epochs, **options):
    model, optimizer, schedule = make_training_objects(**options)
    arguments = {"optimizer": optimizer, "callbacks": [schedule], "checkpoint": checkpoint}
    tg.fit(model, np.eye(2), loss=nn.mse_loss, epochs=epochs, jit=False, **arguments)
    return optimizer.lr


@pytest.mark.parametrize(
    "wrap", [lambda x: x, lambda x: (1.0, [{"key": x}]), lambda x: types.SimpleNamespace(x=x)]
)
@pytest.mark.parametrize(
    ("initial", "saved"),
    [
        ("warmup", "décroissance"),
        ("warmup", ""),
        ("", "decay"),
        (b"a", b"\xff\x00"),
        (Phase.WARMUP, Phase.DECAY),
        (StrPhase.WARMUP, StrPhase.DECAY),
        (IntPhase.WARMUP, IntPhase.DECAY),
        (Option(0), Option.CLIP | Option.LOG),
        (set(), {"décroissance"}),
        (frozenset("ab"), frozenset()),
        (np.array(["a", "b"]), np.array([["warmup"], ["décroissance"], [""]])),
        (np.array(["warmup"]), np.array(["a"], "U6")),
        (np.array([b"a"]), np.array([b"\xff\x01"])),
        (np.array([], "T"), np.array(["decay"], "T")),
    ],
)
def test_text_round_trips_through_a_file(initial, saved, wrap, tmp_path):
    tg.save(tmp_path / "state", *make_training_objects(phase=wrap(saved))[:2])
    model, optimizer, schedule = make_training_objects(phase=wrap(initial))
    tg.load(tmp_path / "state", model, optimizer)
    assert repr(schedule.phase) == repr(wrap(saved))


@pytest.mark.parametrize(
    ("initial", "saved"),
    [(Phase.WARMUP, "COOLDOWN"), ("warmup", 3.0), (IntPhase.WARMUP, 7), ({"a"}, "[1]")],
)
def test_undecodable_entry_raises_and_changes_nothing(initial, saved):
    source = make_training_objects(phase=saved)[1]
    source.lr = 5.0
    _, optimizer, schedule = make_training_objects(phase=initial)
    with pytest.raises(ValueError, match="'schedules.0.phase' is invalid"):
        optimizer.load_state_dict(source.state_dict())
    assert (optimizer.lr, schedule.phase) == (0.01, initial)


def test_resumed_fit_continues_in_the_saved_phase(tmp_path):
    run_fit(tmp_path / "run", epochs=3)
    assert run_fit(tmp_path / "run", epochs=5) == pytest.approx(0.01 * 2 * 0.5**4)


def test_resuming_with_a_changed_string_raises(tmp_path):
    run_fit(tmp_path / "run", epochs=1)
    with pytest.raises(ValueError, match="mode = 'min', but this one has .*mode = 'maximum'"):
        run_fit(tmp_path / "run", epochs=2, mode="maximum")


def test_state_dict_of_release_0_1_0_loads_without_text():
    optimizer = optim.SGD([tg.Value(1.0)], lr=0.5)
    schedule = TwoPhaseSchedule(optimizer, phase="decay")
    state = optimizer.state_dict()
    partial_state = {name: array for name, array in state.items() if not name.endswith("phase")}
    with pytest.raises(ValueError, match="phase"):
        optimizer.load_state_dict(partial_state)
    released = {name: array for name, array in state.items() if array.dtype != np.uint8}
    optimizer.load_state_dict(released | {"lr": np.array(0.25)})
    assert (optimizer.lr, schedule.phase) == (0.25, "decay")


def test_state_without_a_set_of_strings_loads_and_ids_are_not_stored():
    source, target = make_training_objects(phase={1})[1], make_training_objects(phase={2})[1]
    target.names = {"weight"}
    target.load_state_dict(source.state_dict())
    assert (target.names, target.schedules[0].phase) == ({"weight"}, {2})
