"""Accuracies from Chen et al., "Data-Free Learning of Student Networks", ICCV 2019."""

_VARIANT_NAMES = ("teacher", "labels", "real", "noise", "proxy", "dafl")

PUBLISHED_STEP_COUNT = 24_000  # of the student under DAFL on MNIST, in the authors' code
# By (experiment, bundled teacher). The paper trained its own teachers; its proxy dataset is USPS.
# Its CIFAR pair is ResNet-34 and ResNet-18, and the proxy of each CIFAR dataset is the other.
PUBLISHED_ACCURACIES = {
    ("comparison", teacher): dict(zip(_VARIANT_NAMES, accuracies, strict=True))
    for teacher, accuracies in {
        "mnist-paper": (0.9891, 0.9865, 0.9891, 0.8801, 0.9456, 0.9820),
        "mnist-hinton": (0.9839, 0.9811, 0.9839, 0.8758, 0.9399, 0.9791),
        "cifar10": (0.9558, 0.9392, 0.9434, 0.1489, 0.9065, 0.9222),
        "cifar100": (0.7784, 0.7653, 0.7687, 0.0144, 0.6988, 0.7447),
    }.items()
}
