import pytest
import torch

from dafl_core.synthesis.image_pool import ImageOrigin, ImageSplit, convert_to_uint8, create_batch
from tests.helpers.photographs import save_photograph_teacher
from tests.helpers.training import build_setup, distill_in_process


@pytest.mark.parametrize("capacity", [4, 7, 12])
def test_split_keeps_only_the_newest_images_with_their_origins(capacity):
    split, expected = ImageSplit(capacity), list(range(10))[-capacity:]
    for value in range(10):
        split.add_batch(create_batch(torch.full((1, 1, 2, 2), value / 255), ImageOrigin(value % 4)))
    rng_state = torch.get_rng_state()
    assert sorted(split.sample_for_display(99).images[:, 0, 0, 0]) == expected
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert list(split.get_newest_images(3).images[:, 0, 0, 0]) == [7, 8, 9]
    assert list(split.get_newest_images(99).images[:, 0, 0, 0]) == expected
    batch = split.sample_batch(50)
    assert torch.equal(convert_to_uint8(batch.images[:, 0, 0, 0]) % 4, batch.origins)


def test_batch_has_replayed_images_and_then_new_ones():
    source = build_setup().source
    source.update_generator()
    source.fill_batch(20)
    origins = source.pool.sample_batch(20).origins.tolist()
    assert origins == [ImageOrigin.SYNTHESIZED] * 13 + [ImageOrigin.PROCEDURAL] * 7
    assert set(source.pool.sample_batch(20).origins.tolist()) == {ImageOrigin.SYNTHESIZED}


def test_no_held_out_image_is_a_training_image(tmp_path):
    pool = distill_in_process(**save_photograph_teacher(tmp_path), steps=2).source.pool
    held_out, training = (s.select_images(999).flatten(1) for s in (pool.held_out, pool.training))
    assert torch.cdist(held_out, training).min() > 1
    assert pool.calibration.count_images(ImageOrigin.SYNTHESIZED) == len(pool.calibration) == 16
