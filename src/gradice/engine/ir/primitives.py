"""The one table of what the engine knows about JAX's primitives. No pass keeps a list of names of its own.

A primitive is continuous in its float operands unless the table says otherwise. An output that is not a float, such as
a comparison's or the indices of `top_k`, is always piecewise constant, so the table need not say that.
"""

from dataclasses import dataclass
from typing import Literal

from gradice.core.primitives.derivatives import hold_p, infinitesimal_p, limit_p
from gradice.core.primitives.runtime_checks import check_p, raise_p
from gradice.core.tracing.markers import marker_p


@dataclass(frozen=True)
class PrimitiveTraits:
    """What a pass may assume about one primitive.

    Attributes:
        stops_gradient: It is the identity, and passes no derivative.
        piecewise_constant: Its float output is piecewise constant, as that of `floor` is.
        piecewise_constant_in: The operands in which it is piecewise constant, though it is continuous in the others.
        sorts: Each output is one operand, put in the order of the leading ones, the keys. So the first output is
            continuous, and the others are discontinuous where two keys cross.
        discontinuous: It has a derivative but can be discontinuous, as `rem` and the signs of eigenvectors are.
        continuous: The outputs of a `discontinuous` primitive that are continuous, such as eigenvalues.
        pole: The operand at whose zero it is infinite. A pole can become a discontinuity, as in `x / abs(x)`.
        branch_cut: For complex operands it is discontinuous across a branch cut, as `log` does.
        threshold: It is discontinuous wherever its operand crosses a level, unlike a test for equality.
        selects: Each entry of its output is one of its operands' entries, chosen by their values.
        linear: It is linear in its float operands, taken together.
        additive: It is linear, and each entry of each operand counts in the output with the same weight up to a sign.
            So it cannot lose a discontinuity that only one operand has.
        random: It turns a key into noise.
        product: It is a matrix product, so one operand is usually shared by all rows and must not be repeated.
        control: How it runs the jaxprs that it holds. The derivative of one that is `"custom"` is the user's own rule.
        runs_once: It loops or leaves JAX. Running it twice is expensive, and a black box may not repeat itself.
        cheap: It takes about one pass over its operands, so a second copy of it costs little.
    """

    stops_gradient: bool = False
    piecewise_constant: bool = False
    piecewise_constant_in: tuple[int, ...] = ()
    sorts: bool = False
    discontinuous: bool = False
    continuous: tuple[int, ...] = ()
    pole: int | None = None
    branch_cut: bool = False
    threshold: bool = False
    selects: bool = False
    linear: bool = False
    additive: bool = False
    random: bool = False
    product: bool = False
    control: Literal["call", "cond", "scan", "while", "custom"] | None = None
    runs_once: bool = False
    cheap: bool = True


