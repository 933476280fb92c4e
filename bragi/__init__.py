"""Make a language model write verse in an exact form: syllables, stress and rhyme."""

__version__ = "0.3.0"

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .memory import collector_paused

if TYPE_CHECKING:
    from .errors import BragiError
    from .metric_generator import MetricGenerator
    from .poem import Poem
    from .verse.form import Form
    from .verse.lexicon import Lexicon
    from .verse.scansion import scan
    from .verse.text import read_text
    from .verse.vocabulary import rhymes

__all__ = ["BragiError", "Form", "Lexicon", "MetricGenerator", "Poem", "read_text", "rhymes", "scan"]

# Names load on first use, so that the parser never pays for torch.
_HOMES = {
    "BragiError": "errors",
    "Form": "verse.form",
    "Lexicon": "verse.lexicon",
    "MetricGenerator": "metric_generator",
    "Poem": "poem",
    "read_text": "verse.text",
    "rhymes": "verse.vocabulary",
    "scan": "verse.scansion",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'bragi' has no attribute {name!r}")
    with collector_paused():  # torch and transformers make a million objects, and no garbage
        return getattr(import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return __all__
