"""onnxruntime: a (B, 1, 1, S) mask raises when there are several queries, though that shape broadcasts."""

import numpy as np
import onnxruntime
from onnx import helper

# With Q = K = 0 and V = I, the output is the weights.
zeros, identity = np.zeros((1, 1, 3, 3), np.float32), np.eye(3, dtype=np.float32)[None, None]
feeds = {"Q": zeros, "K": zeros, "V": identity, "mask": np.ones((1, 1, 1, 3), bool)}
node = helper.make_node("Attention", list(feeds), ["Y"])
types = {name: helper.np_dtype_to_tensor_dtype(x.dtype) for name, x in feeds.items()}
inputs = [helper.make_tensor_value_info(name, dtype, None) for name, dtype in types.items()]
outputs = [helper.make_tensor_value_info(name, types["Q"], None) for name in node.output]
graph = helper.make_graph([node], "attention", inputs, outputs)
model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 24)])

weights = onnxruntime.InferenceSession(model.SerializeToString()).run(["Y"], feeds)[0][0, 0]
np.testing.assert_allclose(weights, np.full((3, 3), 1 / 3), atol=1e-6)
