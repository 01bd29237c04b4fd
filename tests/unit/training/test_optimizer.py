import pytest
import torch

from dafl_core.config.recipes import OptimizerConfig
from dafl_core.training.eigenbasis_adam import EigenbasisAdam
from dafl_core.training.muon import Muon, orthogonalize_matrices
from dafl_core.training.optimizer import LearningRateSchedule
from tests.helpers.training import build_trainer


@pytest.mark.parametrize("seed", range(4))
def test_orthogonalization_moves_singular_values_close_to_one(seed):
    torch.manual_seed(seed)
    singular_values = torch.linalg.svdvals(
        orthogonalize_matrices(
            torch.randn(8 + 20 * seed, 16) * torch.tensor([1e-3, 1e3]).view(2, 1, 1)
        )
    )
    assert singular_values.min() > 0.6 and singular_values.max() < 1.25


@pytest.mark.parametrize("shape", [(6, 2, 3, 3), (40, 2, 2, 2)])
def test_muon_matches_torch_on_the_flattened_weight(shape):
    torch.manual_seed(0)
    weight = torch.zeros(shape, requires_grad=True)
    reference = weight.detach().flatten(1).clone().requires_grad_()
    optimizer = Muon([weight], lr=0.1)
    reference_optimizer = torch.optim.Muon([reference], lr=0.1, momentum=0.85, weight_decay=0)
    for _ in range(3):
        weight.grad = torch.randn(shape)
        reference.grad = weight.grad.flatten(1).clone()
        optimizer.step()
        reference_optimizer.step()
    # torch iterates in bfloat16.
    assert (weight.flatten(1) - reference).norm() < 0.05 * reference.norm()


@pytest.mark.parametrize(
    ("decay", "is_finetuning", "step", "fraction", "expected_factor"),
    [
        (True, False, 0, 0.0, 0.02),
        (True, False, 1, 0.025, 0.52),
        (True, False, 2, 0.05, 1.0),
        (True, False, 21, 0.525, 0.5),
        (True, False, 40, 1.0, 0.0),
        (False, False, 21, 0.525, 1.0),
        (True, True, 25, 0.05, 1.0),  # 500 steps in total
        (True, True, 100, 0.05, 0.5),  # 2,000 steps in total
    ],
)
def test_learning_rate_schedule(decay, is_finetuning, step, fraction, expected_factor):
    optimizer = Muon([torch.zeros(2, 2)], lr=3.0)
    config = OptimizerConfig(learning_rate_decay=decay, is_finetuning=is_finetuning)
    schedule = LearningRateSchedule([optimizer], config)
    schedule.set_learning_rates(1, 0.9)
    schedule.set_learning_rates(step, fraction)
    assert optimizer.param_groups[0]["lr"] == pytest.approx(3 * expected_factor)


@pytest.mark.parametrize(
    ("without", "expected_names"),
    [(None, {"conv2.weight", "conv3.weight", "fc1.weight"}), (("muon",), set())],
)
def test_muon_takes_hidden_weights_and_adam_the_rest(without, expected_names):
    trainer = build_trainer(without=without)
    trainer.train_step()
    names = {weight: name for name, weight in trainer.student.network.named_parameters()}
    assignments = [
        (names[weight], type(optimizer))
        for optimizer in trainer.optimizers
        for group in optimizer.param_groups
        for weight in group["params"]
    ]
    assert sorted(name for name, _ in assignments) == sorted(names.values())
    assert {name for name, kind in assignments if kind is Muon} == expected_names


@pytest.mark.parametrize("seed", range(3))
def test_eigenbasis_adam_is_adam_in_the_rotated_coordinates(seed):
    torch.manual_seed(seed)
    basis = torch.linalg.qr(torch.randn(5, 5)).Q
    weight = torch.randn(4, 5, 3, 3).contiguous(memory_format=torch.channels_last).requires_grad_()
    initial, change = weight.detach().clone(), torch.zeros(4, 5, 3, 3, requires_grad=True)
    optimizer = EigenbasisAdam([weight], 0.1, {weight: basis})
    reference = torch.optim.Adam([change], 0.1, betas=(0.9, 0.99))
    for _ in range(3):
        weight.grad = torch.randn_like(weight)
        change.grad = torch.einsum("oihw,ij->ojhw", weight.grad, basis)
        optimizer.step()
        reference.step()
    rms = initial.square().mean(dim=(1, 2, 3), keepdim=True).sqrt()
    expected = initial + (rms + 0.1 * rms.mean()) * torch.einsum("ojhw,ij->oihw", change, basis)
    torch.testing.assert_close(weight, expected)
