"""Runs a pretrained sentence encoder in ONNX.

The encoder's files are kept among a feature's fitted arrays, so runs and bundles carry them.
"""

import os
import threading
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from jagline.batches.encode.keys import canonical_keys
from jagline.configs.common.errors import UserError
from jagline.configs.common.extras import require_extra

Arrays = Mapping[str, np.ndarray]

# all-MiniLM-L6-v2 (Wang et al. 2020; Reimers and Gurevych 2019), under Apache-2.0, with its weights in 8 bits.
_MINILM = "minilm"
_MINILM_REPOSITORY = "Xenova/all-MiniLM-L6-v2"
_MINILM_FILES = ("onnx/model_quantized.onnx", "tokenizer.json")
_FOLDER_FILES = ("model.onnx", "tokenizer.json")
# The names of the fitted arrays.
_GRAPH = "encoder_graph"
_TOKENIZER = "encoder_tokenizer"
_DIGEST = "encoder_digest"
_KNOWN_KEYS = "encoded_keys"  # the keys of the texts whose vectors are stored, in ascending order
_KNOWN_VECTORS = "encoded_vectors"

_MOST_TOKENS = 128
_CACHED_TEXTS = 1 << 17
# Encoders are cached by the digest of their files, since one process builds many `Encoder`s for the same model.
_encoders: dict[int, "SentenceEncoder"] = {}
_encoders_lock = threading.Lock()


class SentenceEncoder:
    """Encodes a text as the mean of its token vectors, scaled to length 1, in float16. Threads may share it."""

    def __init__(self, graph: bytes, tokenizer: str) -> None:
        require_extra("text", "A sentence encoder", "onnxruntime", "tokenizers")
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        import onnxruntime
        import tokenizers

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = 4
        self._cache: dict[str, np.ndarray] = {}
        try:
            self._session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
            self._tokenizer = tokenizers.Tokenizer.from_str(tokenizer).compile()
            self._truncation = tokenizers.Truncation(_MOST_TOKENS)
            self._inputs = [graph_input.name for graph_input in self._session.get_inputs()]
            self.width = len(self("a"))
        except Exception as error:  # ONNX Runtime's errors have no narrower base
            raise UserError(f"The sentence encoder cannot be run: {error!s:.300}") from None

    def __call__(self, text: str) -> np.ndarray:
        """Returns the text's vector.

        Texts are not batched, because 8-bit layers scale by their whole batch, and one row must not change another.
        """
        if (vector := self._cache.get(text)) is None:
            ids = np.array([self._tokenizer.encode(text, padding=None, truncation=self._truncation).ids], np.int64)
            inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
            output = self._session.run(None, {name: inputs[name] for name in self._inputs})[0]
            mean = output.reshape(-1, output.shape[-1]).mean(0)
            vector = (mean / max(np.linalg.norm(mean), 1e-9)).astype(np.float16)
            if len(self._cache) >= _CACHED_TEXTS:
                self._cache = {}
            self._cache[text] = vector
        return vector


def fetched(name: str, key: str) -> dict[str, np.ndarray]:
    """Returns the files of the encoder with this name, or in this folder, as arrays to store.

    `key` is the config key that named the encoder, for messages.
    """
    paths = _downloaded(key) if name == _MINILM else [Path(name, file) for file in _FOLDER_FILES]
    if not all(path.is_file() for path in paths):
        raise UserError(f"{key} must be {_MINILM}, or a folder with {' and '.join(_FOLDER_FILES)}, and is {name!r}.")
    graph, tokenizer = (np.fromfile(path, np.uint8) for path in paths)
    digest = xxhash.xxh3_64_intdigest(graph.tobytes() + tokenizer.tobytes())
    return {_GRAPH: graph, _TOKENIZER: tokenizer, _DIGEST: np.array([digest], np.uint64)}


def encoder_of(fitted: Arrays) -> SentenceEncoder:
    digest = int(fitted[_DIGEST][0])
    with _encoders_lock:
        if digest not in _encoders:
            _encoders[digest] = SentenceEncoder(fitted[_GRAPH].tobytes(), fitted[_TOKENIZER].tobytes().decode())
        return _encoders[digest]


def vectors(text: pa.Array, length: int, fitted: Arrays, width: int) -> np.ndarray:
    """Returns a [texts, width] matrix of the vectors of each text's first `length` characters.

    A missing text gets zeros. A text whose vector is stored in `fitted` is looked up, and not encoded again.
    """
    # The encoder is built even if every vector is stored, so that a missing package shows when the model loads, and not
    # at the first new text.
    encoder = encoder_of(fitted)
    text = pc.utf8_slice_codeunits(text, 0, length)
    keys, present = canonical_keys(text)
    matrix = np.zeros((len(text), width), np.float32)
    to_encode = np.ones(len(text), bool) if present is None else present.copy()
    known = fitted.get(_KNOWN_KEYS, ())
    if len(known):
        positions = np.minimum(np.searchsorted(known, keys), len(known) - 1)
        is_known = to_encode & (fitted[_KNOWN_KEYS][positions] == keys)
        matrix[is_known] = fitted[_KNOWN_VECTORS][positions[is_known]]
        to_encode &= ~is_known
    for row, cell in zip(np.flatnonzero(to_encode).tolist(), text.filter(to_encode).to_pylist(), strict=True):
        matrix[row] = encoder(cell)
    return matrix


def stored_vectors(text: pa.Array, length: int, fitted: Arrays, width: int) -> dict[str, np.ndarray]:
    """Returns arrays to add to `fitted`, so that `vectors` never has to encode these texts again."""
    distinct = pc.unique(pc.utf8_slice_codeunits(text, 0, length).drop_null())
    keys, _ = canonical_keys(distinct)
    order = np.argsort(keys)
    return {
        _KNOWN_KEYS: keys[order],
        _KNOWN_VECTORS: vectors(distinct.take(order), length, fitted, width).astype(np.float16),
    }


def _downloaded(key: str) -> list[Path]:
    require_extra("text", f"{key}={_MINILM}", "huggingface_hub", "onnxruntime", "tokenizers")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import hf_hub_download

    try:
        return [Path(hf_hub_download(_MINILM_REPOSITORY, file)) for file in _MINILM_FILES]
    except Exception as error:  # the client raises those of several HTTP libraries
        raise UserError(
            f"Cannot download {_MINILM_REPOSITORY} from Hugging Face ({type(error).__name__}). Without a network, set "
            f"{key} to a folder with its tokenizer.json, and its {_MINILM_FILES[0]} as model.onnx."
        ) from None
