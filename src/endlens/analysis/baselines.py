"""What length or word choice alone can tell, to stand beside every AUC."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from endlens.analysis.readout import log_odds
from endlens.results.held_out import contrasts
from endlens.stats import Array


def tfidf_scores(train: Sequence[str], labels: Array, test: Sequence[str]) -> Array:
    """Logistic regression on character n-grams."""
    counts = _ngram_counts([*train, *test])
    return _tfidf(counts[: len(train)], labels[None], counts[len(train) :])[0]  # type: ignore[no-any-return]


def held_out_baselines(texts: Sequence[str], labels: Array, fold: Array) -> dict[str, Array]:
    """[contrast, text]: TF-IDF and length scores, from the other folds."""
    lengths, counts = np.array([len(text) for text in texts], float), _ngram_counts(texts)
    classes = np.unique(labels)
    members = contrasts(labels, len(classes))
    scores = {name: np.zeros(members.shape) for name in ("tfidf", "length")}
    for number in np.unique(fold):
        train, test = fold != number, fold == number
        scores["tfidf"][:, test] = _tfidf(counts[train], members[:, train], counts[test])
        means = np.array([[lengths[train & (labels == each)].mean()] for each in classes])
        nearness = (lengths[test] - means / 2) * means / (lengths[train].var() + 1)
        scores["length"][:, test] = log_odds(nearness)
    return scores


def _ngram_counts(texts: Sequence[str]) -> Any:
    from sklearn.feature_extraction.text import CountVectorizer

    return CountVectorizer(analyzer="char_wb", ngram_range=(3, 5)).fit_transform(texts)


def _tfidf(train: Any, members: Array, test: Any) -> Array:
    from sklearn.feature_extraction.text import TfidfTransformer
    from sklearn.linear_model import LogisticRegression

    seen = np.unique(train.indices)
    weigh = TfidfTransformer(sublinear_tf=True).fit(train[:, seen]).transform
    train, test = weigh(train[:, seen]), weigh(test[:, seen])
    classifier = LogisticRegression(
        C=10, class_weight="balanced", solver="liblinear", random_state=0
    )
    return np.array([classifier.fit(train, each).decision_function(test) for each in members])
