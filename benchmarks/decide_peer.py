"""The analysis of `endlens decide --answers`, written with TransformerLens and scikit-learn.

decide_speed.py runs it in the peers' environment. It takes the usual care for speed: batches are
sorted by length, only last tokens are kept, all shuffles share a fit, and the bootstrap is one
matrix product. It writes no report.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
import torch
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.model_selection import StratifiedGroupKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from transformer_lens.model_bridge import TransformerBridge
from transformers import AutoTokenizer

BATCH, SHUFFLES, PAIRS_IN_A_FOLD = 32, 20, 8


def auc(scores, y, folds, weights):
    right = pairs = 0
    for _, test in folds:
        above, below = test[y[test]], test[~y[test]]
        wins = (np.sign(scores[above, None] - scores[below]).astype(np.float32) + 1) / 2
        right += ((weights[:, above] @ wins) * weights[:, below]).sum(axis=1)
        pairs += weights[:, above].sum(axis=1) * weights[:, below].sum(axis=1)
    return right / pairs


@torch.no_grad()
def main(file, name, dtype, answers, out):
    prompts, random = Path(file).read_text("utf-8").splitlines(), np.random.default_rng(0)
    model = TransformerBridge.boot_transformers(name, device="cpu", dtype=getattr(torch, dtype))
    tokenizer, depth = AutoTokenizer.from_pretrained(name), model.cfg.n_layers
    hooks = ["blocks.0.hook_in", *(f"blocks.{block}.hook_out" for block in range(depth))]
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    texts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    lengths = np.array([len(ids) for ids in tokenizer(texts)["input_ids"]])
    unembedding = model.W_U[:, [tokenizer.encode(a)[0] for a in sorted(answers.split(","))]].float()

    def last_states(rows, edits=lambda batch: []):
        found = torch.empty(len(rows), depth + 1, model.cfg.d_model, dtype=getattr(torch, dtype))
        for batch in torch.from_numpy(lengths[rows].argsort()).split(BATCH):
            chosen = [texts[rows[i]] for i in batch]
            inputs = tokenizer(chosen, return_tensors="pt", padding=True, padding_side="left")
            with model.hooks(fwd_hooks=edits(batch)):
                cache = model.run_with_cache(
                    inputs["input_ids"],
                    attention_mask=inputs["attention_mask"],
                    names_filter=hooks,
                    stop_at_layer=depth,
                )[1]
            found[batch] = torch.stack([cache[hook][:, -1] for hook in hooks], dim=1)
        return found

    def odds(states):
        return (model.ln_final(states).float() @ unembedding).diff(dim=-1)[..., 0].numpy()

    states = last_states(np.arange(len(prompts)))
    read = np.stack([odds(layer) for layer in states.unbind(1)])
    y, strings = read[-1] > 0, np.array(prompts)
    splitter = StratifiedGroupKFold(5, shuffle=True, random_state=0)
    folds = list(splitter.split(y, y, np.arange(len(y))))
    targets = np.array([y, *(random.permutation(y) for _ in range(SHUFFLES))])
    probed, words = np.zeros((depth + 1, len(y), len(targets))), np.zeros(len(y))
    for train, test in folds:
        for layer in range(1, depth + 1):
            features = states[:, layer].float().numpy()
            ridge = RidgeCV(np.logspace(-3, 2, 11) * features.shape[1], alpha_per_target=True)
            probe = make_pipeline(StandardScaler(), ridge).fit(
                features[train], 1.0 * targets.T[train]
            )
            probed[layer, test] = probe.predict(features[test])
        tfidf = TfidfVectorizer(analyzer="char_wb", ngram_range=(3, 5), sublinear_tf=True)
        classifier = make_pipeline(tfidf, LogisticRegression(C=10, solver="liblinear"))
        words[test] = classifier.fit(strings[train], y[train]).decision_function(strings[test])
    drawn = random.multinomial(len(y), np.full(len(y), 1 / len(y)), 1000)
    weights = np.vstack([np.ones(len(y)), drawn]).astype(np.float32)
    curves = {"probe": probed[..., 0], "logit_lens": read, "tfidf": [words], "length": [lengths]}
    draws = {key: np.array([auc(s, y, folds, weights) for s in v]) for key, v in curves.items()}
    shuffled = [
        np.mean(
            [auc(*pair, folds, weights[:1]) for pair in zip(each.T[1:], targets[1:], strict=True)]
        )
        for each in probed
    ]

    started = time.perf_counter()
    sides = [[random.permutation(test[y[test] == side]) for side in (0, 1)] for _, test in folds]
    rows = np.ravel([p for each in sides for p in [*zip(*each, strict=False)][:PAIRS_IN_A_FOLD]])
    donors, flips = states[rows[np.arange(len(rows)) ^ 1]], []
    for layer, hook in enumerate(hooks):

        def edits(batch, layer=layer, hook=hook):
            def patch(stream, hook):
                return torch.cat([stream[:, :-1], donors[batch, layer, None]], dim=1)

            return [(hook, patch)]

        flips.append(float(np.mean((odds(last_states(rows, edits)[:, -1]) > 0) != y[rows])))
    result = {
        "auc": {key: each[:, 0].tolist() for key, each in draws.items()} | {"shuffled": shuffled},
        "interval": {
            k: np.nanquantile(v, (0.025, 0.975), axis=1).tolist() for k, v in draws.items()
        },
        "flip_rate": flips,
        "patching_seconds": time.perf_counter() - started,
    }
    Path(out).write_text(json.dumps(result, default=float))


if __name__ == "__main__":
    main(*sys.argv[1:])
