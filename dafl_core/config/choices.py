"""Values of the options that the engine also reads."""

PRECISIONS = ("float32", "int8")
RUNTIME_NAMES = {
    "onnxruntime": "ONNX Runtime",
    "openvino": "OpenVINO",
    "opencv": "OpenCV",
    "tensorrt": "TensorRT",
}
RUNTIMES = tuple(RUNTIME_NAMES)
INTERFACES = ("original", "pixels")
TEACHER_STUDENT = "teacher"  # the --student that is the unchanged teacher
