"""A tiny sentence encoder, in the files that real ones come in."""

import json

import numpy as np

WORDS = ["[UNK]", "kettle", "teapot", "boiler", "tent", "kayak", "canoe"]
VECTORS = np.array([[0, 0, 1], [1, 0, 0], [1, 0.1, 0], [1, 0, 0.1], [0, 1, 0], [0.1, 1, 0], [0, 1, 0.1]], np.float32)


def write_encoder(folder):
    from onnx import TensorProto, helper, numpy_helper

    graph = helper.make_graph(
        [helper.make_node("Gather", ["table", "input_ids"], ["hidden"])],
        "encoder",
        [helper.make_tensor_value_info("input_ids", TensorProto.INT64, ["batch", "tokens"])],
        [helper.make_tensor_value_info("hidden", TensorProto.FLOAT, ["batch", "tokens", 3])],
        [numpy_helper.from_array(VECTORS, "table")],
    )
    folder.mkdir()
    model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)])
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "vocab": {word: n for n, word in enumerate(WORDS)}, "unk_token": WORDS[0]},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return str(folder)
