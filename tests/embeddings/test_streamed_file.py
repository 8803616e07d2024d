import numpy as np
import xxhash

from jagline.embeddings.checkpoint.streamed_file import StreamedFile


def test_a_streamed_file_holds_and_hashes_every_byte_across_its_runs(tmp_path):
    rng = np.random.default_rng(0)
    parts = [b"head", rng.integers(0, 2**62, 9_000_001), b"", rng.bytes(20 << 20), rng.bytes(20 << 20), b"tail"]
    whole = b"".join(map(bytes, map(memoryview, parts)))
    with StreamedFile(tmp_path / "file") as file:
        assert sum(map(file.write, parts)) == file.tell() == len(whole)
    assert xxhash.xxh3_128_hexdigest((tmp_path / "file").read_bytes()) == xxhash.xxh3_128_hexdigest(whole)
    assert file.digest.hexdigest() == xxhash.xxh3_128_hexdigest(whole)
