"""Convolutions over any number of spatial axes, with channels last."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from gradice.core.checks import as_count
from gradice.core.errors import ArgumentError
from gradice.distributions.arrays import find_common_dtype
from gradice.nn.parameters import add_bias, as_features, lecun_normal, make_constant_parameter, make_parameter
from gradice.variables.objects.module import Module
from gradice.variables.objects.variable import Initializer

Padding = str | int | Sequence[int | tuple[int, int]]


class _Convolution(Module):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sequence[int],
        *,
        stride: int | Sequence[int] = 1,
        padding: Padding = "same",
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
        use_bias: bool = True,
        init: Initializer = lecun_normal,
        dtype: DTypeLike = float,
        key: jax.Array | None = None,
    ) -> None:
        if not isinstance(kernel_size, tuple | list) or not kernel_size:
            # An image and a batch of sequences look alike, so the input cannot say how many axes are spatial.
            raise ArgumentError(
                "kernel_size must have one entry for each spatial axis, as in (3,) for sequences or (3, 3) for "
                f"images, not {kernel_size!r}."
            )
        axes = len(kernel_size)
        self.in_channels = as_count(in_channels, "in_channels")
        self.out_channels = as_count(out_channels, "out_channels")
        self.kernel_size = _parse_counts(kernel_size, axes, "kernel_size")
        self.stride = _parse_counts(stride, axes, "stride")
        self.padding = _parse_padding(padding, axes)
        self.dilation = _parse_counts(dilation, axes, "dilation")
        self.groups = as_count(groups, "groups")
        if self.in_channels % self.groups or self.out_channels % self.groups:
            raise ArgumentError(f"groups={groups} must divide both {in_channels} and {out_channels} channels.")
        shape = (*self.kernel_size, self.in_channels // self.groups, self.out_channels)
        self.weight = make_parameter(init, key, shape, dtype)
        self.bias = make_constant_parameter(0, self.out_channels, dtype) if use_bias else None

    def _convolve(self, x: ArrayLike, weight: jax.Array, **geometry: Any) -> jax.Array:
        axes = len(self.kernel_size)
        x = as_features(self, x, self.in_channels, spatial=axes)
        batch, example = x.shape[: -axes - 1], x.shape[-axes - 1 :]
        dtype = find_common_dtype(x, weight)
        channels_last = (0, axes + 1, *range(1, axes + 1))
        y = jax.lax.conv_general_dilated(
            x.reshape(math.prod(batch), *example).astype(dtype),
            weight.astype(dtype),
            rhs_dilation=self.dilation,
            dimension_numbers=jax.lax.ConvDimensionNumbers(
                channels_last, (axes + 1, axes, *range(axes)), channels_last
            ),
            feature_group_count=self.groups,
            **geometry,
        )
        if 0 in y.shape[1:]:
            raise ArgumentError(
                f"An input of shape {x.shape} is too small for this {type(self).__name__}, with kernel_size="
                f"{self.kernel_size} and padding={self.padding!r}: the output would be empty."
            )
        return add_bias(y.reshape(*batch, *y.shape[1:]), self.bias)


class Conv(_Convolution):
    """A convolution (a cross-correlation, as usual), from `(..., *spatial, in_channels)` to `out_channels`.

    Args:
        in_channels: The length of the input's last axis.
        out_channels: The length of the output's last axis.
        kernel_size: A tuple with one length for each spatial axis, such as `(3, 3)`.
        stride: The step between windows: an int, or one for each axis.
        padding: `"same"`, which makes a length n into ⌈n / stride⌉; `"valid"`, for none; a number of zeros for every
            side; or for each axis a number or a pair `(before, after)`.
        dilation: The step within a window: an int, or one for each axis.
        groups: The number of groups of channels that are convolved separately.
        use_bias: Whether to add a bias, which starts at zero.
        init: The weight's initialiser, `init(key, shape, dtype)`. The default is LeCun normal.
        dtype: The dtype of the variables.
        key: A random key. The default comes from the stream that `gd.seed` resets.

    Attributes:
        weight: A `TrainVar` of shape `(*kernel_size, in_channels // groups, out_channels)`.
        bias: A `TrainVar` of shape `(out_channels,)`, or `None`.
    """

    def __call__(self, x: ArrayLike) -> jax.Array:
        """Maps shape `(..., *spatial, in_channels)` to `(..., *new_spatial, out_channels)`."""
        padding = self.padding.upper() if isinstance(self.padding, str) else self.padding
        return self._convolve(x, self.weight.value, window_strides=self.stride, padding=padding)


class ConvTranspose(_Convolution):
    """The transpose of a `Conv`, which upsamples: input position i adds `x[i] @ weight[j]` at `i * stride + j`.

    It takes the arguments of `Conv`, and `padding` is that of the convolution that it transposes, so it *crops* the
    output. `"same"` makes a length n into `n * stride`, and `"valid"` into
    `(n - 1) * stride + dilation * (kernel_size - 1) + 1`.

    Attributes:
        weight: A `TrainVar` of shape `(*kernel_size, in_channels // groups, out_channels)`.
        bias: A `TrainVar` of shape `(out_channels,)`, or `None`.
    """

    def __call__(self, x: ArrayLike) -> jax.Array:
        """Maps shape `(..., *spatial, in_channels)` to `(..., *new_spatial, out_channels)`."""
        axes = len(self.kernel_size)
        padding = []
        for axis in range(axes):
            extent = self.dilation[axis] * (self.kernel_size[axis] - 1)
            if isinstance(self.padding, str):
                total = extent + 1 - self.stride[axis] if self.padding == "same" else 0
                before = max(total, 0) // 2
                after = total - before
            else:
                before, after = self.padding[axis]
            padding.append((extent - before, extent - after))
        weight = jnp.flip(self.weight.value, range(axes))
        return self._convolve(x, weight, window_strides=(1,) * axes, padding=padding, lhs_dilation=self.stride)


def _broadcast_to_tuple(value: Any, count: int, what: str) -> tuple[Any, ...]:
    if not isinstance(value, tuple | list):
        return (value,) * count
    if len(value) != count:
        raise ArgumentError(f"{what} must be one number or {count} of them, not {value!r}.")
    return tuple(value)


def _parse_counts(value: Any, count: int, what: str, minimum: int = 1) -> tuple[int, ...]:
    return tuple(as_count(entry, what, minimum) for entry in _broadcast_to_tuple(value, count, what))


def _parse_padding(padding: Padding, axes: int) -> str | tuple[tuple[int, ...], ...]:
    if not isinstance(padding, str):
        return tuple(
            _parse_counts(sides, 2, "padding", minimum=0) for sides in _broadcast_to_tuple(padding, axes, "padding")
        )
    if padding.lower() not in ("same", "valid"):
        raise ArgumentError(f"padding must be 'same', 'valid' or numbers, not {padding!r}.")
    return padding.lower()
