"""The training loop that all of the miniature's models share."""

import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

_CHECKPOINT_INTERVAL = 250


def optimize(
    model: nn.Module,
    compute_loss: Callable[[int], Tensor],
    steps: int,
    learning_rate: float,
    checkpoint: Path,
    bfloat16: bool = True,
) -> None:
    """Train with Muon on the inner matrices and AdamW on the rest, resuming from `checkpoint` if it exists."""
    model.to(memory_format=torch.channels_last).train()  # type: ignore[call-overload]
    inner_parameters = [parameter for name, parameter in model.named_parameters() if _is_inner_matrix(name, parameter)]
    other_parameters = [
        parameter for name, parameter in model.named_parameters() if not _is_inner_matrix(name, parameter)
    ]
    # Muon accepts only two dimensions.
    matrices = [_view_as_matrix(parameter.data) for parameter in inner_parameters]
    optimizers = [
        torch.optim.Muon(matrices, learning_rate, weight_decay=0.02, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(other_parameters, learning_rate, weight_decay=0, fused=True),
    ]
    first_step = 0
    if checkpoint.exists():
        first_step, weights, states = torch.load(checkpoint)
        model.load_state_dict(weights)
        for optimizer, state in zip(optimizers, states, strict=True):
            optimizer.load_state_dict(state)

    losses, started = [], time.monotonic()
    for step in range(first_step + 1, steps + 1):
        with torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
            loss = compute_loss(step)
        model.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        for matrix, parameter in zip(matrices, inner_parameters, strict=True):
            matrix.grad = None if parameter.grad is None else _view_as_matrix(parameter.grad)
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = learning_rate * min(step / 50, 1, 1.5 * (1 - step / steps))
            optimizer.step()
        losses.append(loss.item())
        if step % _CHECKPOINT_INTERVAL == 0 or step == steps:
            torch.save((step, model.state_dict(), [optimizer.state_dict() for optimizer in optimizers]), checkpoint)
            mean, minutes = sum(losses) / len(losses), (time.monotonic() - started) / 60
            print(f"{checkpoint.stem} {step}/{steps}: loss {mean:.4f}, {minutes:.1f} min", flush=True)
            losses.clear()
    model.eval().to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]


def _is_inner_matrix(name: str, parameter: Tensor) -> bool:
    return parameter.ndim > 1 and min(parameter.shape[:2]) >= 16 and "embeddings" not in name


def _view_as_matrix(weight: Tensor) -> Tensor:
    return weight.movedim(1, -1).flatten(1)
