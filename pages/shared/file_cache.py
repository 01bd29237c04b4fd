"""The files of `dafl export`, cached, as creating one can quantize a model or import torch."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import replace
from dataclasses import dataclass, field

import streamlit as st

from dafl_core.errors import DaflError, Message, describe_os_error, summarize_exception
from dafl_core.jobs.export_formats import FILE_CREATORS, ExportOptions, FileContent
from dafl_core.onnx_graphs.contract import Contract, format_onnx_snippet
from dafl_core.pipeline.model_files import get_interface
from dafl_core.storage.run import Run

_MAX_DESCRIPTION_COUNT = 256
# Enough for one run's three downloads. Each may take hundreds of megabytes.
_MAX_CONTENT_COUNT, _CONTENT_TTL_SECONDS = 3, 600


def _get_run_key(run: Run) -> tuple[str, str]:
    """An ended run's models never change, but its directory can be used again."""
    return str(run.directory), run.created.isoformat()


_cache_description = st.cache_resource(
    max_entries=_MAX_DESCRIPTION_COUNT, show_spinner=False, hash_funcs={Run: _get_run_key}
)


@contextmanager
def convert_file_errors() -> Iterator[None]:
    """Raises a DaflError for any failure to build or run a file, such as from a damaged graph."""
    try:
        yield
    except DaflError:
        raise
    except OSError as error:
        raise DaflError(describe_os_error(error)) from error
    except Exception as error:  # onnx's and protobuf's exception classes have no common base class
        raise DaflError(
            t"The file cannot be created from this run's models: {summarize_exception(error)}."
        ) from error


@dataclass(frozen=True, kw_only=True)
class FileDescription:
    """With an `error`, there is no file."""

    error: Message | None = None
    contract: Contract | None = None
    warnings: list[Message] = field(default_factory=list)


@st.cache_resource(
    max_entries=_MAX_CONTENT_COUNT,
    ttl=_CONTENT_TTL_SECONDS,
    show_spinner=False,
    hash_funcs={Run: _get_run_key},
)
def get_file(run: Run, format_name: str, options: ExportOptions) -> FileContent:
    """`format_name` is a key of FILE_CREATORS."""
    with convert_file_errors():
        return replace(FILE_CREATORS[format_name](run, options), graph=b"")


@_cache_description
def describe_file(run: Run, format_name: str, options: ExportOptions) -> FileDescription:
    """Creates the file, so that an error is known before its download is offered."""
    try:
        file = get_file(run, format_name, options)
    except DaflError as error:
        return FileDescription(error=error.message)
    return FileDescription(contract=file.contract, warnings=file.warnings)


@_cache_description
def get_default_interface(run: Run) -> str:
    with convert_file_errors():
        return get_interface(run).default_name


@_cache_description
def get_onnx_snippet(run: Run, interface_name: str, path: str) -> str:
    interface = get_interface(run, is_required=interface_name == "original")
    return format_onnx_snippet(interface, interface_name, path)


def clear_descriptions() -> None:
    """For a retry, after the user has restored a file or freed disk space."""
    describe_file.clear()
    get_default_interface.clear()
