"""The simulated GPU detects device mismatches and synchronizations."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from devices.simulated_gpu import count_syncs, run_on_simulated_gpu


@pytest.mark.parametrize(
    "operation",
    [
        lambda tensor: tensor + torch.ones(2),
        lambda tensor: torch.ones(2)[tensor.long()],
        lambda tensor: torch.randn(2, device="cuda", generator=torch.Generator()),
        lambda tensor: tensor.numpy(),
    ],
)
def test_operations_that_cuda_rejects_raise(operation):
    with pytest.raises(RuntimeError, match=r"CPU|numpy"):
        run_on_simulated_gpu(lambda: operation(torch.ones(2, device="cuda")))


def test_gradients_equal_cpu_gradients():
    def compute_gradient(device):
        torch.manual_seed(0)
        layer, inputs = torch.nn.Linear(2, 2).to(device), torch.randn(3, 2).to(device)
        hidden = layer(inputs)
        (layer(hidden.tanh()) * hidden + layer.bias).sum().backward()
        return torch.cat([layer.weight.grad, layer.bias.grad[None]]).tolist()

    torch.testing.assert_close(
        run_on_simulated_gpu(lambda: compute_gradient("cuda")), compute_gradient("cpu"), atol=1e-5, rtol=0
    )


def test_only_synchronizations_are_counted_in_any_thread():
    def compute_values():
        values = torch.arange(3.0).to("cuda", non_blocking=True) * torch.tensor(2.0)
        scale = torch.tensor([1.0], device="cuda")
        return (values[values > 0] * scale).tolist(), values.sum().item()

    def count_in_thread():
        with count_syncs() as syncs, ThreadPoolExecutor() as threads:
            return threads.submit(compute_values).result(), syncs.total()

    assert run_on_simulated_gpu(count_in_thread) == (([2, 4], 6), 4)
