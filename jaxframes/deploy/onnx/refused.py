"""The public primitives of JAX that have no rule, and what to do about each."""

REASONS = {
    "The file takes no random key. To sample, give Controller a noise_shape.": """
        random_bits random_fold_in random_gamma random_seed random_split rng_bit_generator
        rng_uniform threefry2x32
    """,
    "ONNX has no such decomposition. Use solve, inv or cholesky.": """
        cholesky_update eig eigh hessenberg householder_product lu_pivots_to_permutation ormqr qr
        schur svd symmetric_product tridiagonal tridiagonal_solve
    """,
    "ONNX lacks this special function. Approximate it, as by a polynomial or a table.": """
        bessel_i0e bessel_i1e cumlogsumexp digamma erf_inv igamma igamma_grad_a igammac lgamma
        polygamma regularized_incomplete_beta zeta
    """,
    "The runtimes have no complex numbers. Write it with real ones.": "complex conj fft imag real",
    "The file holds numbers in other dtypes, and so not their bits. Write it with arithmetic.": """
        clz mulhi population_count raw_bits reduce_precision reduce_xor shift_left
        shift_right_arithmetic shift_right_logical
    """,
    "The file runs on one device. Export the policy without its collectives.": """
        after_all all_gather all_to_all axis_index create_token pmax pmin ppermute psum
        psum_invariant ragged_all_to_all xla_pmap
    """,
    "The file has no mutable arrays. Write it with x.at[...].set.": """
        addupdate freeze get new_ref swap
    """,
    "Write it with top_k, a sum, a product, a maximum, a minimum or x.at[...].add.": """
        approx_top_k reduce reduce_window scatter-sub select_and_gather_add select_and_scatter
        select_and_scatter_add
    """,
    "JAX's own machinery made it. Call the function plainly, or use jax.export.": """
        call custom_lin dce_sink eval_jaxpr stage
    """,
}
REFUSED = {name: fix for fix, names in REASONS.items() for name in names.split()}
