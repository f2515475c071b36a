import torch

from padless._backend import native
from padless.ops.linear_topk._call import TopK, TopKCall


def run(call: TopKCall, out: TopK) -> None:
    native().linear_topk(call, out.scores, out.ids, torch.get_num_threads())
