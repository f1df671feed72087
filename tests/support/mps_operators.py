"""Records the operators that code runs on a CPU, and finds those that MPS could not run."""

import re
import sys
from functools import cache
from importlib.resources import files

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


@cache
def read_operator_definitions():
    text = files("torchgen").joinpath("packaged/ATen/native/native_functions.yaml").read_text()
    return {entry.partition("(")[0]: entry for entry in re.sub(r"#.*", "", text).split("\n- func: ")[1:]}


def has_mps_kernel(name):
    """Look `name` up in PyTorch's native_functions.yaml. An operator without a `dispatch` section is composite."""
    definition = read_operator_definitions().get(name, "")
    if re.search(r"[\s,](MPS|Composite(Ex|Im)plicitAutograd(NonFunctional)?)[,:]", definition):
        return True
    if delegate := re.search(r"structured_delegate: (\S+)", definition):
        return has_mps_kernel(delegate[1])
    return not re.search("dispatch:|ufunc_inner_loop:", definition)


class OperatorRecorder(TorchDispatchMode):
    """`problems` holds (operator or "float64", module, function), by the innermost flowzoo frame."""

    def __init__(self):
        super().__init__()
        self.problems, self.operators = set(), set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        name = operator.name().removeprefix("aten::")
        self.operators.add(name)
        if not has_mps_kernel(name):
            self.add_problem(name)
        if any(getattr(value, "dtype", None) == torch.float64 for value in tree_leaves(result)):
            self.add_problem("float64")
        return result

    def add_problem(self, problem):
        frame = sys._getframe()
        while frame and not frame.f_globals.get("__name__", "").startswith("flowzoo."):
            frame = frame.f_back
        if frame:
            self.problems.add((problem, frame.f_globals["__name__"].removeprefix("flowzoo."), frame.f_code.co_name))
