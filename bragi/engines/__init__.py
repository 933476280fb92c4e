"""Run a model over rows of tokens that fork."""

from .protocol import NOT_RECORDING, Engine

__all__ = ["NOT_RECORDING", "Engine"]
