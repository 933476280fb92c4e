"""Experiments, baselines and benchmarks."""

from .decoders import DECODERS
from .measures import Judge
from .results import load_results, summarize
from .sweep import run_sweep

__all__ = ["DECODERS", "Judge", "load_results", "run_sweep", "summarize"]
