"""Switches a process from bitsandbytes to bnb_ops. It can run as Python starts, so it imports torch only on demand."""