# Each key is a list of names. Some exist in only some versions of JAX.
_GROUPS = {
    # Linear maps
    f"""add add_any sub neg reduce_sum broadcast_in_dim broadcast_to reshape squeeze transpose rev tile copy stack
    concatenate convert_element_type device_put name stage optimization_barrier sharding_constraint layout_constraint
    relayout reshard with_memory_space_constraint {limit_p.name}""": PrimitiveTraits(linear=True, additive=True),
    f"""slice split unstack pad cumsum reduce_window_sum real imag complex conj fft scatter-add scatter-sub tie
    custom_lin {infinitesimal_p.name}""": PrimitiveTraits(linear=True),
    """all_gather all_gather_done all_gather_invariant all_gather_reduced all_gather_reduced_start all_gather_start
    all_to_all all_to_all_done all_to_all_start ragged_all_to_all pbroadcast pbroadcast_done pbroadcast_dynamic
    pbroadcast_start ppermute ppermute_done ppermute_start precv preduced psend psum psum_done psum_invariant
    psum_invariant_start psum_start pvary reduce_scatter reduce_scatter_done reduce_scatter_start reduced_vary_cast
    reduced_vary_cast_p unreduced_psum unreduced_psum_start unreduced_reduce_scatter unreduced_reduce_scatter_start
    vary_unreduced_cast vary_unreduced_cast_p""": PrimitiveTraits(linear=True),
    f"stop_gradient {hold_p.name}": PrimitiveTraits(stops_gradient=True),
    # Selections. An index or a predicate is not a float, so its discontinuity is that of the op which made it.
    "select_n gather dynamic_slice dynamic_update_slice scatter": PrimitiveTraits(selects=True, linear=True),
    """max min clamp reduce_max reduce_min cummax cummin reduce_window_max reduce_window_min scatter-max scatter-min
    top_k pmax pmin pmax_scatter pmin_scatter unreduced_pmax unreduced_pmin""": PrimitiveTraits(selects=True),
    "approx_top_k": PrimitiveTraits(selects=True, discontinuous=True),
    "sort": PrimitiveTraits(selects=True, sorts=True),
    "select_and_gather_add select_and_scatter_add": PrimitiveTraits(
        selects=True, piecewise_constant_in=(1,)
    ),  # max pooling's derivatives
    "select_and_scatter": PrimitiveTraits(selects=True, piecewise_constant_in=(0,)),
    # Continuous functions. `reduce_precision` and `nextafter` move a number by a rounding error, as a cast does.
    """abs mul fma fmuladd square one_minus_square polynomial cbrt exp exp2 exp2m1 expm1 sin sinpi cos cospi sinh cosh
    tanh logistic erf erfc erf_inv lgamma digamma polygamma zeta igamma igammac igamma_grad_a random_gamma_grad
    regularized_incomplete_beta bessel_i0e bessel_i1e reduce_prod cumprod cumlogsumexp scatter-mul reduce_precision
    nextafter cholesky cholesky_update triangular_solve tridiagonal_solve householder_product ormqr symmetric_product
    """: PrimitiveTraits(),
    "sqrt log log2 log1p log2p1 asin asinpi acos acospi atan atanpi asinh acosh atanh": PrimitiveTraits(
        branch_cut=True
    ),
    "div": PrimitiveTraits(pole=1),
    "rsqrt pow": PrimitiveTraits(pole=0, branch_cut=True),
    "integer_pow": PrimitiveTraits(pole=0),
    """dot_general conv_general_dilated ragged_dot_general scaled_dot scaled_matmul scaled_matmul_wrapper
    dot_product_attention_fwd dot_product_attention_fwd_wrapper dot_product_attention_bwd
    dot_product_attention_bwd_wrapper dot_product_attention_fp8_fwd dot_product_attention_fp8_fwd_wrapper
    dot_product_attention_fp8_bwd dot_product_attention_fp8_bwd_wrapper""": PrimitiveTraits(product=True, cheap=False),
    # Discontinuous functions
    "floor ceil round sign": PrimitiveTraits(piecewise_constant=True, threshold=True),
    "bitcast_convert_type": PrimitiveTraits(piecewise_constant=True),
    "lt le gt ge lt_to le_to argmax argmin": PrimitiveTraits(threshold=True),
    "rem atan2 atan2pi tan tanpi reduce reduce_window": PrimitiveTraits(discontinuous=True),
    # Decompositions choose signs, pivots and orders.
    "eig schur qr geqrf geqp3 lu hessenberg tridiagonal": PrimitiveTraits(discontinuous=True),
    "eigh": PrimitiveTraits(discontinuous=True, continuous=(1,)),
    "svd": PrimitiveTraits(discontinuous=True, continuous=(0,)),
    # Tests, integers, keys and constants
    f"""eq ne eq_to is_finite and or xor not pxor reduce_and reduce_or reduce_xor shift_left shift_right_arithmetic
    shift_right_logical clz population_count mulhi lu_pivots_to_permutation iota iota_2x32_shape axis_index
    platform_index dim_as_value dimension_size empty empty2 zeros_like random_seed random_split random_fold_in
    random_clone random_wrap random_unwrap from_edtype to_edtype {check_p.name}""": PrimitiveTraits(),
    """random_bits raw_bits random_gamma random_poisson rng_bit_generator rng_uniform threefry2x32 threefry4x32
    philox2x32 philox4x32""": PrimitiveTraits(random=True),
    # Effects that return no numbers
    f"""after_all create_token check debug_callback debug_print dce_sink inspect_sharding shape_assertion unreachable
    {marker_p.name} {raise_p.name}""": PrimitiveTraits(),
    # Primitives that hold code
    "jit call closed_call eval_jaxpr composite core_map shard_map": PrimitiveTraits(control="call"),
    "remat2 checkpoint": PrimitiveTraits(control="call", cheap=False),
    "cond": PrimitiveTraits(control="cond", runs_once=True, cheap=False),
    "scan": PrimitiveTraits(control="scan", runs_once=True, cheap=False),
    "while": PrimitiveTraits(control="while", runs_once=True, cheap=False),
    """custom_jvp_call custom_jvp_call_jaxpr custom_vjp_call custom_linear_solve custom_vmap_call custom_partitioning
    linear_call remat_opt""": PrimitiveTraits(control="custom"),
    # Code and memory that are opaque to the engine
    "pure_callback": PrimitiveTraits(discontinuous=True, runs_once=True, cheap=False),
    """io_callback ffi_call call_exported call_hi_primitive call_hi_primitive_linearized cudnn_fusion run_state get swap
    addupdate new_ref empty_ref free_ref freeze accum_grad_in_ref create_linear pin unpin new_box box_get box_set
    new_log log_extend log_read""": PrimitiveTraits(discontinuous=True),
}
TABLE = {name: primitive for names, primitive in _GROUPS.items() for name in names.split()}
UNKNOWN = PrimitiveTraits(discontinuous=True)


def get_traits(name: str) -> PrimitiveTraits:
    """The traits of the primitive `name`. An unknown one counts as discontinuous."""
    return TABLE.get(name, UNKNOWN)
