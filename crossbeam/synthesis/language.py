"""The interface of a synthesis domain, and the expressions and tasks that are built from it.

The reprs of `Operation`, `Value` and `Task` are hashed into a run's data fingerprint, so their
class and field names are part of the run format.
"""

import ast
import json
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

type Result = Any  # An expression's value on one example, of one of the language's types.
Results = tuple[Result, ...]  # One result for each example of a task.


class Operation(NamedTuple):
    """A function of the language.

    Attributes:
        name: The name under which it is printed. Operations of different arities may share one.
        takes: The type of each argument.
        function: Computes the result on one example, or raises ValueError if there is none.
    """

    name: str
    takes: tuple[type, ...]
    function: Callable[..., Result]

    def __repr__(self) -> str:
        """Returns only the name, since the function's address differs between processes."""
        return self.name


class Value(NamedTuple):
    """An expression and its results: an input variable, a constant, or an applied operation.

    Attributes:
        results: The expression's result on each example.
        weight: The expression's size, which is its node count in a search.
        operation: The operation at its root, or None for a variable or a constant.
        arguments: The operation's arguments.
        name: A variable's name.
    """

    results: Results
    weight: int = 1
    operation: Operation | None = None
    arguments: tuple["Value", ...] = ()
    name: str = ""

    @property
    def key(self) -> tuple[type, Results]:
        """Equal for equivalent expressions. It includes the type, because `True == 1`."""
        return type(self.results[0]), self.results

    @property
    def is_constant(self) -> bool:
        return not (self.operation or self.name)

    def __str__(self) -> str:
        """Returns the program text, which `Language.evaluate_program` accepts."""
        if self.operation:
            return f"{self.operation.name}({', '.join(map(str, self.arguments))})"
        if self.name:
            return self.name
        constant = self.results[0]
        if isinstance(constant, str):
            return json.dumps(constant, ensure_ascii=False)
        return repr(constant)


class Task(NamedTuple):
    """Input-output examples for which a program is sought. A generated task has a `solution`."""

    inputs: tuple[Value, ...]
    outputs: Results
    name: str = ""
    solution: Value | None = None

    def get_input_row(self, index: int) -> dict[str, Result]:
        """Returns the inputs of the example at `index`, by variable name."""
        return {variable.name: variable.results[index] for variable in self.inputs}

    def select_examples(self, indices: Sequence[int]) -> "Task":
        """Returns a task with only the examples at `indices`, and no solution."""
        inputs = tuple(
            variable._replace(results=tuple(variable.results[index] for index in indices))
            for variable in self.inputs
        )
        return Task(inputs, tuple(self.outputs[index] for index in indices), self.name)


class AssemblyResult(NamedTuple):
    """The outcome of `Language.assemble`.

    Attributes:
        program: The program text, or "" if none was assembled.
        weight: A searched program with a lower weight is preferred. 0 skips the search.
        candidate_count: The number of candidates that were executed.
    """

    program: str = ""
    weight: int = 0
    candidate_count: int = 0


def variables(columns: Sequence[Sequence[Result]], names: Sequence[str] = ()) -> tuple[Value, ...]:
    """Returns an input variable for each of `columns`, named x1, x2, ... by default."""
    names = names or [f"x{number}" for number in range(1, len(columns) + 1)]
    return tuple(
        Value(tuple(column), name=name) for column, name in zip(columns, names, strict=True)
    )


class Language:
    """A domain-specific language to search in. examples/arithmetic.py defines one.

    A subclass sets `operations`, `types` and `width`, and implements `constants`, `predicates`
    and `random_inputs`. Results must be hashable, and constants must be Python literals.

    Attributes:
        operations: The operations that the search applies.
        types: The types of results. The first is the type of a generated task's outputs.
        width: The maximum number of predicates on a result of any type.
        assembly_operations: Operations that only `assemble` uses. The policy has no weights for
            them.
        conditional_name: The name of an operation that evaluates only its second or only its third
            argument, depending on its first.
    """

    operations: Sequence[Operation]
    types: Sequence[type]
    width: int
    assembly_operations: Sequence[Operation] = ()
    conditional_name = ""

    def constants(self, task: Task) -> Sequence[Result]:
        """Returns the constants that a program for `task` may use."""
        raise NotImplementedError

    def predicates(
        self, inputs: Sequence[Result], output: Result
    ) -> Callable[[Result], Sequence[bool]]:
        """Returns a function from a result to the Boolean features that the policy sees of it.

        Args:
            inputs: The inputs of one example.
            output: That example's output, which the features may compare the result with.
        """
        raise NotImplementedError

    def random_inputs(self, rng: random.Random) -> tuple[Value, ...]:
        """Returns the input `variables` of a new training task."""
        raise NotImplementedError

    def random_program(self, inputs: Sequence[Value], rng: random.Random) -> Value | None:
        """Optionally returns a realistic program, to train on in addition to enumerated ones."""
        return None

    def assemble(self, task: Task, budget: int) -> AssemblyResult:
        """Optionally derives a program from the outputs, in at most `budget` candidates."""
        return AssemblyResult()

    def allows(self, results: Results) -> bool:
        """Returns whether the search keeps an expression with `results`. Use it to bound sizes."""
        return True

    def apply(self, operation: Operation, arguments: Sequence[Value]) -> Value | None:
        """Returns the applied operation, or None if it fails on an example or is not allowed."""
        try:
            results = tuple(map(operation.function, *[argument.results for argument in arguments]))
        except ValueError:
            return None
        if not self.allows(results):
            return None
        weight = 1 + sum([argument.weight for argument in arguments])
        return Value(results, weight, operation, tuple(arguments))

    def evaluate_program(self, program: str, row: Mapping[str, Result]) -> Result:
        """Returns the result of the program text on the inputs in `row`, or raises ValueError."""
        functions = {
            (operation.name, len(operation.takes)): operation.function
            for operation in [*self.assembly_operations, *self.operations]
        }

        def evaluate_node(node: ast.expr) -> Result:
            if isinstance(node, ast.Name):
                return row[node.id]
            if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Name)):
                return ast.literal_eval(node)
            if node.func.id == self.conditional_name:
                condition, if_true, if_false = node.args
                return evaluate_node(if_true if evaluate_node(condition) else if_false)
            return functions[node.func.id, len(node.args)](*map(evaluate_node, node.args))

        return evaluate_node(ast.parse(program, mode="eval").body)

    def is_consistent(self, program: str, task: Task, index: int) -> bool:
        """Returns whether the program text gives the output of the example at `index`."""
        try:
            result = self.evaluate_program(program, task.get_input_row(index))
        except ValueError:
            return False
        return bool(result == task.outputs[index])
