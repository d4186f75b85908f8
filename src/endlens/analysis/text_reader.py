"""What a reader can tell who sees the prompt and the reply so far, and no state.

A weak reader would flatter the probe. So there are two, and the better one counts: one of which
answers the reply has named, and one of that together with all the words.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from endlens.analysis.classes import Split
from endlens.prompts.final_answers import AnswerReader
from endlens.stats import Array

_TAIL_CHARACTERS = 32


def text_scores(
    prompts: Sequence[str], replies: Sequence[str], readers: Sequence[AnswerReader], split: Split
) -> list[Array]:
    """[contrast, row] out-of-fold scores of each reader. `readers` is empty with no answers."""
    from scipy.sparse import csr_array, hstack
    from sklearn.linear_model import LogisticRegression

    lengths = np.log1p([[len(text) for text in each] for each in (prompts, replies)]).T
    cues = lengths - lengths.mean(axis=0)
    if readers:
        cues = np.hstack([cues, [_cues(*each) for each in zip(readers, replies, strict=True)]])
    words = [
        _weighted(prompts, "char_wb", (3, 5)),
        _weighted(replies, "word", (1, 2)),
        _weighted([reply[-_TAIL_CHARACTERS:] for reply in replies], "char", (1, 4)),
    ]
    found = []
    for features, strength in ((cues, 1), (hstack([csr_array(cues), *words], "csr"), 3)):
        classifier = LogisticRegression(C=strength, solver="liblinear", random_state=0)
        scores = np.zeros(split.members.shape)
        for number in np.unique(split.fold):
            train, test = split.fold != number, split.fold == number
            for members, into in zip(split.members, scores, strict=True):
                classifier.fit(features[train], members[train])
                into[test] = classifier.decision_function(features[test])
        found.append(scores)
    return found


def _cues(reader: AnswerReader, reply: str) -> Array:
    mentions, answers = reader.mentions(reply), np.arange(reader.count)
    counts = np.bincount(np.array(mentions, dtype=int), minlength=reader.count)
    first, last = (mentions[0], mentions[-1]) if mentions else (None, None)
    picks = [answers == each for each in (reader.stated(reply), reader.final(reply), first, last)]
    return np.concatenate([np.log1p(counts), counts / max(len(mentions), 1), *picks])


def _weighted(texts: Sequence[str], analyzer: str, sizes: tuple[int, int]) -> Any:
    """TF-IDF of the runs that two texts or more have. It sees no labels."""
    from sklearn.feature_extraction.text import HashingVectorizer, TfidfTransformer

    hashing = HashingVectorizer(
        analyzer=analyzer, ngram_range=sizes, lowercase=False, alternate_sign=False, norm=None
    )
    counts = hashing.transform(texts)
    columns, texts_with = np.unique(counts.indices, return_counts=True)
    shared = counts[:, np.append(columns[texts_with > 1], 0)]
    return TfidfTransformer(sublinear_tf=True).fit_transform(shared)
