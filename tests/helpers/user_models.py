"""Models as users write them. Tests name these as FILE.py:FACTORY."""

import torch
from torch import nn
from torch.nn import functional

from dafl_core.models.architectures import LeNet5


class TutorialCnn(nn.Module):
    """Dropout, log-softmax, and a size written into `.view`."""

    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(1, 10, 5), nn.Conv2d(10, 20, 5)
        self.drop, self.fc1, self.fc2 = nn.Dropout(), nn.Linear(320, 50), nn.Linear(50, 10)

    def forward(self, x):
        x = functional.relu(functional.max_pool2d(self.conv1(x), 2))
        x = functional.relu(functional.max_pool2d(self.conv2(x), 2))
        x = self.drop(functional.relu(self.fc1(x.view(-1, 320))))
        return functional.log_softmax(self.fc2(x), dim=1)


def create_sequential_cnn(channel_count=3, class_count=10):
    return nn.Sequential(
        nn.Conv2d(channel_count, 8, 3, padding=1),
        nn.BatchNorm2d(8),
        nn.ReLU(inplace=True),
        nn.Conv2d(8, 16, 3, 2),
        nn.ReLU(inplace=True),
        nn.AdaptiveAvgPool2d(2),
        nn.Flatten(),
        nn.Linear(64, 32),
        nn.ReLU(inplace=True),
        nn.Linear(32, class_count),
    )


def create_four_channel_cnn():
    return create_sequential_cnn(4, 100)


def create_four_class_cnn():
    return create_sequential_cnn(3, 4)


def create_1000_class_cnn():
    return create_sequential_cnn(3, 1000)


def create_single_logit_cnn():
    return create_sequential_cnn(3, 1)


def create_single_probability_cnn():
    return create_sequential_cnn(3, 1).append(nn.Sigmoid())


def create_perceptron():
    return nn.Sequential(nn.Flatten(), nn.Linear(240, 32), nn.ReLU(), nn.Linear(32, 2))


def create_linear_classifier():
    return nn.Sequential(nn.Flatten(), nn.Linear(240, 10))


class SoftmaxOutput(LeNet5):
    def __init__(self):
        super().__init__(1, 10)

    def forward(self, x):
        return self.transform_logits(super().forward(x))

    def transform_logits(self, logits):
        return logits.softmax(dim=1)


class LogSoftmaxOutput(SoftmaxOutput):
    def transform_logits(self, logits):
        return logits.log_softmax(dim=1)


class TupleOutput(SoftmaxOutput):
    def transform_logits(self, logits):
        return logits.repeat(1, 3), logits


class DictOutput(SoftmaxOutput):
    def transform_logits(self, logits):
        return {"embedding": logits[:, :2], "logits": logits}


class PrefixedModel(nn.Module):
    """Its own keys start with `model.`."""

    def __init__(self):
        super().__init__()
        self.model = LeNet5(1, 10)

    def forward(self, x):
        return self.model(x)


def create_failing_model():
    raise ValueError("no such config")


class MaliciousPickle:
    """Unpickling this would create the file at `path`."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


def save_random_teacher(factory, path):
    torch.manual_seed(0)
    torch.save(factory().state_dict(), path)
    return {
        "teacher": str(path),
        "arch": f"{__file__}:{factory.__name__}",
        "mean": (0.5,),
        "std": (0.5,),
    }
