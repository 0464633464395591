"""ReCon (Zhu et al., NeurIPS 2025), and `Checked`, which adds ReCon's final check to any detection generator."""

from lightning_synth.recon.checked import Checked
from lightning_synth.recon.generator import ReCon

__all__ = ["Checked", "ReCon"]
