"""A script is a model, the layouts to try it on, and actions with their options."""

import json
import tempfile
from collections.abc import Callable
from typing import NamedTuple
from unittest.mock import patch

from .models import MODELS

# Replicas x shards. The cheaper layouts, and those that shard, are drawn more often.
LAYOUTS = ("1x2", "1x2", "1x2", "2x1", "2x1", "2x1", "1x3", "1x3", "1x1", "1x1", "2x2")


class Action(NamedTuple):
    apply: Callable
    options: dict[str, tuple]
    one_replica: Callable[..., bool]
    frequency: int


ACTIONS: dict[str, Action] = {}


def action(one_replica=lambda **options: False, frequency=1, **options):
    """Registers `function(run, **options)`. Each option is drawn from the values that are given for it here.

    `one_replica` tells from the options whether the action clips or reads gradients, which no replica has whole.
    """

    def register(function):
        values = {name: tuple(each) for name, each in options.items()}
        ACTIONS[function.__name__] = Action(function, values, one_replica, frequency)
        return function

    return register


class Script(NamedTuple):
    model: str
    layouts: list[str]
    actions: dict[str, dict]

    def __str__(self):
        return json.dumps(self._asdict())

    def features(self):
        """The names under which the benchmark counts what it has drawn."""
        yield from (f"model {self.model}", *(f"layout {each}" for each in self.layouts))
        for name, options in self.actions.items():
            yield from (name, *(f"{name} {option}={value}" for option, value in options.items()))


def scripts():
    from hypothesis import strategies as st  # here, since the workers need none of it

    @st.composite
    def compose(draw):
        names = [name for name, each in ACTIONS.items() for _ in range(each.frequency)]
        chosen = draw(st.lists(st.sampled_from(names), min_size=5, max_size=10, unique=True))
        actions = {
            name: {option: draw(st.sampled_from(values)) for option, values in ACTIONS[name].options.items()}
            for name in chosen
        }
        alone = any(ACTIONS[name].one_replica(**options) for name, options in actions.items())
        possible = [each for each in LAYOUTS if each.startswith("1x") or not alone]
        layouts = draw(st.lists(st.sampled_from(possible), min_size=2, max_size=2, unique=True))
        return Script(draw(st.sampled_from(list(MODELS))), sorted(layouts), actions)

    return compose()


def draw_scripts(count, seed):
    """So many scripts, no two with the same actions. The same seed gives the same ones."""
    import hypothesis
    from hypothesis.internal.conjecture import providers

    drawn = {}

    # Hypothesis starts with the plainest examples, and varies each a few times. So draw more, and take the last.
    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=8 * count + 50,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(scripts())
    def collect(script):
        drawn.setdefault(frozenset(script.actions), script)

    # It would also mix in constants from whichever of our modules are imported, and keep them in the working folder.
    with tempfile.TemporaryDirectory() as folder, patch.object(providers, "_get_local_constants", providers.Constants):
        hypothesis.configuration.set_hypothesis_home_dir(folder)
        collect()
    assert len(drawn) >= count
    return list(drawn.values())[-count:]
