"""Compares a compiled program with eager. Eager's own distance from float64 is the tolerance."""

import ctypes
import mmap
import warnings

import onnx
import onnxruntime
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.fuzz.grouping import always_grouping
from tests.fuzz.pytorch import routes
from tests.fuzz.pytorch.program import FLOATS

_TIMES_EAGERS_ERROR = 8
_ULPS = {"float16": 4, "bfloat16": 4, "float32": 32, "float64": 256}
_LIBC = ctypes.CDLL(None)


def _fenced(x, is_at_end):
    """A copy of `x` that lies against a page which cannot be read."""
    if not x.numel():
        return x.clone()
    page, room = mmap.PAGESIZE, -(-x.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, room + 2 * page), dtype=torch.uint8)
    for start in (0, page + room):
        assert _LIBC.mprotect(ctypes.c_void_p(memory.data_ptr() + start), page, 0) == 0
    start = page + (room - x.nbytes) * is_at_end
    return memory[start : start + x.nbytes].view(x.dtype).view(x.shape).copy_(x)


def _precision(program):
    """The relative error that the program's narrowest float excuses."""
    text = " ".join([*(x.dtype for x in program.tensors), *(step for _, step in program.steps)])
    used = [name for name in FLOATS if name in text] or ["float32"]
    return max(_ULPS[name] * torch.finfo(getattr(torch, name)).eps for name in used)


def _compare(name, got, eager, wide, precision):
    assert got.dtype == eager.dtype, f"wrong type\n{name} is {got.dtype}, not {eager.dtype}"
    assert got.shape == eager.shape, f"wrong shape\n{name} is {got.shape}, not {eager.shape}"
    is_right = got == eager
    if got.is_floating_point() and got.numel():
        got, eager = got.double(), eager.double()
        is_finite = eager.isfinite() & wide.isfinite()
        error, size = (x.abs().where(is_finite, 0) for x in (eager - wide, wide))
        typical = size.square().mean().sqrt().clamp(min=0.25)
        tolerance = _TIMES_EAGERS_ERROR * error.max() + precision * (size + typical)
        is_right |= ((got - wide).abs() <= tolerance) | (got == wide)
        is_right |= got.isnan() & (eager.isnan() | wide.isnan())
    if not is_right.all():
        wrong = (~is_right).nonzero()
        at = tuple(wrong[0].tolist())
        raise AssertionError(
            f"wrong values\n{len(wrong)} in {name} of shape {tuple(got.shape)}: "
            f"at {at}, {got[at].item()} for {eager[at].item()} (in float64, {wide[at].item()})"
        )


def _outcome(function, inputs):
    """The results, and then the inputs as the call has left them."""
    results = function(*inputs)
    return [*([results] if isinstance(results, torch.Tensor) else results), *inputs]


def _is_same(x, y):
    return (x == y) | (x.isnan() & y.isnan())


def _widened(x):
    return x.to(torch.float64 if x.is_floating_point() else x.dtype, copy=True)


def _to_onnxruntime(x):
    if x.dtype != torch.bfloat16:  # NumPy has no bfloat16.
        return onnxruntime.OrtValue.ortvalue_from_numpy(x.numpy())
    bits, element = x.view(torch.int16).numpy(), onnx.TensorProto.BFLOAT16
    return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, element)


def _from_onnxruntime(x):
    return torch.from_dlpack(x) if "bfloat16" in x.data_type() else torch.tensor(x.numpy())


class NotLoaded(Exception):
    """ONNX Runtime cannot load the exported model."""


