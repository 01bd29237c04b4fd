from dafl_core.compression.structured_pruning import plan_pruning
from dafl_core.config.recipes import SearchConfig
from dafl_core.config.sources import NoiseSourceConfig
from dafl_core.search.constraints import SizeLimit, select_candidate
from dafl_core.search.frontier import search_frontier
from dafl_core.search.search_space import create_size_space
from dafl_core.search.sensitivity import measure_sensitivity
from dafl_core.search.timing import PrecisionProfile
from dafl_core.synthesis.image_pool import ImageOrigin, ImagePool, create_batch


def create_pool(images):
    pool = ImagePool(NoiseSourceConfig())
    pool.calibration.add_batch(create_batch(images, ImageOrigin.NOISE))
    return pool


def prune_channels(teacher, ratio, images=None, *, is_half=False):
    """With `images`, through the search."""
    plan = plan_pruning(teacher, ratio, limits_flops=is_half)
    if images is None:
        return plan.create_student()
    config = SearchConfig(allocates_widths=is_half)
    sensitivity = measure_sensitivity(teacher, create_pool(images), create_size_space(plan), config)
    points = search_frontier(sensitivity, {"float32": PrecisionProfile()}, config)
    frontier = select_candidate(points, SizeLimit(plan.max_costs), measure_ratio=None)
    return sensitivity.create_student(frontier.selected)
