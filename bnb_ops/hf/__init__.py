"""Standing in for bitsandbytes under transformers, accelerate, peft and the rest."""

from bnb_ops_switch.alias import enable

__all__ = ["enable"]
