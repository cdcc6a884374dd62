"""Where each tensor of one function body lies, and the transfers between host and NPU.

A tensor moves when it is first needed on the other side, and at most once. Code for the CPU is
never edited: a variable that it reads is just bound later, to the download.
"""

from collections.abc import Callable

from tvm import relax, tirx

from regraft.kernels.ascend.runtime import shim_call
from regraft.tvm_helpers.expressions import ALIAS, CONSTANT, TUPLE, take_apart


class Transfers:
    """Collects the new bindings of a body, in order."""

    def __init__(self, builder: relax.BlockBuilder) -> None:
        self.bindings: list[relax.Binding] = []
        self._builder = builder
        self._origins: dict[relax.Var, relax.Expr] = {}
        """What stands for each parameter, which may be on either side, and for each NPU result."""
        self._unbound: set[relax.Var] = set()
        self._names: dict[relax.Var, relax.Expr] = {}
        """Aliases and tuples. They compute nothing, so they need not bring anything to the host."""
        self._on_device: dict[relax.Expr, relax.Expr] = {}

    def emit(self, expr: relax.Expr, name: str) -> relax.Var:
        expr = self._builder.normalize(expr)
        self.bindings.append(relax.VarBinding(relax.Var(name, expr.ty), expr))
        return self.bindings[-1].var

    def add_kernel(self, kernel: tirx.PrimFunc, name: str) -> relax.GlobalVar:
        return self._builder.add_func(kernel, name)

    def receive(self, parameter: relax.Var) -> relax.Var:
        """The parameter that replaces `parameter`, and takes a tensor from either side."""
        self._origins[parameter] = relax.Var(parameter.name, parameter.ty)
        self._unbound.add(parameter)
        return self._origins[parameter]

    def produce(self, variable: relax.Var, on_device: relax.Expr) -> None:
        """Notes that `variable` was computed on the NPU. It is bound once the host needs it."""
        self._origins[variable] = self._on_device[variable] = on_device
        self._unbound.add(variable)

    def keep(self, binding: relax.Binding) -> None:
        """Take over a binding that runs on the CPU."""
        is_name = take_apart(binding.value)[0] in (ALIAS, CONSTANT, TUPLE)
        holds_tensors = isinstance(binding.var.ty, relax.TensorType | relax.TupleType)
        if is_name and holds_tensors and isinstance(binding, relax.VarBinding):
            self._names[binding.var] = binding.value
            self._unbound.add(binding.var)
        else:
            self.on_host(binding.value)
            self.bindings.append(binding)

    def resolved(self, expr: relax.Expr) -> relax.Expr:
        while expr in self._names:
            expr = self._names[expr]
        return expr

    def is_only_on_device(self, tensor: relax.Expr) -> bool:
        tensor = self.resolved(tensor)
        return tensor in self._unbound and tensor in self._on_device

    def on_host(self, expr: relax.Expr) -> relax.Expr:
        """`expr`, once every variable in it is bound."""
        for variable in relax.analysis.free_vars(expr):
            if variable in self._unbound:
                self._unbound.remove(variable)
                self._bind(variable)
        return expr

    def _bind(self, variable: relax.Var) -> None:
        if variable in self._names:
            value = self.on_host(self._names[variable])
        else:
            value = shim_call("to_host", self._origins[variable], result=variable.ty)
        self.bindings.append(relax.VarBinding(variable, self._builder.normalize(value)))

    def on_device(self, tensor: relax.Expr) -> relax.Expr:
        tensor = self.resolved(tensor)
        if tensor not in self._on_device:
            is_constant = take_apart(tensor)[0] == CONSTANT
            function = "constant_to_device" if is_constant else "to_device"
            self._on_device[tensor] = self._transfer(function, self._origins.get(tensor, tensor))
        return self._on_device[tensor]

    def copy_on_device(self, tensor: relax.Expr) -> relax.Expr:
        """A copy of `tensor` that may be overwritten."""
        tensor = self.resolved(tensor)
        if tensor in self._on_device or take_apart(tensor)[0] == CONSTANT:
            return self._transfer("clone", self.on_device(tensor))
        return self._transfer("clone", self._origins.get(tensor, tensor))

    def _transfer(self, function: str, tensor: relax.Expr) -> relax.Var:
        return self.emit(shim_call(function, tensor, result=tensor.ty), "on_npu")

    def leave_device(self) -> None:
        """Make the host's copy of every tensor the only one."""
        for variable in self._origins:
            self.on_host(variable)
        self._origins.clear()
        self._on_device.clear()

    def result(self, expr: relax.Expr, may_stay: Callable[[relax.Type], bool]) -> relax.Expr:
        """`expr` as a function's result: on the host, but for tensors that `may_stay` elsewhere."""
        resolved = self.resolved(expr)
        if isinstance(resolved, relax.Tuple):
            fields = [self.result(field, may_stay) for field in resolved.fields]
            return self.emit(relax.Tuple(fields), "result")
        if resolved in self._origins and may_stay(resolved.ty):
            return self._origins[resolved]
        return self.on_host(expr)
