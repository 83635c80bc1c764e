"""Version 0.1's names for what is now in `models/ops.py` and `checkpoint/tensors.py`."""

from tokenmill.checkpoint.tensors import Matrix, Vector
from tokenmill.models.ops import Activation, Op, Program, Rope
from tokenmill.models.ops import Columns as Rows

__all__ = ["Activation", "Matrix", "Op", "Program", "Rope", "Rows", "Vector"]
