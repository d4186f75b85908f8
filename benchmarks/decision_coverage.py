"""Do decision_gap's intervals cover the truth, and does it keep quiet when there is no signal?

States are Gaussian noise that carries over from layer to layer, plus a planted signal: one
direction for each class that the head ignores, and later one that it reads. The true curve is the
mean over all data sets, which for no signal is 0.5. Patches flip at a planted rate.
"""

import argparse
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import endlens as el
from endlens import stats

TINY = Path(__file__).parent.parent / "tests" / "artifacts" / "v1" / "model"
DEPTH, WIDTH = 8, 96
NOTHING = [0] * 9
STEP = [0, 0, 0, 4, 4, 4, 4, 4, 4], [0, 0, 0, 0, 0, 0, 4, 4, 4]
RAMP = [0, 0.7, 1.4, 2.1, 2.8, 3.5, 3.5, 3.5, 3.5], [0, 0, 0, 0.4, 0.9, 1.5, 2.1, 2.7, 3.3]
FLIP_RATES = np.array([0, 0, 0.1, 0.3, 0.6, 0.85, 0.93, 0.98, 1])


@dataclass
class Case:
    prompts: int
    hidden: list[float]
    shown: list[float]
    classes: int = 2
    group: int = 1
    named: bool = True


CASES = {
    "no signal, 20 prompts": Case(20, NOTHING, NOTHING),
    "no signal, 200": Case(200, NOTHING, NOTHING),
    "no signal, 200, learned read-out": Case(200, NOTHING, NOTHING, named=False),
    "no signal, 40 groups of 5": Case(200, NOTHING, NOTHING, group=5),
    "no signal, 200, 4 classes": Case(200, NOTHING, NOTHING, classes=4),
    "a step, 100": Case(100, *STEP),
    "a ramp, 60": Case(60, *RAMP),
    "a ramp, 200": Case(200, *RAMP),
    "a ramp, 40 groups of 5": Case(200, *RAMP, group=5),
    "a ramp, 200, 4 classes": Case(200, *RAMP, classes=4),
}


def planted_model():
    """Its head reads token i off dimension i, for the first four."""
    config = AutoConfig.from_pretrained(TINY, num_hidden_layers=DEPTH, hidden_size=WIDTH)
    torch.manual_seed(0)
    network = AutoModelForCausalLM.from_config(config).eval()
    network.lm_head.weight.data[:4] = 2 * torch.eye(4, WIDTH)
    return el.Model(network, AutoTokenizer.from_pretrained(TINY))


def one_data_set(model, trace, case, seed):
    random = np.random.default_rng(seed)
    groups = np.arange(case.prompts) // case.group
    labels = random.permutation(groups.max() + 1)[groups] % case.classes
    noise = random.normal(size=(case.prompts, DEPTH + 1, WIDTH))
    if case.group > 1:
        noise = (noise + random.normal(size=noise.shape)[groups]) / 2**0.5
    for layer in range(1, DEPTH + 1):
        noise[:, layer] = 0.8 * noise[:, layer - 1] + 0.6 * noise[:, layer]
    rows = np.arange(case.prompts)
    noise[rows, :, 10 + labels] += np.array(case.hidden) / 2**0.5
    noise[rows, :, labels] += np.array(case.shown) / 2**0.5

    def patcher(chosen, donors):
        flips = torch.tensor(random.random((len(chosen), 1)) < FLIP_RATES)[..., None]
        return torch.where(flips, chosen.endpoints[donors, None], chosen.endpoints[:, None])

    return el.decision_gap(
        model,
        replace(trace, states=torch.tensor(noise).float()),
        labels == 1 if case.classes == 2 else labels,
        groups=groups,
        readout={i: i for i in range(case.classes)} if case.named else None,
        lenses=[],
        seed=seed,
        patcher=patcher,
    )


def measure(model, case, count):
    trace = model.trace([f"{i * 7919 % 1009}" for i in range(case.prompts)])
    found = [one_data_set(model, trace, case, seed) for seed in range(count)]
    is_null, said, truth = case.hidden == NOTHING, {}, {}
    for reader in ("probe", "logit_lens"):
        truth[reader] = np.mean([each.auc[reader] for each in found], axis=0)
        truth[reader][: DEPTH + 1 if is_null else 0] = 0.5
        bands = [each.auc_interval[reader] for each in found]
        said[reader] = [(b.low <= truth[reader]) & (truth[reader] <= b.high) for b in bands]

    def covering(estimates, value):
        given = [each for each in estimates if each is not None and each.low is not None]
        return [each.low <= value <= (np.inf if each.high is None else each.high) for each in given]

    lead = (truth["probe"] - truth["logit_lens"]).mean()
    said["mean difference"] = covering([f.mean_difference["logit_lens"] for f in found], lead)
    if is_null:
        chance = [(each.auc_interval["shuffled"], np.array(each.auc["probe"])) for each in found]
        said["within the shuffled band"] = [(b.low <= auc) & (auc <= b.high) for b, auc in chance]
        layers = [(f.recoverable_layer, f.readable_layer, f.decided_layer) for f in found]
        said["any layer reported"] = [each != (None,) * 3 for each in layers]
    else:
        first = {
            k: stats.first_staying(v, 0.9) for k, v in {**truth, "decided": FLIP_RATES}.items()
        }
        for name, layer in first.items():
            said[f"layer of {name}"] = covering([f.layers.get(name) for f in found], layer)
        gap = first["logit_lens"] - first["probe"]
        said["gap"] = covering([each.gaps["logit_lens"] for each in found], gap)
    return ", ".join(f"{name} {np.mean(hits):.1%}" for name, hits in said.items())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-sets", type=int, default=200)
    parser.add_argument("--only", default="", help="part of a case's name")
    arguments, model = parser.parse_args(), planted_model()
    for name, case in CASES.items():
        if arguments.only in name:
            print(f"{name}: {measure(model, case, arguments.data_sets)}", flush=True)


if __name__ == "__main__":
    main()
