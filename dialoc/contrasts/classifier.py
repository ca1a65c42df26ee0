"""Tells varieties apart from their spelling alone. It judges generated text, independently of any model."""

from collections.abc import Mapping, Sequence

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

from dialoc.contrasts.text import normalise_text, spaced


class VarietyClassifier:
    def __init__(self, texts: Mapping[str, Sequence[str]]) -> None:
        features = TfidfVectorizer(
            analyzer="char_wb",
            ngram_range=(1, 5),
            sublinear_tf=True,
            preprocessor=lambda text: spaced(normalise_text(text)).lower(),
        )
        self._pipeline = make_pipeline(features, LogisticRegression(C=10, max_iter=1000, class_weight="balanced"))
        labels = [name for name, column in texts.items() for _ in column]
        self._pipeline.fit([text for column in texts.values() for text in column], labels)

    def is_variety(self, texts: Sequence[str], name: str) -> np.ndarray:
        """A text without letters is in no variety."""
        worded = np.array([any(map(str.isalpha, text)) for text in texts])
        return (self._pipeline.predict(texts) == name) & worded
