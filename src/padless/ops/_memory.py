import torch
from torch import Tensor

from padless._backend import backend_for, native


def prefer_huge_pages(table: Tensor) -> Tensor:
    """Ask for huge pages under a table that is not yet written, so rows cost fewer TLB misses."""
    plain = type(table) in (Tensor, torch.nn.Parameter) and table.is_cpu and table.is_contiguous()
    if plain and table.nbytes >= 2**22 and backend_for("cpu") != "reference":
        native().prefer_huge_pages(table.detach().view(-1).view(torch.uint8))
    return table
