"""onnx's reference evaluator: qk_matmul_output in mode 0 is soft-capped, where the schema says raw."""

import numpy as np
from onnx import TensorProto, helper
from onnx.reference import ReferenceEvaluator

feeds = dict.fromkeys("QKV", np.full((1, 1, 1, 1), 3, np.float32))
node = helper.make_node("Attention", list(feeds), ["Y", "", "", "QK"], softcap=1.0, qk_matmul_output_mode=0)
inputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in feeds]
outputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in ("Y", "QK")]
graph = helper.make_graph([node], "attention", inputs, outputs)
model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 24)])

scores = ReferenceEvaluator(model).run(["QK"], feeds)[0]
np.testing.assert_allclose(scores, 3 * 3, atol=1e-6)
