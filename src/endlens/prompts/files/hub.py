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
    page = f"https://huggingface.co/datasets/{repo}"
    try:
        return Path(hf_hub_download(repo, file, repo_type="dataset", revision=revision))
    except errors.GatedRepoError:
        cause = f"the data set is gated. Accept its terms at {page}, then run: hf auth login"
    except errors.RepositoryNotFoundError:
        cause = f"the Hub shows no data set {repo}. Check the name, or run: hf auth login"
    except (errors.RevisionNotFoundError, errors.RemoteEntryNotFoundError):
        cause = f"the data set has no such file or revision. Pick a file from {page}/tree/main"
    except errors.HFValidationError:
        cause = f"{repo!r} is not a data set's name. Check it."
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
    raise InputError(f"{address}: {cause}")
