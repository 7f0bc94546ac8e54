"""A traced function as a flat dataflow graph. This is the only module that evaluates a jaxpr."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, primitives


@dataclasses.dataclass(eq=False)
class Value:
    """An array in a `Graph`. Values compare by identity."""

    is_key: bool  # Whether its dtype is a PRNG key's.
    producer: "Operation | None" = None  # None for an input or a constant.


@dataclasses.dataclass(eq=False)
class Operation:
    """One application of a JAX primitive."""

    equation: JaxprEqn
    inputs: list[Value]
    outputs: list[Value] = dataclasses.field(default_factory=list)

    @property
    def name(self) -> str:
        """The primitive's name."""
        return self.equation.primitive.name


# Receives an operation, one of its inputs and that input's array; returns the array to use.
InputHook = Callable[[Operation, Value, jax.Array], jax.Array]


class Graph:
    """The operations of a jaxpr, in execution order, with every `jax.jit` call inlined.

    Common subexpressions are merged, so a computation that is written twice has one `Value`.
    Loops and other higher-order primitives remain single operations.
    """

    def __init__(self, jaxpr: Jaxpr) -> None:
        self.operations: list[Operation] = []
        self._constant_arrays: dict[Value, jax.typing.ArrayLike] = {}
        self._constants: dict[Hashable, Value] = {}
        self._expressions: dict[Hashable, Operation] = {}
        self.inputs = [Value(_has_key_dtype(variable.aval)) for variable in jaxpr.invars]
        self.outputs = self._inline_jaxpr(jaxpr, self.inputs)

    def evaluate(self, arguments: Sequence[jax.Array], replace_input: InputHook) -> list[jax.Array]:
        """Returns the graph's outputs, passing each operation's inputs through `replace_input`."""
        arrays: dict[Value, Any] = dict(self._constant_arrays)
        arrays.update(zip(self.inputs, arguments, strict=True))
        for operation in self.operations:
            primitive = operation.equation.primitive
            parameters = primitive.get_bind_params(operation.equation.params)
            inputs = [replace_input(operation, value, arrays[value]) for value in operation.inputs]
            with operation.equation.ctx.manager:
                result = primitive.bind(*inputs, **parameters)
            results = result if primitive.multiple_results else [result]
            arrays.update(zip(operation.outputs, results, strict=True))
        # An output that is a literal would otherwise be a Python scalar.
        return [jnp.asarray(arrays[value]) for value in self.outputs]

    def _inline_jaxpr(self, jaxpr: Jaxpr, inputs: Sequence[Value]) -> list[Value]:
        """Adds the equations of `jaxpr` and its nested jits, and returns its outputs."""
        values = dict(zip(jaxpr.invars, inputs, strict=True))
        for variable, array in zip(jaxpr.constvars, jaxpr.consts, strict=True):
            values[variable] = self._add_constant(array, variable.aval)

        def get_value(atom: Var | Literal) -> Value:
            if isinstance(atom, Literal):
                return self._add_constant(atom.val, atom.aval)
            return values[atom]

        for equation in jaxpr.eqns:
            operands = list(map(get_value, equation.invars))
            if equation.primitive is primitives.jit_p:
                results = self._inline_jaxpr(equation.params["jaxpr"], operands)
            else:
                results = self._add_operation(equation, operands).outputs
            values.update(zip(equation.outvars, results, strict=True))
        return list(map(get_value, jaxpr.outvars))

    def _add_constant(self, array: jax.typing.ArrayLike, aval: jax.core.AbstractValue) -> Value:
        """Returns the graph's value for `array`. Equal host scalars share one value."""
        identity: Hashable = id(array)
        if not isinstance(array, jax.Array) and np.ndim(array) == 0:
            identity = (aval, np.asarray(array).tobytes())
        if identity not in self._constants:
            self._constants[identity] = Value(_has_key_dtype(aval))
            self._constant_arrays[self._constants[identity]] = array
        return self._constants[identity]

    def _add_operation(self, equation: JaxprEqn, inputs: list[Value]) -> Operation:
        """Adds `equation`, or returns an equal earlier operation if it has no side effects."""
        expression = (equation.primitive, tuple(inputs), tuple(sorted(equation.params.items())))
        if expression in self._expressions and not equation.effects:
            return self._expressions[expression]
        operation = Operation(equation, inputs)
        operation.outputs = [
            Value(_has_key_dtype(variable.aval), operation) for variable in equation.outvars
        ]
        self._expressions[expression] = operation
        self.operations.append(operation)
        return operation


def _has_key_dtype(aval: jax.core.AbstractValue) -> bool:
    return hasattr(aval, "dtype") and jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key)
