"""Declares what a layout with Triton kernels must define: a sample, a reference decoder, and its launches."""

from abc import abstractmethod
from collections.abc import Callable, Hashable
from typing import NamedTuple, Self

import torch

from ptwm_hf.layouts.base import Matrix, Table
from ptwm_hf.layouts.device.launch import Launch, LaunchMode
from ptwm_hf.layouts.device.layout import DeviceLayout

# product(x, bias), or for a routed plan product(x, None, experts). x is contiguous.
KernelProduct = Callable[..., torch.Tensor]
REFERENCE_WINDOW = 1 << 21  # weights that a reference decoder takes at once, whatever the tensor's size
REFERENCE_SCRATCH = 48  # bytes that each of them takes meanwhile, at most


class Read(NamedTuple):
    """A request to decode all of a table, or with `picks`, that many of its rows. Indices are clamped to the table."""

    table: Table
    picks: int = 0
    in_place: bool = False  # a picked row goes to the row of the result that has its own number


class KernelPlan(NamedTuple):
    """The kernel for a product, and its settings. Products with the same plan share one self-check."""

    vectors: int = 1  # that a program multiplies
    is_routed: bool = False
    is_aligned: bool = True  # the rows suit the kernel's quickest loads
    transposed: bool = True
    rows: int = 1  # of the matrix, that a program multiplies
    step: int = 0  # words of each row in a turn of its loop
    split: int = 1  # programs that share a row's sum
    has_ptx: bool = False


class KernelLayout(DeviceLayout):
    """What a layout's own module defines. `self_check.CheckedLayout` tries it, and puts it to use.

    Besides these methods, it defines `Layout.pack` and `DeviceLayout.set_buffer`. A layout that holds a matrix row by
    row derives from `rows.RowLayout`, which has the rest; `float_rows` is the smallest example.
    """

    @property
    @abstractmethod
    def kind(self) -> Hashable:
        """All about the layout that its kernels are compiled for."""

    def is_aligned(self, start: int, width: int) -> bool:
        """Whether rows of `width` from `start` get the kernel with the widest loads, where that depends on them."""
        return True

    @abstractmethod
    def sample(self, rows: int, is_aligned: bool, is_finite: bool) -> tuple[Self, torch.Tensor]:
        """Return a small layout of this kind on this device, and its values on the CPU, for the self-check.

        It is a stack of three matrices of `rows` rows, and takes every path of the kernels.
        """

    @abstractmethod
    def read_by_torch(self, read: Read, out: torch.Tensor, indices: torch.Tensor | None = None) -> None:
        """Decode with torch's operators. No shape may depend on the data, so that it never waits for the host."""

    @abstractmethod
    def bind_read_kernel(self, read: Read, mode: LaunchMode) -> Launch:
        """Return launch(out), or with picks launch(out, indices) for contiguous int64 indices."""

    @abstractmethod
    def plan(self, matrix: Matrix, vectors: int, experts: int = 0) -> KernelPlan | None:
        """Choose the kernel for a product, or return None if none would beat decoding and torch's own product.

        With `experts`, each of the `vectors` is multiplied by its own expert.
        """

    @abstractmethod
    def bind_product_kernel(
        self, plan: KernelPlan, matrix: Matrix, batch: tuple[int, ...], mode: LaunchMode
    ) -> KernelProduct:
        """Return the product that `plan` describes, for an x of shape [*batch, inputs]."""
