import subprocess
import sys


def test_encoders_import_no_decoding_or_storage_library():
    """benchmarks/gpu.py runs on GPU machines that have only torch, transformers and numpy."""
    script = (
        "import sys; from embedstore.encoders import inference, loading, training; "
        "print(*sys.modules)"
    )
    process = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    imported_modules = set(process.stdout.split())
    assert not imported_modules & {"pandas", "pyarrow", "av", "zarr", "h5py", "xxhash", "faiss"}
