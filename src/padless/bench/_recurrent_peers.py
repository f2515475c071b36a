"""The ways to run a torch LSTM or GRU over sequences of different lengths without padless."""

import functools
import importlib.util
import logging
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import rnn

from padless.bench._harness import Call

BUCKET_COUNTS = (2, 4, 8, 16)


def step(
    module: nn.Module, run: Callable[[], Sequence[Tensor]], inputs: list[Tensor], train: bool
) -> Call:
    """`run` without autograd, or with a backward pass to `inputs` and the weights."""
    if not train:
        return torch.no_grad()(run)
    leaves = [*(x.requires_grad_() for x in inputs), *module.parameters()]
    with torch.no_grad():
        upstream = [torch.randn_like(output) for output in run()]
    return lambda: torch.autograd.grad(run(), leaves, upstream)


def packed(module: nn.Module, rows: Sequence[Tensor], train: bool) -> Call:
    batch = rnn.pack_sequence(list(rows), enforce_sorted=False)
    return step(module, lambda: [module(batch)[0].data], [batch.data], train)


def bucketed(module: nn.Module, rows: Sequence[Tensor], train: bool, buckets: int) -> Call:
    """Sort by length and pad each of `buckets` groups. One bucket is plain padding."""
    groups = [rnn.pad_sequence(group) for group in by_length(rows, buckets)]
    return step(module, lambda: [module(group)[0] for group in groups], groups, train)


def by_length(rows: Sequence[Tensor], buckets: int) -> list[list[Tensor]]:
    rows = sorted(rows, key=len)
    size = -(-len(rows) // buckets)
    return [rows[i : i + size] for i in range(0, len(rows), size)]


def has_onnx_runtime() -> bool:
    return all(importlib.util.find_spec(name) for name in ("onnx", "onnxruntime"))


def add_onnx_runtime(
    calls: dict[str, Call], module: Any, feed: dict[str, Tensor]
) -> dict[str, str]:
    """Enter ONNX Runtime in a float32 race on the CPU. Returns a note if it is not installed."""
    if not feed["x"].is_cpu or feed["x"].dtype != torch.float32:
        return {}
    if not has_onnx_runtime():
        return {"ONNX Runtime": "skipped: not installed"}
    calls["ONNX Runtime"] = onnx_runtime(module, feed)(feed)
    return {}


def onnx_runtime(
    module: Any, feed: dict[str, Tensor], int8: bool = False
) -> Callable[[dict[str, Tensor]], Callable[[], list[Any]]]:
    """One layer as ONNX's own operator. `feed` holds some of x, lengths, h0 and c0.

    Returns:
        A function from a feed of those inputs, at any batch size and length, to a call on it.
    """
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    lstm = module.mode == "LSTM"
    order = [0, 3, 1, 2] if lstm else [1, 0, 2]  # ONNX has i, o, f, c and z, r, n

    def reordered(*names: str) -> Any:
        parts = [getattr(module, name).detach().chunk(len(order)) for name in names]
        return torch.cat([part[gate] for part in parts for gate in order])[None].numpy()

    weights = {
        "w": reordered("weight_ih_l0"),
        "r": reordered("weight_hh_l0"),
        "b": reordered("bias_ih_l0", "bias_hh_l0"),
    }
    arrays = _arrays(feed)
    optional = ["lengths", "h0", "c0"] if lstm else ["lengths", "h0"]
    outputs = ["y", "h", "c"] if lstm else ["y", "h"]
    options: dict[str, Any] = {} if lstm else {"linear_before_reset": 1}
    node = helper.make_node(
        module.mode,
        ["x", *weights, *(name if name in feed else "" for name in optional)],
        outputs,
        hidden_size=module.hidden_size,
        **options,
    )
    graph = helper.make_graph(
        [node],
        "peer",
        [
            helper.make_tensor_value_info(
                name, helper.np_dtype_to_tensor_dtype(a.dtype), [None] * a.ndim
            )
            for name, a in arrays.items()
        ],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs],
        [numpy_helper.from_array(array, name) for name, array in weights.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 14)], ir_version=8)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    # Its threads would otherwise go on spinning while the next contender is timed.
    settings.add_session_config_entry("session.force_spinning_stop", "1")
    serialized = _quantized(model) if int8 else model.SerializeToString()
    session = onnxruntime.InferenceSession(serialized, settings)
    return lambda given: functools.partial(session.run, outputs, _arrays(given))


def _arrays(feed: dict[str, Tensor]) -> dict[str, Any]:
    return {name: tensor.detach().numpy() for name, tensor in feed.items()}


def _quantized(model: Any) -> bytes:
    """With 7-bit weights: with 8, ONNX Runtime's products saturate on a CPU without VNNI."""
    from onnxruntime.quantization import QuantType, quantize_dynamic

    with tempfile.TemporaryDirectory() as folder:
        path, disabled = Path(folder, "int8.onnx"), logging.root.manager.disable
        logging.disable(logging.WARNING)  # its advice to preprocess a graph of one node
        try:
            quantize_dynamic(model, path, weight_type=QuantType.QInt8, reduce_range=True)
        finally:
            logging.disable(disabled)
        return path.read_bytes()
