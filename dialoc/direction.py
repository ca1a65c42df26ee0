"""A direction in the residual stream."""

import json
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Self

import torch
from jaxtyping import Float
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from dialoc import files
from dialoc.errors import DialocError
from dialoc.signature import Signature

FORMAT_VERSION = 1


@dataclass(frozen=True, eq=False)
class Direction:
    """`vector` leads from side a to side b, and its length is the gap between their means along it."""

    vector: Float[Tensor, " d_model"]
    layer: int
    method: str = "given"
    contrast: str = ""
    origin: Signature | None = field(default=None, repr=False)  # the model that it was fitted in

    __array_ufunc__ = None  # so that a NumPy number scales it as any other does

    def __post_init__(self) -> None:
        if self.vector.ndim != 1 or not bool(self.vector.isfinite().all() and self.vector.any()):
            raise DialocError("A direction is one finite vector that is not zero.")

    @property
    def unit(self) -> Float[Tensor, " d_model"]:
        return self.vector / self.vector.norm()

    def __mul__(self, factor: float) -> Self:
        return replace(self, vector=self.vector * float(factor))

    __rmul__ = __mul__

    def __truediv__(self, divisor: float) -> Self:
        return self * (1 / divisor)

    def __neg__(self) -> Self:
        return self * -1

    def __repr__(self) -> str:
        return f"<Direction {self.contrast!r}: {self.method}, layer {self.layer}, length {self.vector.norm():.3g}>"

    def save(self, path: str | Path) -> None:
        about = {
            "format_version": FORMAT_VERSION,
            "layer": self.layer,
            "method": self.method,
            "contrast": self.contrast,
            "origin": json.dumps(self.origin and asdict(self.origin)),
        }
        tensors = {"vector": self.vector.float().cpu().contiguous()}
        files.write_bytes(Path(path), save(tensors, {name: str(value) for name, value in about.items()}))

    @classmethod
    def load(cls, path: str | Path) -> Self:
        try:
            with safe_open(path, "pt") as file:
                about = file.metadata() or {}
                files.check_format(Path(path), int(about["format_version"]), FORMAT_VERSION)
                vector, origin = file.get_tensor("vector").clone(), json.loads(about.get("origin", "null"))
                return cls(
                    vector, int(about["layer"]), about["method"], about["contrast"], origin and Signature(**origin)
                )
        except (OSError, SafetensorError, KeyError) as error:
            raise DialocError(f"{path} is missing, or is not a saved direction.") from error


def orthonormal(span: Float[Tensor, "d_model ..."]) -> Float[Tensor, "d_model rank"]:
    """A float32 basis of a vector, or of a matrix's columns."""
    columns = span.detach().cpu().double().reshape(len(span), -1)
    if not bool(columns.isfinite().all() and columns.any()):
        raise DialocError("A direction or subspace must be finite, and not zero.")
    basis, sizes, _ = torch.linalg.svd(columns, full_matrices=False)
    return basis[:, sizes > 1e-6 * sizes[0]].float()
