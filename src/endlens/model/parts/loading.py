"""Loading a model and its tokenizer from the hub or a folder, with failures explained."""

import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import Mock, patch

import torch
import transformers
from huggingface_hub import model_info
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    LocalEntryNotFoundError,
    RevisionNotFoundError,
)
from safetensors import SafetensorError, safe_open
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.utils import cached_file, find_adapter_config_file, is_peft_available

from endlens.errors import EndlensError, InputError, MissingExtraError, ModelError, ResourceError

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_HUB_SECONDS = 10
_REFUSALS = {401, 403, 404}
_SPANNING_BLOCKS = ("hidden_size_per_layer_input", "num_kv_shared_layers")
"""Settings under which the first blocks' weights depend on how many blocks there are."""
_loading = threading.Lock()


def multiplies_bfloat16() -> bool:
    return bool(torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported())


def default_device() -> str:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return accelerator.type if accelerator else "cpu"


def default_dtype(device: str) -> torch.dtype:
    """bfloat16 where the hardware multiplies it natively. Never float16: states overflow it."""
    if device.startswith("cuda"):
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device == "cpu" and multiplies_bfloat16()
    return torch.bfloat16 if native else torch.float32


def load_pretrained(
    name: str,
    revision: str | None,
    dtype: str | torch.dtype | None,
    device: str | None,
    device_map: Any,
    trust_remote_code: bool,
    blocks: int | None,
) -> tuple[Any, Any, str | None]:
    """The model, its tokenizer and, if it is from the hub, its commit."""
    if device == "auto":
        device, device_map = None, device_map or "auto"
    device = _checked_device(device or default_device())
    if dtype is not None and dtype not in (*DTYPES, *DTYPES.values()):
        raise InputError(f"Unknown dtype {dtype!r}. Choose one of: {', '.join(DTYPES)}.")
    if is_folder := Path(name).is_dir():
        name = str(Path(name).resolve())  # a guard names its model, and is used from any folder
    files = {"revision": revision, "local_files_only": not (is_folder or _hub_answers(name))}
    source = {**files, "trust_remote_code": trust_remote_code}
    options = {"dtype": dtype or default_dtype(device), "device_map": device_map or device}
    try:
        config_file = cached_file(
            name, "config.json", **files, _raise_exceptions_for_missing_entries=False
        )
        adapter = find_adapter_config_file(name, **files)
        if adapter:
            return *_load_adapter(name, source, options), _commit_of(adapter)
        config = AutoConfig.from_pretrained(name, **source)
        if blocks is not None:
            _keep_first_blocks(config, blocks)
        network = _load_weights(name, config=config, **source, **options)
        return network, _load_tokenizer(name, source), _commit_of(config_file)
    except EndlensError:
        raise
    except (OSError, ValueError, SafetensorError) as error:
        raise _explained(name, error) from error


def _hub_answers(name: str) -> bool:
    """Asked once: transformers would retry each file that is not cached, for minutes in all."""
    try:
        model_info(name, timeout=_HUB_SECONDS)
    except Exception as error:
        # A refusal is worth asking again for its cause. A hub that is busy or down is not.
        return isinstance(error, HfHubHTTPError) and error.response.status_code in _REFUSALS
    return True


def _commit_of(cached: str | None) -> str | None:
    folder = Path(cached or ".").parent
    return folder.name if folder.parent.name == "snapshots" else None


