"""The decision to keep a graph, with a CPU emulation of CUDA's capture and replay."""

import copy
import itertools

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from dafl_core.models import cuda_graphs
from dafl_core.models.cuda_graphs import GraphedPass, pop_fallback_notes


class EmulatedGraph(TorchDispatchMode):
    """Replays the recorded operators on the recorded tensors, and none of the Python."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("called a synchronizing CUDA operation")
        result = func(*args, **kwargs or {})
        self.calls.append((func, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        for func, args, kwargs, result in self.calls:
            if not func.is_view:
                values = func(*tree_map_only(torch.Tensor, torch.detach, args), **kwargs)
                for target, value in zip(tree_leaves(result), tree_leaves(values), strict=True):
                    if target is not None:
                        target.copy_(value)


@pytest.fixture(autouse=True)
def graph(monkeypatch):
    graph = EmulatedGraph()

    def capture_graph(run_pass):
        with graph:
            result = run_pass()
        return lambda: graph.replay(), result

    monkeypatch.setattr(cuda_graphs, "_GRAPH_DEVICE_TYPE", "cpu")
    monkeypatch.setattr(cuda_graphs, "_capture_graph", capture_graph)
    yield graph
    pop_fallback_notes()


def create_network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(0.3), nn.Linear(6, 1))


def train_network(network, *, enabled=True, get_scale=lambda _: 1):
    """Returns the pass, and everything that eight steps computed or changed."""

    def compute_gradients(inputs):
        loss = network(inputs * get_scale(inputs)).square().mean()
        loss.backward()
        return {"loss": loss}

    torch.manual_seed(1)
    gradient_pass, losses = GraphedPass(network.parameters(), enabled=enabled), []
    for row_count in [8] * 5 + [3, 8, 8]:
        losses.append(gradient_pass.run(compute_gradients, torch.rand(row_count, 4))["loss"])
        for parameter in network.parameters():
            parameter.data -= 0.1 * parameter.grad
    return gradient_pass, (losses, network.state_dict(), torch.get_rng_state())


def assert_training_equals_eager_training(network, **options):
    _, expected = train_network(copy.deepcopy(network), enabled=False, **options)
    gradient_pass, actual = train_network(network, **options)
    torch.testing.assert_close(actual, expected)
    return gradient_pass


def test_equal_replay_is_kept_and_verification_has_no_side_effects():
    assert assert_training_equals_eager_training(create_network()).is_captured
    assert pop_fallback_notes() == []


@pytest.mark.parametrize(
    ("omitted_operator", "reason"),
    [
        ("aten.mean.default", "output 'loss' differs"),
        ("aten.native_batch_norm_backward.default", "gradients differ"),
        ("aten.add_.Tensor", "in-place updates differ"),  # of num_batches_tracked
        ("aten.rand.default", "draws random numbers on the CPU"),
    ],
)
def test_unequal_replay_is_discarded_with_a_note(omitted_operator, reason, graph, monkeypatch):
    def replay_incompletely():
        graph.calls = [call for call in graph.calls if str(call[0]) != omitted_operator]
        EmulatedGraph.replay(graph)

    monkeypatch.setattr(graph, "replay", replay_incompletely)
    gradient_pass = assert_training_equals_eager_training(
        create_network(), get_scale=lambda _: 1 + 0 * torch.rand(())
    )
    (note,) = pop_fallback_notes()
    assert not gradient_pass.is_captured and reason in note


def test_synchronizing_pass_runs_eagerly_with_one_note():
    for _ in range(2):
        gradient_pass = assert_training_equals_eager_training(
            create_network(), get_scale=lambda inputs: float(inputs.max())
        )
        assert not gradient_pass.is_captured
    (note,) = pop_fallback_notes()
    assert "called a synchronizing CUDA operation" in note
    assert pop_fallback_notes() == []


def test_pass_that_reads_python_state_is_captured_only_once():
    counter, labeling_pass = itertools.count(1), GraphedPass()
    for row_count in [2] * 6 + [3] * 6:
        labeling_pass.run(lambda inputs: {"logits": inputs * next(counter)}, torch.ones(row_count))
    assert not labeling_pass.is_captured and next(counter) == 12 + 2
