"""Run a model over rows of tokens that fork."""

import os

from .protocol import NOT_RECORDING, Engine

__all__ = ["NOT_RECORDING", "Engine"]

# Unless this is set before it is imported, ONNX Runtime makes a device id and reports its use to Microsoft.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
