"""The presets of the Distil page. Budgets are in steps, so results do not depend on the machine."""

from dataclasses import replace

from dafl_core.config.run_config import RunConfig

# Under `dafl` the three losses alone determine the images, so these presets show each one's effect.
# In a longer run at β = 0, the generator may drift through enough classes to teach a good student.
DEFAULT_PRESET = RunConfig(recipe="dafl", steps=700)
PRESETS = {
    "paper": DEFAULT_PRESET,
    "collapse": replace(DEFAULT_PRESET, beta=0.0),
    "no_onehot": replace(DEFAULT_PRESET, onehot=0.0),
    "best": RunConfig(recipe="fast", steps=800),
}
# Long enough to move a weight, talk about it and move it back.
STEERING_PRESET = replace(DEFAULT_PRESET, steps=8000)
