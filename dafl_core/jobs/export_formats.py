"""The content and the contract of each file that `export` writes."""

import json
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import safetensors.numpy
from safetensors import safe_open

from dafl_core import pipeline
from dafl_core.config.choices import INTERFACES
from dafl_core.config.options import Option
from dafl_core.config.run_config import OPTIONS
from dafl_core.data.preprocessing import resize_images
from dafl_core.errors import DaflError, Message
from dafl_core.onnx_graphs.contract import (
    Contract,
    describe_onnx_file,
    describe_scores,
    describe_values,
)
from dafl_core.onnx_graphs.original_file import list_checked_outputs
from dafl_core.pipeline.candidate_files import CandidateFileBuilder
from dafl_core.pipeline.model_files import get_model_bytes
from dafl_core.storage.arrays import Samples, encode_npz, read_optional_arrays
from dafl_core.storage.file_warnings import describe_missing_outputs
from dafl_core.storage.run import ModelFile, Run
from dafl_core.storage.schema import PT2_METADATA_FILE, SAFETENSORS_METADATA_KEY

_WEIGHT_FILES = {"student": ModelFile.STUDENT_WEIGHTS, "teacher": ModelFile.TEACHER_WEIGHTS}
_MIN_EXPORTED_SAMPLE_COUNT = 2000
_PT2_SNIPPET = """\
import json, torch

files = {{"{metadata_file}": ""}}
student = torch.export.load({path!r}, extra_files=files).module()
class_names = json.loads(files["{metadata_file}"])["class_names"]
scores = student(torch.rand(1, {shape}))  # {values}"""


@dataclass(frozen=True, kw_only=True)
class ExportOptions:
    """None is the run's own value, or the file's default interface."""

    model: str = "student"
    precision: str | None = None
    resolution: int | None = None
    interface: str | None = None
    runtime: str | None = None
    code_overrides: dict[str, Any] = field(default_factory=dict)  # as for `load_student`

    def __post_init__(self) -> None:
        for name in ("precision", "runtime"):
            OPTIONS[name].validate(name, getattr(self, name))
        for name, choices in (("model", tuple(_WEIGHT_FILES)), ("interface", INTERFACES)):
            Option(help="", choices=choices).validate(name, getattr(self, name))


@dataclass(frozen=True)
class FileContent:
    content: bytes
    contract: Contract | None = None
    interface: str | None = None
    warnings: list[Message] = field(default_factory=list)
    graph: bytes = b""  # of an ONNX file: from pixels to logits


def create_onnx_file(run: Run, options: ExportOptions) -> FileContent:
    """The file has run once in ONNX Runtime, with finite outputs."""
    run.check_has_student()
    builder = CandidateFileBuilder(run)
    spec = builder.get_spec(options.model, options.precision, options.resolution)
    graph = builder.build_graph(spec, options.runtime)
    interface = builder.get_interface(options.interface, **options.code_overrides)
    name, warnings = options.interface or interface.default_name, []
    content = builder.build_file(spec, name, graph)
    output_names = list_checked_outputs(content, run.metadata, name)
    if name == "original":
        if missing_names := [n for n in interface.list_output_names() if n not in output_names]:
            warnings.append(describe_missing_outputs(missing_names))
    elif run.config.has_onnx_teacher and not options.interface:
        warnings.append(
            Message(
                "This run has no copy of the teacher's ONNX file, so its export cannot replace "
                "that file: it takes pixels from 0 to 1, and returns logits."
            )
        )
    return FileContent(content, describe_onnx_file(content, interface, name), name, warnings, graph)


def create_pt2_file(run: Run, options: ExportOptions) -> FileContent:
    run.check_has_student()
    if options.model != "student":
        raise DaflError(t"--model: expected student for --torch; got {options.model!r}.")
    name, metadata = options.interface or "pixels", run.metadata
    scores = describe_scores(metadata, None)
    if name == "pixels":
        content = get_model_bytes(run, ModelFile.STUDENT_PT2)
    elif run.config.has_onnx_teacher:
        raise DaflError(
            "--interface: an ONNX teacher has no module whose interface --torch could take. "
            "Export the two files separately."
        )
    else:
        content, outputs = pipeline.export_original_pt2(run, **options.code_overrides)
        scores = Message(t"{describe_scores(metadata, outputs)}, in the teacher's form")
    image = _describe_input(metadata.input_shape, describe_values(metadata, name))
    return FileContent(content, Contract(image, scores), name)


def create_weights_file(run: Run, options: ExportOptions) -> FileContent:
    """The bare network does not resize its input, so a resized student's card states that size."""
    run.check_has_student()
    metadata, weights_file = run.metadata, _WEIGHT_FILES[options.model]
    content = run.read_model_file(weights_file)
    shape = (metadata.input_shape[0], *run.get_stored_spec(options.model).resolution)
    values = describe_values(metadata, "original")
    if shape != metadata.input_shape:
        (height, width), (new_height, new_width) = metadata.input_shape[1:], shape[1:]
        note = Message(t"resize each {height}×{width} image to {new_height}×{new_width} (bilinear)")
        values = Message(t"{values}; {note}")
        with (
            run.report_corruption(weights_file),
            safe_open(run.get_model_path(weights_file), "numpy") as file,
        ):
            card = json.loads(file.metadata()[SAFETENSORS_METADATA_KEY])
        card |= {"network_input_shape": shape, "network_input_note": note}
        header = {SAFETENSORS_METADATA_KEY: json.dumps(card)}
        content = safetensors.numpy.save(safetensors.numpy.load(content), header)
    image = _describe_input(shape, values)
    return FileContent(content, Contract(image, Message("what the bare network returns")))


def create_samples_file(run: Run, _options: ExportOptions) -> FileContent:
    """Too few images are each repeated equally often."""
    if run.config.requested_recipe.source.requires_images:
        raise DaflError(
            t"--samples: --recipe {run.config.recipe} trains on the real images of --data, which "
            t"are never exported."
        )
    samples = read_optional_arrays(run, Samples)
    if samples is None:
        raise DaflError(t"Run {run.id} did not complete, so it has no samples. Continue it.")
    repeat_count = -(-_MIN_EXPORTED_SAMPLE_COUNT // len(samples.labels))
    images = resize_images(samples.images, *run.metadata.input_shape[1:])
    images = np.tile(images.transpose(0, 2, 3, 1), (repeat_count, 1, 1, 1))
    images = images[..., 0] if images.shape[3] == 1 else images
    labels = np.tile(samples.labels, repeat_count)
    return FileContent(encode_npz({"images": images, "labels": labels}))


def format_pt2_snippet(run: Run, path: str, interface_name: str = "pixels") -> str:
    """Python code that loads the student from `path`."""
    return _PT2_SNIPPET.format(
        path=path,
        shape=_format_shape(run.metadata.input_shape),
        metadata_file=PT2_METADATA_FILE,
        values=describe_values(run.metadata, interface_name),
    )


def _describe_input(shape: tuple[int, ...], values: Message) -> Message:
    port = f"float32 [N, {_format_shape(shape)}]"
    return Message(t"{port}: {values}")


def _format_shape(shape: tuple[int, ...]) -> str:
    return ", ".join(map(str, shape))


FILE_CREATORS = {
    "onnx": create_onnx_file,
    "torch": create_pt2_file,
    "safetensors": create_weights_file,
    "samples": create_samples_file,
}
