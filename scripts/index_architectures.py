"""Rebuilds the index that detects built-in, torchvision and timm architectures."""

import json
import warnings
from collections import defaultdict

import timm
import torch
from tqdm import tqdm

from dafl_core.models.architectures import (
    BUILT_IN_ARCHITECTURES,
    create_model,
    list_torchvision_architectures,
)
from dafl_core.models.checkpoints import strip_key_prefixes
from dafl_core.teachers.architecture_detection import (
    INDEX_PATH,
    compute_body_fingerprint,
    compute_fingerprint,
)


def main() -> None:
    names = [
        *BUILT_IN_ARCHITECTURES,
        *list_torchvision_architectures(),
        *(f"timm:{name}" for name in timm.list_models()),
    ]
    index = defaultdict(list)
    for name in tqdm(names):
        # torchvision's RegNets compute their widths with tensors, which need real storage.
        with (
            torch.device("cpu" if name.startswith("regnet") else "meta"),
            warnings.catch_warnings(action="ignore"),
        ):
            try:
                network = create_model(name, 1 if name in BUILT_IN_ARCHITECTURES else 3, 10)
            except (RuntimeError, TypeError, AssertionError) as error:
                tqdm.write(f"Skipping {name}: {error}")
                continue
        state_dict = strip_key_prefixes(network.state_dict())
        index[compute_fingerprint(state_dict)].append(name)
        if name in list_torchvision_architectures():
            # The same list, which also receives timm's architectures with these tensors.
            index[compute_body_fingerprint(state_dict)] = index[compute_fingerprint(state_dict)]
    INDEX_PATH.write_text(json.dumps(index, indent=0) + "\n")


if __name__ == "__main__":
    main()
