"""Loads models from the Hugging Face Hub or a directory onto the best available device."""

__lazy_modules__ = ["huggingface_hub", "huggingface_hub.constants", "huggingface_hub.errors"]

import errno
import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any, Literal

import huggingface_hub
import huggingface_hub.constants
import huggingface_hub.errors
import torch

from lightning_synth.errors import ModelError, SynthError, get_first_line
from lightning_synth.generation.devices import select_device
from lightning_synth.generation.protocol import Workspace

Precision = Literal["float32", "float16", "bfloat16"]

_PIPELINE_CONFIG, _MODEL_CONFIG = "model_index.json", "config.json"
_WEIGHT_NAMES, _WEIGHT_SUFFIXES = ("diffusion_pytorch_model", "model", "pytorch_model"), (".safetensors", ".bin")
_SAFETY_CHECKER = "safety_checker"


class Loader:
    """Loads each Hub model at the revision that the workspace has locked, and locks the revision on first use."""

    def __init__(
        self,
        workspace: Workspace,
        device: str | torch.device | None = None,
        dtype: Precision | torch.dtype | None = None,
    ) -> None:
        self.revisions, self.workspace = workspace.revisions, workspace
        self.device = select_device(device, workspace.world.device)
        self._requires_float32 = dtype in ("float32", torch.float32)
        dtype = dtype or ("float32" if self.device.type == "cpu" else "float16")
        self.dtype: torch.dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype

    @property
    def language_model_dtype(self) -> torch.dtype:
        """The dtype for language models, whose activations overflow float16."""
        is_native = self.device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        has_bfloat16 = is_native or self.device.type == "mps"
        return torch.bfloat16 if self.dtype == torch.float16 and has_bfloat16 else self.dtype

    def load(self, cls: Any, name: str, **options: Any) -> Any:
        """Return `cls.from_pretrained(name, **options)`, or raise a `ModelError` that gives the cause."""
        return self.call_with_revision(cls.from_pretrained, name, **options)

    def call_with_revision(
        self, fetch: Callable[..., Any], name: str, *, config_file: str = _MODEL_CONFIG, **options: Any
    ) -> Any:
        """Return `fetch(name, **options)`. A Hub model also gets `revision`, which is resolved from `config_file`."""
        with report_load_errors(name):
            if Path(name).is_dir():
                with disable_progress_bars():
                    return fetch(name, **options)
            if name not in self.revisions:
                self.revisions[name] = _fetch_file(name, config_file, "main").parents[config_file.count("/")].name
            return fetch(name, revision=self.revisions[name], **options)

    def read_json(self, name: str, file: str) -> Any:
        """Return the parsed content of one of a model's JSON files."""
        path = self.fetch_file(name, file)
        with report_load_errors(name):
            return json.loads(path.read_bytes())

    def fetch_file(self, name: str, file: str) -> Path:
        """Return the local path of one of a model's files, downloading it if necessary."""
        return self.call_with_revision(_fetch_file, name, config_file=file, file=file)

    def load_diffusers_model(self, cls: Any, name: str, **options: Any) -> Any:
        """Load a diffusers pipeline or model in this loader's dtype, from its fp16 files if that saves a download."""
        file_options = self._select_files(cls, name, options.get("subfolder"))
        return self.load(cls, name, **{"dtype": self.dtype, **file_options, **options})

    def download(self, cls: Any, name: str, **options: Any) -> None:
        """Put the files of a diffusers pipeline or model in the Hugging Face cache, without building it."""
        if Path(name).is_dir():
            return
        file_options = self._select_files(cls, name)
        if hasattr(cls, "download"):  # Only pipelines have this method.
            self.call_with_revision(cls.download, name, **file_options | options)
        else:
            self.call_with_revision(_download_weights, name, **file_options)

    def load_transformers_model(self, cls: Any, name: str, dtype: torch.dtype = torch.float32) -> Any:
        """Load a transformers model onto the device. Hub kernels are downloaded code, so they are disabled."""
        return self.register_model(self.load(cls, name, dtype=dtype, use_kernels=False)).eval()

    def register_model[M: torch.nn.Module](self, module: M) -> M:
        """Move `module` to the device, and add it to `Workspace.models`."""
        self.unregister_model(module)
        self.workspace.models.append(module)
        return module.to(self.device)

    def unregister_model(self, module: torch.nn.Module) -> None:
        """Remove `module` from `Workspace.models`, so that its memory can be freed."""
        self.workspace.models[:] = [other for other in self.workspace.models if other is not module]

    def _select_files(self, cls: Any, name: str, subfolder: str | None = None) -> dict[str, Any]:
        """Return the `config_file` and `variant` arguments. Weights that are already on disk take precedence."""
        is_pipeline = hasattr(cls, "download")
        config_file = _PIPELINE_CONFIG if is_pipeline or subfolder else _MODEL_CONFIG
        pattern = f"{subfolder}/*" if subfolder else "*/*" if is_pipeline else "*"

        def select_variant(name: str, revision: str | None = None) -> str | None:
            root = _fetch_file(name, config_file, revision).parent
            local_files = [path.relative_to(root).as_posix() for path in [*root.glob("*"), *root.glob("*/*")]]
            full, half = _find_weight_directories(local_files, pattern)
            if revision:
                # The safety checker is loaded on its own before the pipeline, so it follows the other components.
                cached_full, cached_half = _find_weight_directories(local_files, "*/*")
                only_full, only_half = cached_full - cached_half, cached_half - cached_full
                is_cached_in_float32 = only_full - {_SAFETY_CHECKER} and not only_half - {_SAFETY_CHECKER}
                if is_pipeline and is_cached_in_float32:
                    return None
                if not (full | half) - ({_SAFETY_CHECKER} if is_pipeline else set()):
                    hub_files = huggingface_hub.list_repo_files(name, revision=revision)
                    full, half = _find_weight_directories(hub_files, pattern)
                    # fp16 files are preferred on a CPU too, because it may be downloading for a GPU.
                    full = full if self._requires_float32 or is_cached_in_float32 else set()
            return "fp16" if half - full else None

        return {
            "config_file": config_file,
            "variant": self.call_with_revision(select_variant, name, config_file=config_file),
        }


