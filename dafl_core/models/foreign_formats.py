"""Names a file or directory that is not a PyTorch model, with the way to convert it."""

import shlex
from pathlib import Path

from dafl_core.errors import DaflError

# Keras exports only a model that has been called.
_KERAS_EXPORT_COMMAND = (
    "model(keras.ops.zeros([size or 1 for size in model.input_shape])); "
    "model.export('model.onnx', format='onnx')"
)
_KERAS_COMMAND = "model = keras.saving.load_model({path!r}); " + _KERAS_EXPORT_COMMAND
_TF2ONNX_COMMAND = "python -m tf2onnx.convert {arguments} --output model.onnx"
# By the suffix of a file or a directory: formats whose remedy is to export the original model.
_FORMATS_BY_SUFFIX = {
    **dict.fromkeys((".mlmodel", ".mlpackage", ".mlmodelc"), "Core ML"),
    **dict.fromkeys((".engine", ".plan", ".trt"), "TensorRT"),
    **dict.fromkeys((".caffemodel", ".prototxt"), "Caffe"),
    **dict.fromkeys((".pdmodel", ".pdiparams", ".pdparams"), "PaddlePaddle"),
    ".xml": "OpenVINO IR",
    ".param": "ncnn",
    ".params": "MXNet",
    ".msgpack": "Flax",
    ".weights": "Darknet",
    ".gguf": "GGUF",
    ".ort": "ORT",
    ".pte": "ExecuTorch",
    ".mnn": "MNN",
    ".rknn": "RKNN",
}
_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif")


def reject_foreign_file(path: Path, header: bytes, member_names: list[str]) -> None:
    """For a file that is neither safetensors nor torch's. `member_names` are those of a zip."""
    name, suffix = path.name, path.suffix.lower()
    base_names = {Path(member).name for member in member_names}
    if header.startswith(b"\x89HDF") and name.lower().endswith(".weights.h5"):
        command = f"model.load_weights({name!r}); {_KERAS_EXPORT_COMMAND}"
        raise _create_conversion_error(name, "Keras", command)
    if header.startswith(b"\x89HDF") or "model.weights.h5" in base_names:
        raise _create_conversion_error(name, "Keras", _KERAS_COMMAND.format(path=name))
    if header[4:8] == b"TFL3":
        raise _create_tensorflow_error(name, "TensorFlow Lite", f"--tflite {shlex.quote(name)}")
    if name == "saved_model.pb" or "saved_model.pb" in base_names:
        raise _create_tensorflow_error(name, "TensorFlow SavedModel", "--saved-model DIRECTORY")
    if suffix == ".pb":
        arguments = f"--graphdef {shlex.quote(name)} --inputs INPUT:0 --outputs OUTPUT:0"
        raise _create_tensorflow_error(name, "TensorFlow GraphDef", arguments)
    if "archive_format" in base_names:
        command = f"torch.onnx.export(torch.export.load({name!r}), f='model.onnx')"
        raise _create_conversion_error(name, "torch.export", command)
    if header.startswith(b"\x93NUMPY") or any(base.endswith(".npy") for base in base_names):
        raise DaflError(
            t"{name} holds NumPy arrays, not a model. If they are labelled images, give the file "
            t"to --eval. If they are weights, load them into the model and run: "
            t"torch.save(model.state_dict(), 'weights.pt')"
        )
    if suffix in _IMAGE_SUFFIXES or _is_image_set(base_names):
        raise DaflError(
            t"{name} holds images, not a model. Give labelled images to --eval, and the model's "
            t"weights to --teacher."
        )
    _reject_by_suffix(path)
    if header.startswith(b"\x08") and header[2:3] in (b"\x12", b"\x3a"):  # ModelProto's field tags
        raise DaflError(t"{name} looks like an ONNX model. Rename it to end in .onnx.")


def reject_foreign_directory(path: Path) -> None:
    """Accepts only a directory that may hold a transformers or timm model."""
    name = path.resolve().name
    if (path / "saved_model.pb").is_file():
        arguments = f"--saved-model {shlex.quote(str(path))}"
        raise _create_tensorflow_error(name, "TensorFlow SavedModel", arguments)
    if (path / "model.weights.h5").is_file():
        raise _create_conversion_error(name, "Keras", _KERAS_COMMAND.format(path=str(path)))
    _reject_by_suffix(path)
    if not (path / "config.json").is_file():
        raise DaflError(
            t"--teacher: the directory {name} has no config.json, so it is not a transformers or "
            t"timm model. Name a weights file in it. If it holds labelled images, give it to "
            t"--eval."
        )


def _reject_by_suffix(path: Path) -> None:
    if format_name := _FORMATS_BY_SUFFIX.get(path.suffix.lower()):
        raise DaflError(
            t"{path.name} is a model in the {format_name} format, which cannot be read. Export "
            t"the original model to ONNX from the framework that trained it, and use that file."
        )


def _is_image_set(base_names: set[str]) -> bool:
    image_count = sum(name.lower().endswith(_IMAGE_SUFFIXES) for name in base_names)
    return 2 * image_count > len(base_names)


def _create_tensorflow_error(name: str, format_name: str, arguments: str) -> DaflError:
    return _create_conversion_error(name, format_name, _TF2ONNX_COMMAND.format(arguments=arguments))


def _create_conversion_error(name: str, format_name: str, command: str) -> DaflError:
    return DaflError(
        t"{name} is a model in the {format_name} format, which cannot be read. Convert it to "
        t"ONNX, and use model.onnx as the teacher: {command}"
    )
