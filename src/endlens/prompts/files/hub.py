"""One file of a Hugging Face data set, through the Hub's own client and cache."""

import re
from pathlib import Path
from urllib.parse import unquote

from endlens.errors import InputError, ResourceError

ADDRESS = re.compile(
    r"hf://datasets/(?P<repo>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/(?:convert|pr)/[^/]+|[^/]+))?/(?P<file>.*[^/])"
)


def download(address: str) -> Path:
    parts = ADDRESS.fullmatch(address)
    if not parts:
        raise InputError(
            f"{address} does not name one file of a data set. "
            "Write hf://datasets/OWNER/NAME/PATH/TO/FILE."
        )
    from huggingface_hub import errors, hf_hub_download

    repo, file = parts["repo"], parts["file"]
    revision = unquote(parts["revision"]) if parts["revision"] else None
    try:
        return Path(hf_hub_download(repo, file, repo_type="dataset", revision=revision))
    except errors.GatedRepoError as error:
        raise InputError(
            f"{address}: the data set is gated. Accept its terms at "
            f"https://huggingface.co/datasets/{repo}, then run: hf auth login"
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise InputError(
            f"{address}: the Hub shows no data set {repo}. "
            "Check the name or, if it is private, run: hf auth login"
        ) from error
    except (errors.RevisionNotFoundError, errors.RemoteEntryNotFoundError) as error:
        raise InputError(
            f"{address}: the data set has no such file or revision. "
            f"Pick a file from https://huggingface.co/datasets/{repo}/tree/main"
        ) from error
    except errors.HFValidationError as error:
        raise InputError(f"{address}: {repo!r} is not a data set's name. Check it.") from error
    except errors.LocalEntryNotFoundError as error:
        raise ResourceError(
            f"{address}: the Hub can't be reached and the file is not cached. "
            "Check the network and HF_HUB_OFFLINE, or give the path of a local copy."
        ) from error
    except Exception as error:  # The client's transport errors share no base class.
        raise ResourceError(
            f"{address}: the download failed ({type(error).__name__}). Check the network, "
            "and that HF_HOME is writable and has space, or give the path of a local copy."
        ) from error
