"""A script is a model, the layouts to try it on, and actions with their options."""

import json
import random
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


def _salted_scripts():
    from hypothesis import strategies as st  # here, since the workers need none of it

    @st.composite
    def compose(draw):
        # Hypothesis favours the first of any choices, so each script gets them in an order of its own.
        order = random.Random(salt := draw(st.integers(0, 2**32)))

        def one_of(choices):
            return st.sampled_from(order.sample(choices, len(choices)))

        names = [name for name, each in ACTIONS.items() for _ in range(each.frequency)]
        actions = {
            name: {option: draw(one_of(values)) for option, values in ACTIONS[name].options.items()}
            for name in draw(st.lists(one_of(names), min_size=5, max_size=10, unique=True))
        }
        alone = any(ACTIONS[name].one_replica(**options) for name, options in actions.items())
        possible = [each for each in LAYOUTS if each.startswith("1x") or not alone]
        layouts = draw(st.lists(one_of(possible), min_size=2, max_size=2, unique=True))
        return salt, Script(draw(one_of(list(MODELS))), sorted(layouts), actions)

    return compose()


def draw_scripts(count, seed):
    """The same count and seed give the same scripts."""
    import hypothesis
    from hypothesis.internal.conjecture import providers

    drawn = {}

    # Hypothesis varies each example several times, and a run is too dear for near copies. So one is kept for each salt.
    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=10 * count + 100,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(_salted_scripts())
    def collect(salted):
        drawn.setdefault(*salted)

    # It would also mix in constants from whichever of our modules are imported, and keep them in the working folder.
    with tempfile.TemporaryDirectory() as folder, patch.object(providers, "_get_local_constants", providers.Constants):
        hypothesis.configuration.set_hypothesis_home_dir(folder)
        collect()
    assert len(drawn) >= count, f"Hypothesis has given only {len(drawn)} scripts."
    return list(drawn.values())[-count:]
