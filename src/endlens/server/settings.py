"""What an operator chooses. The command reads its defaults here, so this imports nothing heavy."""

from dataclasses import dataclass, field
from urllib.parse import urlsplit

from endlens.errors import InputError

LOCAL_QUEUE, UPSTREAM_QUEUE = 64, 256
_UNJUDGED_BYTES = 1 << 25


@dataclass(frozen=True)
class Settings:
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = field(default=None, repr=False)
    metrics_key: str | None = field(default=None, repr=False)
    upstream: str | None = None
    upstream_key: str | None = field(default=None, repr=False)
    upstream_timeout: float = 300
    max_body_bytes: int = 1 << 20
    max_prompt_tokens: int = 8192
    max_reply_tokens: int = 4096
    max_queue: int | None = None
    max_generating: int = 32
    drain_seconds: int = 30
    monitor: bool = False
    log_text: bool = False
    show_scores: bool = False
    refusal: str = ""

    def __post_init__(self) -> None:
        for key in filter(None, (self.api_key, self.metrics_key, self.upstream_key)):
            if not all("!" <= character <= "~" for character in key):
                raise InputError("An API key must be printable ASCII, with no spaces.")
        if self.upstream is not None and not _is_plain_url(self.upstream):
            raise InputError(
                "--upstream takes a URL such as http://127.0.0.1:8001, with no password or query. "
                "Give the engine's key with --upstream-key."
            )

    @property
    def largest_body(self) -> int:
        """A trial passes on what it can't judge, images too."""
        return max(self.max_body_bytes, _UNJUDGED_BYTES if self.monitor and self.upstream else 0)

    @property
    def queue_depth(self) -> int:
        """How many requests may be in progress. An engine batches, so it can take more."""
        return self.max_queue or (UPSTREAM_QUEUE if self.upstream else LOCAL_QUEUE)


def _is_plain_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        has_address = bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
    return has_address and parts.scheme in ("http", "https") and not set(url) & set("@?# \t\r\n")
