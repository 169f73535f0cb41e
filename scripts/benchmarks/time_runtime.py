"""Run an exported vision tower in ONNX Runtime or OpenVINO, save its embeddings, and print the seconds that it took.

OpenVINO needs an older NumPy than latentlang, so this program runs with its own packages and imports none of ours.

Usage: time_runtime.py RUNTIME EXPORT_DIRECTORY PIXELS.npy EMBEDDINGS.npy
"""

import os
import sys
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

BATCH_SIZE = 4
# Of 0.5, 0.6, 0.8 and the default of 0.95, this gives the highest cosine.
SMOOTH_QUANT_ALPHA = 0.5

type Network = Callable[[np.ndarray], np.ndarray]


def split_batches(pixels: np.ndarray) -> list[np.ndarray]:
    return np.split(pixels, len(pixels) // BATCH_SIZE)


def load_onnxruntime(directory: Path, is_quantized: bool) -> Network:
    """Return the network in float32, or with dynamic int8 inputs and the 7-bit weights that work without VNNI."""
    from onnxruntime import InferenceSession
    from onnxruntime.quantization import quantize_dynamic

    with TemporaryDirectory() as temporary_directory:
        path = directory / "model.onnx"
        if is_quantized:
            quantized_path = Path(temporary_directory, "model.onnx")
            quantize_dynamic(path, quantized_path, ["MatMul"], per_channel=True, reduce_range=True)
            path = quantized_path
        session = InferenceSession(path)
    return lambda pixels: session.run(None, {"pixels": pixels})[0]


def load_openvino(directory: Path, is_quantized: bool) -> Network:
    """Return the network in OpenVINO's default precision, or in calibrated int8 with SmoothQuant."""
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
    import nncf
    import openvino

    model = openvino.Core().read_model(directory / "model.onnx")
    if is_quantized:
        batches = split_batches(np.load(directory / "calibration.npy"))
        parameters = nncf.AdvancedQuantizationParameters(
            smooth_quant_alphas=nncf.AdvancedSmoothQuantParameters(matmul=SMOOTH_QUANT_ALPHA),
            overflow_fix=nncf.OverflowFix.ENABLE,
        )
        model = nncf.quantize(
            model,
            nncf.Dataset(batches),
            subset_size=len(batches),
            model_type=nncf.ModelType.TRANSFORMER,
            advanced_parameters=parameters,
        )
    compiled_model = openvino.compile_model(model, "CPU")
    return lambda pixels: compiled_model(pixels)[0]


LOADERS: dict[str, Callable[[Path], Network]] = {
    "ONNX Runtime": partial(load_onnxruntime, is_quantized=False),
    "ONNX Runtime, dynamic int8": partial(load_onnxruntime, is_quantized=True),
    "OpenVINO": partial(load_openvino, is_quantized=False),
    "OpenVINO, calibrated int8": partial(load_openvino, is_quantized=True),
}


def main() -> None:
    runtime, directory, pixels_path, embeddings_path = sys.argv[1:]
    with redirect_stdout(sys.stderr):
        network = LOADERS[runtime](Path(directory))
    batches = split_batches(np.load(pixels_path))
    network(batches[0])
    start_time = time.perf_counter()
    embeddings = [network(batch) for batch in batches]
    print(time.perf_counter() - start_time)
    np.save(embeddings_path, np.concatenate(embeddings))


if __name__ == "__main__":
    main()