class _Trial:
    def __init__(self, program):
        self.program, sizes = program, program.settings.calls[0]
        self.source = routes.exported(program, tuple(x.made(sizes) for x in program.inputs))
        modules = program.module(), program.module(is_wide=True)
        self.eager, self.wide = (routes.with_gradients(program, each) for each in modules)
        self.names, self.results = [x.name for x in program.inputs], list(program.results)
        if program.settings.route == "gradients":
            self.results += [
                f"the gradient of {x.name}" for x in program.inputs if x.dtype in FLOATS
            ]
            try:
                self.eager(*(x.made(sizes) for x in program.inputs))
            except (RuntimeError, TypeError) as error:  # Eager has no gradient for it.
                raise routes.NotExported from error
        self.taken = routes.input_names(program, self.source)

    def taking_all_inputs(self, function):
        return lambda *inputs: function(*(inputs[self.names.index(x)] for x in self.taken))

    def peer(self, *inputs):
        """The exported model in its own runtime."""
        if self.program.settings.route == "export":
            return self.source.module()(*inputs)
        try:
            session = onnxruntime.InferenceSession(self.source.SerializeToString())
        except Exception as error:
            raise NotLoaded from error
        feeds = dict(zip(self.taken, map(_to_onnxruntime, inputs), strict=True))
        return list(map(_from_onnxruntime, session.run_with_ort_values(None, feeds)))

    def agrees(self, function, inputs, eager, call):
        """Returns the results of `function`, once they are checked."""
        program, precision = self.program, _precision(self.program)
        with sdpa_kernel(SDPBackend.MATH):  # With few keys, the fast kernel loses a query's NaN.
            wide = _outcome(self.wide, list(map(_widened, inputs)))
        got = _outcome(self.taking_all_inputs(function), [_fenced(x, call != 1) for x in inputs])
        for name, *values in zip([*self.results, *self.names], got, eager, wide, strict=True):
            if name not in program.settings.donate:
                _compare(f"{name} in call {call}", *values, precision)
        return got[: len(self.results)]

    def is_exporters_fault(self, inputs, eager, call):
        """Whether the exported model refuses these sizes, or means something else than eager."""
        if self.program.settings.is_traced:
            return False
        try:
            self.agrees(self.peer, inputs, eager, call)
        except Exception:
            return True
        return False

    def raises(self, function, inputs, left):
        """Checks a call in which eager raises, and leaves its inputs as in `left`."""
        settings = self.program.settings
        if settings.bounds == "drop" or not self.is_refused_by_peer(inputs):
            return
        given = [x.clone() for x in inputs]
        try:
            self.taking_all_inputs(function)(*given)
        except (RuntimeError, IndexError, ValueError):
            for name, ours, eager, old in zip(self.names, given, left, inputs, strict=True):
                is_untouched = _is_same(ours, old) | ~_is_same(eager, old)
                assert name in settings.donate or is_untouched.all(), f"a late write\n{name}"
            return
        raise AssertionError("a value, where eager raises")

    def is_refused_by_peer(self, inputs):
        """Export may have lost the error: ONNX counts every negative index from the end."""
        if self.program.settings.is_traced:
            return True
        try:
            self.taking_all_inputs(self.peer)(*(x.clone() for x in inputs))
        except NotLoaded:  # It refuses every input, and so says nothing of these.
            return False
        except Exception:
            return True
        return False

    def inputs(self, sizes, call, earlier):
        for tensor in self.program.inputs:
            x = tensor.made(sizes, call)
            fits = (y for y in earlier if (y.shape, y.dtype) == (x.shape, x.dtype))
            is_fed_back = tensor.name in self.program.settings.donate and x.is_floating_point()
            yield next(fits, x) if is_fed_back else x


def _spoilt(program, inputs, sizes):
    """For each tensor of indices, the inputs with one index at -1, and with one just too large."""
    for at, (tensor, x) in enumerate(zip(program.inputs, inputs, strict=True)):
        # Eager does not check offsets, and may read outside a tensor by them.
        if tensor.below is not None and x.numel() and not tensor.is_sorted:
            for bad in (-1, sizes.get(tensor.below, tensor.below)):
                indices = x.clone()
                indices.view(-1)[x.numel() // 2] = bad
                yield [*inputs[:at], indices, *inputs[at + 1 :]]


def _compared(trial, function, inputs, call):
    """The results of one call, once they are checked. None if eager has none to compare with."""
    left = [x.clone() for x in inputs]
    try:
        eager = _outcome(trial.eager, left)
    except (RuntimeError, IndexError, ValueError):
        return trial.raises(function, inputs, left)
    try:
        return trial.agrees(function, inputs, eager, call)
    except Exception:
        if not trial.is_exporters_fault(inputs, eager, call):
            raise
    return None


def check(program):
    """Raises if regraft fails on `program`. Returns how many calls were compared."""
    with (
        warnings.catch_warnings(action="ignore"),
        torch.no_grad(),
        always_grouping(program.settings.grouped),
    ):
        try:
            trial = _Trial(program)
        except routes.NotExported:
            return 0
        function, results, count = routes.compiled(program, trial.source), [], 0
        calls = program.settings.calls
        for call, sizes in enumerate(calls if program.settings.symbols else calls[:2]):
            inputs = list(trial.inputs(sizes, call, results))
            pairs = zip(program.inputs, inputs, strict=True)
            if any(sizes.get(each.below) == 0 and x.numel() for each, x in pairs):
                continue  # No index is in range, which eager does not always notice.
            for spoilt in _spoilt(program, inputs, sizes) if call == 0 else ():
                _compared(trial, function, spoilt, call)
            if (new := _compared(trial, function, inputs, call)) is not None:
                results, count = new, count + 1
        return count
