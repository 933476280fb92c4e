"""Widgets for JupyterLab. `TrainingView` needs Lightning, and is in `bragi.dashboards.training_view`."""

from .explorer import TraceExplorer
from .studio import LiveView, Studio

__all__ = ["LiveView", "Studio", "TraceExplorer"]
