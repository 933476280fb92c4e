"""From a corpus to a model that knows control codes."""

from .corpus import Corpus, load_corpus
from .fit import fine_tune, train_transformer

__all__ = ["Corpus", "fine_tune", "load_corpus", "train_transformer"]