@contextmanager
def _loading_quietly_into_memory(on_cpu: bool) -> Iterator[Mock]:
    """Changes the library's settings, and puts them back. Yields what opens safetensors files."""

    def read_into_memory(*args: Any, **kwargs: Any) -> Any:
        return safe_open(*args, **kwargs | {"backend": "pread"})

    logging = transformers.logging
    with _loading, ExitStack() as undo:
        # The library's own report would list every block that was left out on purpose.
        undo.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity_error()
        # Loading takes a moment and needs no bar. Downloads keep theirs.
        hook = logging.set_tqdm_hook(lambda bar, args, kw: bar(*args, **kw | {"disable": True}))
        undo.callback(logging.set_tqdm_hook, hook)
        if on_cpu:  # memory that other threads allocate can't be reused once the weights are packed
            undo.enter_context(patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"))
        # Mapped weights would change with their file. `disable_mmap` holds them all twice.
        yield undo.enter_context(
            patch("transformers.modeling_utils.safe_open", wraps=read_into_memory)
        )


def _load_weights(name: str, **options: Any) -> Any:
    # Its own look for an adapter does not heed `local_files_only`.
    lookup = {"local_files_only": options["local_files_only"]}
    with _loading_quietly_into_memory(options["device_map"] == "cpu") as opened:
        network, report = AutoModelForCausalLM.from_pretrained(
            name, output_loading_info=True, adapter_kwargs=lookup, **options
        )
    if missing := sorted(report["missing_keys"]):
        raise ModelError(
            f"{name} has no weights for {missing[0]} and {len(missing) - 1} more, which would be "
            "random. Use a whole causal language model."
        )
    if not opened.called:  # a pickled checkpoint, which is mapped too
        for tensor in (*network.parameters(), *network.buffers()):
            tensor.data = tensor.data.clone()
    return network


def _load_tokenizer(name: str, source: dict[str, Any]) -> Any:
    # mistral-common's tokenizer has no offsets and no template.
    return AutoTokenizer.from_pretrained(name, mistral_format=False, **source)


def _load_adapter(name: str, source: dict[str, Any], options: dict[str, Any]) -> tuple[Any, Any]:
    if not is_peft_available():
        raise MissingExtraError("A PEFT adapter", "peft")
    from peft import PeftConfig, PeftModel

    files = {key: source[key] for key in ("revision", "local_files_only")}
    config = PeftConfig.from_pretrained(name, **files)
    base_name, base_source = config.base_model_name_or_path, {**source, "revision": config.revision}
    base = _load_weights(str(base_name), **base_source, **options)
    network = PeftModel.from_pretrained(base, name, **files)
    base.config.name_or_path = name
    if transformers.utils.has_file(name, "tokenizer_config.json", **files):
        return network, _load_tokenizer(name, source)
    return network, _load_tokenizer(str(base_name), base_source)


def _keep_first_blocks(config: Any, blocks: int) -> None:
    text = config.get_text_config(decoder=True)
    if any(getattr(text, setting, None) for setting in _SPANNING_BLOCKS):
        return
    depth = text.num_hidden_layers
    for field, value in list(vars(text).items()):
        if isinstance(value, list) and len(value) == depth and "layer" in field:
            setattr(text, field, value[:blocks])
    text.num_hidden_layers = min(blocks, depth)


def _checked_device(device: str) -> str:
    try:
        torch.empty(0, device=device)
    except (AssertionError, ImportError, RuntimeError) as error:
        raise InputError(f"The device {device!r} is not available. Try 'cpu'.") from error
    return device


def _explained(name: str, error: BaseException) -> EndlensError:
    causes: list[BaseException] = [error]
    while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
        causes.append(cause)

    def caused_by(*kinds: type[BaseException]) -> bool:
        return any(isinstance(cause, kinds) for cause in causes)

    statuses = {c.response.status_code for c in causes if isinstance(c, HfHubHTTPError)}
    if caused_by(GatedRepoError):
        return ModelError(f"{name} is gated. Accept its terms on huggingface.co: hf auth login")
    if caused_by(RevisionNotFoundError):
        return ModelError(f"{name} has no such revision. Check it on huggingface.co.")
    if caused_by(HFValidationError) or statuses & _REFUSALS:
        return ModelError(
            f"The model {name} was not found: it is no folder here, and the hub has no such "
            "public model. Check the name, or for a private model run: hf auth login"
        )
    if caused_by(LocalEntryNotFoundError, ConnectionError):
        return ResourceError(
            f"The model {name} is not cached, and huggingface.co can't be reached. "
            "Connect to the network, or name a local folder."
        )
    if "trust_remote_code" in str(error):
        return ModelError(
            f"{name} needs its own code to run. If you trust it, pass --trust-remote-code "
            "(in Python, trust_remote_code=True)."
        )
    return ModelError(f"Can't load the model {name}: {str(error).strip().splitlines()[0]}")
