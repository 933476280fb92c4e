"""Widgets for JupyterLab. `TrainingView` needs Lightning, and is in `bragi.dashboards.training_view`."""

from .explorer import TraceExplorer
from .live import LiveView
from .studio import Studio

__all__ = ["LiveView", "Studio", "TraceExplorer"]
