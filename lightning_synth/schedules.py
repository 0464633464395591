"""The learning-rate schedule of the LoRA and of the tasks."""

import math


def compute_warmup_cosine(step: int, total_steps: float, warmup_steps: float) -> float:
    """Return the fraction of the peak rate at the zero-based `step`: a linear warm-up times a cosine decay."""
    warmup = min(1, (step + 1) / max(warmup_steps, 1))
    return warmup * (1 + math.cos(math.pi * min(step / max(total_steps, 1), 1))) / 2
