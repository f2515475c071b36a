"""The torch functions that a Ragged accepts, by kind. Any other is refused.

A name stands for the function of that name in `torch`, `torch.nn.functional`, `torch.special`,
`torch.linalg`, `torch.Tensor` and `operator`, wherever there is one. The last two are the forms in
which operators arrive when a tensor takes part, or from the compiler.
"""

# Each output element depends on the matching input elements alone.
ELEMENTWISE = """
    add sub subtract rsub mul multiply div divide true_divide floor_divide remainder fmod pow
    float_power neg negative positive abs absolute sign sgn signbit copysign reciprocal square sqrt
    rsqrt exp exp2 expm1 log log2 log10 log1p logaddexp logaddexp2 xlogy xlog1py logit expit
    sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh sinc hypot deg2rad rad2deg
    erf erfc erfinv lgamma gammaln digamma ndtr ndtri entr floor ceil round trunc frac
    clamp clip clamp_min clamp_max maximum minimum fmax fmin lerp addcmul addcdiv nan_to_num
    eq ne lt le gt ge not_equal less less_equal greater greater_equal isclose
    isnan isinf isfinite isneginf isposinf where masked_fill
    logical_and logical_or logical_xor logical_not
    bitwise_and bitwise_or bitwise_xor bitwise_not bitwise_left_shift bitwise_right_shift
    relu relu_ relu6 leaky_relu leaky_relu_ rrelu elu elu_ selu selu_ celu celu_ gelu silu mish
    sigmoid logsigmoid softplus softsign softshrink tanhshrink hardtanh hardtanh_ hardsigmoid
    hardswish hardshrink threshold threshold_ dropout alpha_dropout bernoulli
    clone detach zeros_like ones_like full_like empty_like rand_like randn_like randint_like
    __add__ __sub__ __mul__ __truediv__ __floordiv__ __mod__ __pow__ __and__ __or__ __xor__
    __lshift__ __rshift__ __eq__ __ne__ __lt__ __le__ __gt__ __ge__
    __rsub__ __rdiv__ __rfloordiv__ __rmod__ __rpow__ __rlshift__ __rrshift__
"""

# Elementwise too, but only ever called as methods.
ELEMENTWISE_METHODS = """
    float double half bfloat16 long int short char byte bool contiguous requires_grad_
"""

# Elementwise, unless they are asked for the mean or the sum over all the items.
LOSSES = """
    mse_loss l1_loss smooth_l1_loss huber_loss binary_cross_entropy
    binary_cross_entropy_with_logits poisson_nll_loss soft_margin_loss hinge_embedding_loss
    margin_ranking_loss
"""

# Functions that work along `dim`, by the position of that argument and its default.
ALONG_DIM = {
    (1, None): """
        sum nansum mean nanmean prod amax amin aminmax max min argmax argmin median std var
        std_mean var_mean logsumexp all any count_nonzero cumsum cumprod cummax cummin
        logcumsumexp softmax log_softmax softmin squeeze narrow select unflatten index_select gather
    """,
    (1, 0): "unbind",
    (1, -1): "sort argsort glu",
    (2, None): "norm vector_norm take_along_dim",
    (2, 0): "split chunk tensor_split",
    (2, 1): "normalize cosine_similarity",
    (2, -1): "topk kthvalue",
}
