"""Makes PyTorch operators, `torch.ops.dragonrt.*`, of the operations' declarations.

`torch.library.custom_op` would do the same, but its autograd wrapper reads the schema anew for each
argument of each call, which takes as long as a forward pass on thousands of tokens.
"""

import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias

import torch

from dragonrt.runtime import private
from dragonrt.runtime.dtypes import dtype_from_torch
from dragonrt.runtime.layout import Layout, Scalar
from dragonrt.runtime.operation import Operation
from dragonrt.torch import device
from dragonrt.torch.arguments import check_tensors

Kernel: TypeAlias = Callable[..., Any]

_LIBRARY = torch.library.Library("dragonrt", "DEF")
_OPTION_TYPES = {bool: "bool", int: "SymInt", float: "float", float | None: "float?", str: "str"}
_below_autograd = private.torch_below_autograd(torch)


class Derivative(NamedTuple):
    remember: Callable[[Any, Sequence[Any], Any], None]  # takes ctx, the arguments, the results
    backward: Callable[..., Sequence[Any]]  # takes ctx and the results' gradients, None for zeros


class Operator:
    """Its arguments are the operation's inputs and then its options. It allocates its results.

    Without a `derivative`, asking for one is an error.
    """

    def __init__(
        self, name: str, operation: Operation[Any, Any], derivative: Derivative | None = None
    ) -> None:
        self.operation, self._name, self._derivative = operation, name, derivative
        self._inputs = operation.slots[: operation.inputs]
        self._updated = [i for i, x in enumerate(self._inputs) if x.field in operation.updates]
        self.fields = [*(slot.field for slot in self._inputs), *operation.options._fields]
        _LIBRARY.define(name + self._schema(), tags=(torch.Tag.pt2_compliant_tag,))
        self.overload: Kernel = getattr(torch.ops.dragonrt, name).default
        self._direct = never_compiled(self._kernel)
        for key in ("CPU", "CUDA"):
            _LIBRARY.impl(name, self._direct, key)
        _LIBRARY.impl(name, never_compiled(self._with_autograd), "Autograd")
        torch.library.register_fake(self.overload, self._fake, lib=_LIBRARY)
        methods = {"forward": staticmethod(self._forward), "backward": staticmethod(self._backward)}
        self._tracked: Any = type(f"Dragonrt_{name}_", (torch.autograd.Function,), methods)

    def call(self, *arguments: Any) -> Any:
        """The overload, less the trip through its autograd kernel where that would do nothing."""
        if torch.compiler.is_compiling() or self._is_tracked(arguments):
            return self.overload(*arguments)
        with _below_autograd():
            return self.overload(*arguments)

    def untracked(self, *arguments: Any) -> Any:
        """The overload, of which autograd keeps no record. All of its inputs are tensors."""
        if torch.compiler.is_compiling():
            with torch.no_grad():
                return self.overload(*arguments)
        # The dispatcher takes a decoding step as long as its launches. It is needed only by what
        # watches or replaces operators, and by arguments that the readers refuse.
        if not (private.torch_is_watched(torch) or getattr(arguments[0], "is_meta", True)):
            with suppress(TypeError):
                return self._direct(*arguments)
        for slot, x in zip(self._inputs, arguments, strict=False):
            if x is not None or not slot.optional:
                check_tensors({slot.name: x})
        with _below_autograd():
            return self.overload(*arguments)

    def plan(self, *arguments: Any) -> None:
        """Checks and compiles a call, and launches nothing."""
        count = len(self._inputs)
        self.operation.look_up(arguments[:count], arguments[count:], device.READERS)

    def _schema(self) -> str:
        arguments, results = [], []
        for index, slot in enumerate(self.operation.slots):
            kind = "Tensor" if slot.takes_array else "float"
            kind += f"(a{index}!)" if index in self._updated else ""
            kind += "?" if slot.optional else ""
            if index < len(self._inputs):
                arguments.append(f"{kind} {slot.field}")
            else:
                results.append(kind)
        for field, annotation in self.operation.options.__annotations__.items():
            arguments.append(f"{_OPTION_TYPES[annotation]} {field}")
        return f"({', '.join(arguments)}) -> ({', '.join(results)})"

    def _kernel(self, *arguments: Any) -> Any:
        count = len(self._inputs)
        results = self.operation.run(arguments[:count], arguments[count:], None, device.READERS)
        for index in self._updated:
            if arguments[index] is not None:
                torch.autograd.graph.increment_version(arguments[index])
        return _returned(list(map(device.to_tensor, results)) if arguments[0].is_cpu else results)

    def _fake(self, *arguments: Any) -> Any:
        """Empty results for tracing, whose sizes may be symbols."""
        operation, anchor = self.operation, arguments[0]
        fields: list[Layout | Scalar | None] = [None] * len(operation.slots)
        for index, (slot, x) in enumerate(zip(self._inputs, arguments, strict=False)):
            if not torch.is_tensor(x):
                fields[index] = None if x is None else Scalar(slot.name)
                continue
            # One meta tensor, such as a weight not yet loaded, would give results of empty memory.
            if x.is_meta != anchor.is_meta and not (x.is_cpu and slot.field in operation.uploads):
                raise TypeError(
                    f"{slot.name}: expected a tensor on {anchor.device}, as "
                    f"{self._inputs[0].name} is, got one on {x.device}"
                )
            fields[index] = Layout(slot.name, 0, tuple(x.shape), (), dtype_from_torch(x.dtype))
        options = operation.options(*arguments[len(self._inputs) :])
        shapes = operation.shapes(operation.arguments(*fields), options)
        return _returned(
            [x and anchor.new_empty(x.shape, dtype=device.torch_dtype(x.dtype)) for x in shapes]
        )

    def _is_tracked(self, arguments: Sequence[Any]) -> bool:
        if torch.is_grad_enabled():
            for x in arguments[: len(self._inputs)]:
                # isinstance is slow to say no, so None is ruled out first.
                if x is not None and isinstance(x, torch.Tensor) and x.requires_grad:
                    return True
        # In forward mode the Function refuses a tangent, which would otherwise be lost.
        return private.torch_in_forward_mode(torch)

    def _with_autograd(self, *arguments: Any) -> Any:
        if self._is_tracked(arguments):
            return self._tracked.apply(*arguments)
        with _below_autograd():
            return self.overload(*arguments)

    def _forward(self, ctx: Any, *arguments: Any) -> Any:
        with _below_autograd():
            results = self.overload(*arguments)
        ctx.set_materialize_grads(False)
        if self._derivative:
            self._derivative.remember(ctx, arguments, results)
        return results

    def _backward(self, ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        if self._derivative is None:
            raise NotImplementedError(
                f"dragonrt has no second derivatives: {self._name} has no gradient"
            )
        given = any(x is not None for x in gradients)
        found = self._derivative.backward(ctx, *gradients) if given else ()
        return *found, *[None] * (len(ctx.needs_input_grad) - len(found))


def _returned(results: list[Any]) -> Any:
    return results[0] if len(results) == 1 else tuple(results) or None


def never_compiled(kernel: Kernel) -> Kernel:
    """`torch.compile` does not trace it, and breaks its graph around a call of it."""

    def plain(*arguments: Any) -> Any:
        return kernel(*arguments)

    hidden = private.torch_hidden_from_compiler(torch, plain)
    return lambda *arguments: (hidden if "torch._dynamo" in sys.modules else kernel)(*arguments)


def recurrence(
    name: str, forward: Operation[Any, Any], backward: Operation[Any, Any], *gradients: str
) -> Operator:
    """An operator that saves its inputs, and any results that `backward` takes.

    `backward` shares the forward's names. It calls the gradients of the forward's first results
    `gradients`, and gives that of the input x as `x_gradient`. Later results have no gradient.
    """
    reverse = Operator(f"{name}_backward", backward)
    tensors = [slot.field for slot in forward.slots[: forward.inputs] if slot.takes_array]
    saved_names = *tensors, *forward.results[len(gradients) :]

    def remember(ctx: Any, arguments: Sequence[Any], results: Any) -> None:
        ctx.others = dict(zip(operator.fields, arguments, strict=True))
        results = results if isinstance(results, tuple) else (results,)
        intermediates = results[len(gradients) :]
        ctx.save_for_backward(*map(ctx.others.pop, tensors), *intermediates)
        ctx.mark_non_differentiable(*[x for x in intermediates if x is not None])
        ctx.output_shape = results[0].shape

    def derive(ctx: Any, grad_output: torch.Tensor | None, *grad_states: Any) -> Sequence[Any]:
        saved = ctx.saved_tensors
        if grad_output is None:  # only a final state was used
            grad_output = saved[0].new_zeros(ctx.output_shape[-1]).expand(ctx.output_shape)
        named = ctx.others | dict(zip(saved_names, saved, strict=True))
        named.update(zip(gradients, (grad_output, *grad_states), strict=False))
        results = reverse.call(*[named[field] for field in reverse.fields])
        found = dict(zip(backward.results, results, strict=True))
        return [found.get(f"{field}_gradient") for field in tensors]

    assert tensors == [slot.field for slot in forward.slots[: len(tensors)]]
    operator = Operator(name, forward, Derivative(remember, derive))
    return operator
