"""Tensors with derivatives of any order, fast geometric ops, and a gradient checker."""

from typing import TYPE_CHECKING as _TYPE_CHECKING

from . import _habits
from . import _numpy as _numpy  # Importing it adds NumPy's dispatch hooks to Tensor.
from . import distributed as distributed
from . import linalg as linalg
from . import nn as nn
from . import optim as optim
from . import testing as testing
from ._checking import Finding as Finding
from ._checking import GradcheckError as GradcheckError
from ._checking import Report as Report
from ._checking import gradcheck as gradcheck
from ._core import *  # noqa: F403
from ._core import __version__ as __version__
from ._derivatives import custom_op as custom_op
from ._derivatives import grad as grad
from ._derivatives import no_grad as no_grad
from ._derivatives import recompute as recompute
from ._derivatives import value_and_grad as value_and_grad
from ._dtypes import DType as DType
from ._dtypes import bfloat16 as bfloat16
from ._dtypes import bool as bool
from ._dtypes import float16 as float16
from ._dtypes import float32 as float32
from ._dtypes import float64 as float64
from ._dtypes import int32 as int32
from ._dtypes import int64 as int64
from ._pyramid import CorrelationPyramid as CorrelationPyramid
from ._viewer import Step as Step
from ._viewer import Tape as Tape
from ._viewer import detect_nan as detect_nan
from ._viewer import tape as tape

# Type checkers take the public names from the imports above.
if not _TYPE_CHECKING:
    __all__ = [name for name in dir() if not name.startswith("_")]
    __getattr__ = _habits.module_getattr(__name__)
    for _submodule in (linalg, nn, optim):
        vars(_submodule)["__getattr__"] = _habits.module_getattr(_submodule.__name__)
