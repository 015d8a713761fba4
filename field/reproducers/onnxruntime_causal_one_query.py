"""onnxruntime: with is_causal, a past and one query, the new keys after that query are visible."""

import numpy as np
import onnxruntime
from onnx import helper

# With Q = K = 0 and V = I, the output is the weights. The query stands at key 1, after one past key.
zeros, identity = np.zeros((1, 1, 3, 3), np.float32), np.eye(3, dtype=np.float32)[None, None]
feeds = {"Q": zeros[:, :, :1], "K": zeros[:, :, 1:], "V": identity[:, :, 1:]}
feeds |= {"past_K": zeros[:, :, :1], "past_V": identity[:, :, :1]}
node = helper.make_node(
    "Attention", ["Q", "K", "V", "", "past_K", "past_V"], ["Y", "all_K", "all_V"], is_causal=1
)
types = {name: helper.np_dtype_to_tensor_dtype(x.dtype) for name, x in feeds.items()}
inputs = [helper.make_tensor_value_info(name, dtype, None) for name, dtype in types.items()]
outputs = [helper.make_tensor_value_info(name, types["Q"], None) for name in node.output]
graph = helper.make_graph([node], "attention", inputs, outputs)
model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 24)])

weights = onnxruntime.InferenceSession(model.SerializeToString()).run(["Y"], feeds)[0][0, 0]
np.testing.assert_allclose(weights, [[1 / 2, 1 / 2, 0]], atol=1e-6)
