import pytest
from hypothesis import settings

import endlens as el

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ENDLENS_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def smollm():
    return el.Model.load(SMOLLM, dtype="float32", device="cpu")


@pytest.fixture(scope="session")
def gpt2():
    return el.Model.load("openai-community/gpt2", dtype="float32", device="cpu")
