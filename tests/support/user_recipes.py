"""Config files whose loss calls a `scale` function, for the tests of the code fingerprint."""

import crossbeam

PRELUDE = """
import argparse, collections, dataclasses, enum, functools, logging, operator, re, threading, types
import jax, jax.numpy as jnp, numpy as np, pandas as pd, crossbeam
from flax import nnx
from support import toy_workloads

class Reward:
    def __init__(self, scale): self._scale = scale
    def __call__(self, x): return self._scale
    def score(self, x): return self._scale
"""
# Each source defines `scale`, a function that the loss calls. An edit replaces 11 with 12.
SOURCES = {
    "instance": "scale = Reward(11)",
    "bound_method": "scale = Reward(11).score",
    "regex": "pattern = re.compile('a{11}')\nscale = lambda x: len(pattern.pattern)",
    "set": "tokens = {'a', 'b11', 'c'}\nscale = lambda x: len(tokens)",
    "array": "table = np.arange(999.)\ntable[500] = 11\nscale = lambda x: table[500]",
    "list": "factors = [1, 11]\nscale = lambda x: factors[1]",
    "long_list": "FACTORS = [0] * 999 + [11]\nscale = lambda x: FACTORS[-1]",
    "long_list_of_arrays": "rows = [np.ones(2)] * 999 + [np.full(2, 11)]\nscale = lambda x: rows[-1]",
    "linen": "from flax import linen\nlayer = linen.Dense(11)\nscale = lambda x: layer.features",
    "relative_path": "name = './prompts11/a.txt'\nscale = lambda x: len(name)",
    "dict_of_text": "names = {'a': '11'}\nscale = lambda x: int(names['a'])",
    "jax_array": "table = jnp.array([11.])\nscale = lambda x: table[0]",
    "jax_key": "key = jax.random.key(11)\nscale = lambda x: jax.random.uniform(key)",
    "generator": "rng = np.random.default_rng(11)\nscale = lambda x: bool(rng)",
    "frame": "frame = pd.DataFrame({'a': ['x'], 'b': [11]})\nscale = lambda x: frame.b[0]",
    "namespace": "args = argparse.Namespace(a=11)\nscale = lambda x: args.a",
    "deque": "queue = collections.deque([11])\nscale = lambda x: queue[0]",
    "counter": "counts = collections.Counter(a=11)\nscale = lambda x: counts['a']",
    "itemgetter": "get = operator.itemgetter(11)\nscale = lambda x: get(range(20))",
    "enum": "class E(enum.Enum):\n A = 11\nscale = lambda x: E.A.value",
    "namedtuple": "P = collections.namedtuple('P', 'a')\np = P(11)\nscale = lambda x: p.a",
    "slots": "@dataclasses.dataclass(slots=True)\nclass S:\n a: int\ns = S(11)\nscale = lambda x: s.a",
    "private_class_attribute": "class C:\n _a = 11\nscale = lambda x: C._a",
    "object_with_a_lock": "r = Reward(11)\nr.lock = threading.Lock()\nscale = r.score",
    "cycle": "r = Reward(11)\nr.self = r\nscale = r",
    "module_weights": "net = toy_workloads.ToyMlp(nnx.Rngs(11))\nscale = lambda x: net.out.kernel[0, 0]",
    "initializer": "init = nnx.initializers.constant(11)\nscale = lambda x: init(None, ())",
    "jitted": "@jax.jit\ndef scale(x): return 11",
    "cached": "@functools.cache\ndef get(): return 11\nscale = lambda x: get()",
    "decorator": "def add(f):\n @functools.wraps(f)\n def g(x): return f(x) + 11\n return g\n"
    "@add\ndef scale(x): return 1",
    "custom_vjp": "@jax.custom_vjp\ndef scale(x): return x\n"
    "scale.defvjp(lambda x: (x, None),\n lambda _, g: (11 * g,))",
    "config": "other = crossbeam.Config(seed=11)\nscale = lambda x: other.seed",
    "globals": "a = 11\nscale = lambda x: globals()['a']",
}
WORKLOAD = """
class Custom(toy_workloads.RegressionWorkload):
    def loss(self, model, batch):
        return super().loss(model, batch)["loss"] + 0 * scale(1.0)

def get_config():
    return toy_workloads.make_toy_config(Custom, steps=0)
"""


def write_recipe(path, source, prefix=""):
    path.write_text(prefix + PRELUDE + source + WORKLOAD)
    return path


def load_config(directory, source):
    """Returns the config of a recipe in `directory` whose `scale` is defined by `source`."""
    return crossbeam.get_config(write_recipe(directory / "recipe.py", source))
