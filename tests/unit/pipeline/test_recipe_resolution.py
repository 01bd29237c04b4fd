"""The recipe that a config resolves to, and the one that a continued run takes."""

import copy
import json
from dataclasses import replace

import pytest

import dafl_core
from dafl_core.config.recipes import ABLATION_OVERRIDES, RECIPES
from dafl_core.config.run_config import RunConfig
from dafl_core.pipeline.recipe_resolution import (
    StudentProfile,
    TeacherProfile,
    continue_recipe,
    encode_recipe,
    resolve_recipe,
)

HALF = StudentProfile(init="inherit", is_from_scratch=False, is_width_ratio=True, is_half=True)


def resolve(side=32, layer_count=20, prefers_scenes=True, student=HALF, **options):
    teacher = TeacherProfile(
        input_shape=(3, side, side),
        layer_count=layer_count,
        has_batch_norm=True,
        prefers_scenes=lambda: prefers_scenes,
        get_crop_shape=lambda: (3, min(side, 128), min(side, 128)),
    )
    return resolve_recipe(RunConfig(**options), teacher, student)


def get_kind(recipe):
    return encode_recipe(recipe)["source"]["kind"]


def store_recipe(recipe):
    return json.loads(json.dumps(encode_recipe(recipe)))


@pytest.mark.parametrize(
    ("teacher", "kind", "relative_rate", "allocates_widths"),
    [
        ({"layer_count": 9}, "guided_procedural", None, False),
        ({"layer_count": 10}, "pyramid", 0.7, True),
        ({"prefers_scenes": False}, "guided_procedural", 0.7, True),
        ({"side": 65, "layer_count": 2, "prefers_scenes": False}, "pyramid", 0.3, True),
    ],
)
def test_teacher_selects_the_recipe(teacher, kind, relative_rate, allocates_widths):
    recipe = resolve(**teacher)
    assert (get_kind(recipe), recipe.search.allocates_widths) == (kind, allocates_widths)
    assert recipe.optimizer.relative_learning_rate == relative_rate


@pytest.mark.parametrize("init", ["scratch", "continued"])
def test_student_from_scratch_has_one_temperature_however_it_began(init):
    student = replace(HALF, init=init, is_from_scratch=True)
    recipe = resolve(student=student)
    assert (recipe.trainer.temperature, recipe.trainer.updates_batch_norm) == (12, True)
    assert (recipe.search.is_enabled, recipe.optimizer.relative_learning_rate) == (False, None)
    assert resolve(student=student, temperature=2).trainer.temperature == 2


def test_every_override_names_a_field():
    recipes = [*RECIPES.values(), resolve()]
    names = {
        name for recipe in recipes for config in vars(recipe).values() for name in vars(config)
    }
    overrides = RunConfig(without=tuple(ABLATION_OVERRIDES), match="fsp").recipe_overrides
    assert overrides.keys() - names == {"source"}


@pytest.mark.parametrize("name", RECIPES)
def test_stored_recipe_round_trips(name):
    recipe = resolve(224, recipe=name, data="x" if RECIPES[name].source.requires_images else None)
    assert continue_recipe(store_recipe(recipe), recipe, recipe) == recipe


def test_continued_run_keeps_the_stored_source_unless_it_names_another_recipe():
    stored, today = store_recipe(resolve(prefers_scenes=False)), resolve()
    assert get_kind(continue_recipe(stored, today, today)) == "guided_procedural"
    assert get_kind(continue_recipe(stored, today, resolve(recipe="noise"))) == "noise"
    with pytest.raises(dafl_core.DaflError, match="recipe cannot be read"):
        continue_recipe(stored | {"trainer": {"temperature": "high"}}, today, today)


def test_continue_uses_the_stored_values_and_the_given_options(store):
    (summary,) = dafl_core.sweep(steps=1, eval="none")
    run = store.open_run(summary.run)
    recipe = run.profile.recipe
    recipe["source"]["generator_learning_rate"] = 0.123  # as if its default had changed since
    run.set_profile(copy.replace(run.profile, recipe=recipe))
    continued = store.open_run(dafl_core.resume(summary, steps=1, temperature=7).run).profile.recipe
    assert continued["source"] == recipe["source"]
    assert (continued["trainer"]["temperature"], continued["trainer"]["init"]) == (7, "continued")
