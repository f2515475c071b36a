"""linear_topk from operators that ONNX has. Its TopK also gives ties to the lower index."""

import torch
from torch.nn import functional

from padless.ops import segments
from padless.ops.linear_topk import _reference
from padless.ops.linear_topk._call import TopK, TopKCall


def linear_topk(call: TopKCall) -> TopK:
    scores, excluded = _reference.all_scores(call), call.excluded
    if excluded is not None:
        outside = (excluded < 0) | (excluded >= call.weight.shape[0])
        excluded = segments.onnx.unless(outside, excluded)
    # ONNX gives NaN no rank, and a score of -inf must stay above the excluded ids.
    limits = torch.finfo(scores.dtype)
    keys = torch.where(scores.isnan(), torch.inf, scores.clamp(limits.min, limits.max))
    if excluded is not None:
        keys = keys.masked_fill(~_reference.allowed_ids(call, excluded), -torch.inf)
    rows = call.weight.shape[0]
    if not torch.fx.experimental.symbolic_shapes.statically_known_true(call.k <= rows):
        keys = functional.pad(keys, (0, call.k), value=-torch.inf)
    top, ids = keys.topk(call.k)
    return _reference.padded(call, scores.gather(1, ids.clamp_max(rows - 1)), ids, top > -torch.inf)
