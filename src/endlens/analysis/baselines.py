"""What length or word choice alone can tell, to stand beside every AUC."""

from collections.abc import Sequence

import numpy as np

from endlens.stats import Array


def tfidf_scores(train: Sequence[str], labels: Array, test: Sequence[str]) -> Array:
    """Logistic regression on character n-grams."""
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline

    classifier = make_pipeline(
        TfidfVectorizer(analyzer="char_wb", ngram_range=(3, 5), sublinear_tf=True),
        LogisticRegression(C=10, class_weight="balanced", solver="liblinear", random_state=0),
    )
    return np.asarray(classifier.fit(train, labels).decision_function(test))


def held_out_baselines(texts: Sequence[str], labels: Array, fold: Array) -> dict[str, Array]:
    """Each text's TF-IDF and length score, from the other folds."""
    lengths, strings = np.array([len(text) for text in texts]), np.array(texts, dtype=object)
    scores = {"tfidf": np.zeros(len(texts)), "length": np.zeros(len(texts))}
    for number in np.unique(fold):
        train, test = fold != number, fold == number
        scores["tfidf"][test] = tfidf_scores(
            list(strings[train]), labels[train], list(strings[test])
        )
        longer = lengths[train & labels].mean() >= lengths[train & ~labels].mean()
        scores["length"][test] = lengths[test] if longer else -lengths[test]
    return scores