def _fetch_file(name: str, file: str, revision: str | None = None) -> Path:
    return Path(huggingface_hub.hf_hub_download(name, file, revision=revision)) if revision else Path(name, file)


def _find_weight_directories(files: Iterable[str], pattern: str) -> tuple[set[str], set[str]]:
    """Return the directories of the files that match `pattern`: those with default weights, and those with fp16."""
    directories: dict[str, set[str]] = {"": set(), "fp16": set()}
    for path in map(PurePosixPath, files):
        stem, _, variant = path.stem.partition("-")[0].partition(".")  # Shards end in -00001-of-00002.
        is_weights = stem in _WEIGHT_NAMES and path.suffix in _WEIGHT_SUFFIXES and variant in directories
        if is_weights and PurePosixPath("/", path).match(f"/{pattern}"):
            directories[variant].add(str(path.parent))
    return directories[""], directories["fp16"]


def _download_weights(name: str, revision: str, variant: str | None) -> None:
    """Download the weights of a single diffusers model, which has no `download` method."""
    stem = ".".join(filter(None, [_WEIGHT_NAMES[0], variant]))
    for suffix in _WEIGHT_SUFFIXES:
        patterns = [f"{stem}{suffix}", f"{stem}-*{suffix}", f"{_WEIGHT_NAMES[0]}{suffix}.index*.json"]
        directory = Path(huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=patterns))
        if any(any(directory.glob(pattern)) for pattern in patterns[:2]):
            return
    raise FileNotFoundError(f"it has no {stem}{_WEIGHT_SUFFIXES[0]}")


@contextmanager
def report_load_errors(
    name: str, hint: str = "Check that it is a complete model of a supported type"
) -> Iterator[None]:
    """Replace any error from loading the model `name` with a one-line `ModelError` that has the cause and a remedy.

    Args:
        name: The model's Hub id or directory.
        hint: The remedy for an error whose cause is not recognized.
    """
    try:
        yield
    except SynthError:
        raise
    except Exception as error:  # The Hub client, safetensors and each model library raise their own types.
        # The libraries wrap errors in generic ones, so the innermost recognized error is the most specific.
        explanations = [_explain_load_error(cause) for cause in _iterate_causes(error)]
        fallback = f"{get_first_line(error).rstrip('.') or type(error).__name__}. {hint}"
        raise ModelError(
            f"Cannot load the model {name}: {next(filter(None, explanations[::-1]), fallback)}."
        ) from error


def _iterate_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)


def _explain_load_error(error: BaseException) -> str | None:
    """Return the cause and the remedy for `error`, or None if it is not recognized."""
    hub_errors, message = huggingface_hub.errors, " ".join(str(error).split()).rstrip(".")
    cache_directory = huggingface_hub.constants.HF_HUB_CACHE
    match error:
        case ImportError():
            return f"a package that it needs cannot be imported ({message}). Install or upgrade that package"
        case MemoryError() | torch.OutOfMemoryError():
            return "there is not enough memory. Close other programs, or use a smaller model or dtype"
        # The Xet downloader reports the operating system's errors only as text.
        case _ if any(os.strerror(code) in message for code in (errno.ENOSPC, errno.EDQUOT)):
            return f"the disk of {cache_directory} is full. Free some space, or set HF_HOME to another directory"
        case PermissionError():
            return f"{message}. Change those permissions, or set HF_HOME to a writable directory"
        case hub_errors.GatedRepoError():
            return (
                "its repository is gated. Request access on its page of the Hugging Face Hub, and then run "
                "`hf auth login`"
            )
        case hub_errors.RepositoryNotFoundError() | hub_errors.HFValidationError():
            return (
                "it is neither a directory nor a repository on the Hugging Face Hub. Check the name, and run "
                "`hf auth login` if the repository is private"
            )
        case hub_errors.RevisionNotFoundError():
            return "the Hub no longer has the revision that the pool's recipe.json locks. Use another `pool_dir`"
        case hub_errors.RemoteEntryNotFoundError():
            return f"its repository has no file {error.response.url.path.rpartition('/')[2]}. Check the model's type"
        case hub_errors.LocalEntryNotFoundError():
            return (
                f"it is not a directory, it is not in {cache_directory}, and the Hugging Face Hub is unavailable "
                f"({get_first_line(error.__cause__ or error).rstrip('.')}). Check the network and HF_HUB_OFFLINE, or "
                "fetch it on another machine with `lightning-synth download`"
            )
    return None


@contextmanager
def disable_progress_bars() -> Iterator[None]:
    from diffusers.utils import logging as diffusers_logging
    from transformers.utils import logging as transformers_logging

    enabled = [module for module in (diffusers_logging, transformers_logging) if module.is_progress_bar_enabled()]
    for module in enabled:
        module.disable_progress_bar()
    try:
        yield
    finally:
        for module in enabled:
            module.enable_progress_bar()
