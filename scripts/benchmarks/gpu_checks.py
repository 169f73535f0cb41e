"""The checks of `scripts/check_gpu`. Each runs in its own process, and returns a JSON object or raises."""

import json
import os
import platform
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import inputs
import pytest
import torch
from accelerate.commands.launch import launch_command, launch_command_parser
from accelerate.utils.other import get_free_port
from time_encoding import EncodeFunction, load_dataloader_baseline
from timing import StepTimer, create_profilers, read_synchronized_clock
from training_steps import measure_baseline_step, prepare_trainer_step
from workloads import create_output_directory, use_empty_cache

import latentlang
from latentlang.models.auto import choose_device, load_pipeline
from latentlang.models.common.dual_encoder import fetch_encoder_spec
from latentlang.models.common.pretrained import has_fast_bf16

ROOT = Path(__file__).absolute().parents[2]
LIBRARIES = ("torch", "torchvision", "transformers", "accelerate", "timm", "pillow")

type CheckResult = dict[str, Any]
type Check = Callable[[], CheckResult]


@dataclass
class CheckSizes:
    """The sizes of the workloads. The defaults are those of the papers and of SigLIP 2 base."""

    feature_episode_count: int = 2000
    feature_batch_size: int = 100
    feature_step_count: int = 300
    image_episode_count: int = 500
    image_batch_size: int = 32
    image_step_count: int = 90
    image_sizes: tuple[int, ...] = (64, 224)
    launched_recipes: tuple[str, ...] = ("relational", "l3-resnet18", "lsl-vgg16")
    launched_step_count: int = 30  # more than the 16 in which the fp16 loss scale can fall to 1
    encoder_layer_count: int = 12
    jpeg_counts: tuple[tuple[str, int], ...] = (("small", 8192), ("12 MP", 1024))
    dataloader_batch_size: int = 32


TINY_SIZES = CheckSizes(
    feature_episode_count=20,
    feature_batch_size=2,
    feature_step_count=2,
    image_episode_count=20,
    image_batch_size=1,
    image_step_count=2,
    image_sizes=(16,),
    launched_recipes=("relational",),
    launched_step_count=2,
    encoder_layer_count=1,
    jpeg_counts=(("small", 2),),
    dataloader_batch_size=1,
)


def describe_machine() -> CheckResult:
    device = torch.zeros(1, device=choose_device()).device  # allocating fails if CUDA cannot be initialized
    return {
        "device": torch.cuda.get_device_name() if device.type == "cuda" else device.type,
        "gpu_count": torch.cuda.device_count(),
        "cpu_count": os.process_cpu_count(),
        "torch_thread_count": torch.get_num_threads(),
        "bf16": has_fast_bf16(use_cpu=device.type == "cpu"),
        "versions": {"python": platform.python_version(), "latentlang": latentlang.__version__}
        | {"cuda": torch.version.cuda, "cudnn": torch.backends.cudnn.version()}
        | {name: version(name) for name in LIBRARIES},
    }


def run_gpu_tests() -> CheckResult:
    # As errors, warnings would stop pytest: it warns that it cannot rewrite the plugins that are already imported.
    options = ["-q", "--tb=short", "-W", "default", "-p", "no:cacheprovider"]
    if exit_code := pytest.main([*options, str(ROOT / "tests/training/test_gpu.py")]):
        raise RuntimeError(f"pytest returned {exit_code!r}")
    return {}


def launch_training(precision: str, gpu_count: int, sizes: CheckSizes) -> CheckResult:
    """Train under `accelerate launch` with one rank for each GPU. Even a single rank has a process group."""
    result_path = create_output_directory().absolute() / "result.json"
    arguments = ["--config_file", ROOT / "scripts/accelerate/multi_gpu.yaml", "--mixed_precision", precision]
    arguments += ["--num_processes", max(1, gpu_count), "--main_process_port", get_free_port()]
    arguments += [Path(__file__).with_name("launched_training.py"), result_path, sizes.launched_step_count]
    for recipe in sizes.launched_recipes:
        file_format = "features" if "vgg16" in recipe else "parquet"
        arguments.append(f"{recipe}={inputs.build_episodes(file_format, sizes.image_episode_count)}")
    launch_command(launch_command_parser().parse_args(list(map(str, arguments))))
    result = json.loads(result_path.read_bytes())
    if gpu_count and (result["backend"], result["world_size"]) != ("nccl", gpu_count):
        raise RuntimeError(f"Expected backend=nccl and world_size={gpu_count}, got {result}")
    return result


def compare_steps(
    method: str, image_size: int | None, bf16: bool, sizes: CheckSizes, profile_path: Path | None
) -> CheckResult:
    """Time a step of "l3" or "lsl", on stored features or, with `image_size`, on a ResNet18."""
    if image_size:
        recipe, overrides = f"{method}-resnet18", {"image_size": image_size}
        data = inputs.build_episodes("parquet", sizes.image_episode_count)
        batch_size, step_count = sizes.image_batch_size, sizes.image_step_count
    else:
        recipe, overrides = f"{method}-vgg16", {}
        data = inputs.build_episodes("features", sizes.feature_episode_count)
        batch_size, step_count = sizes.feature_batch_size, sizes.feature_step_count
    baseline_seconds = measure_baseline_step(method, batch_size, StepTimer(step_count), image_size, bf16)
    timer = StepTimer(step_count, create_profilers(profile_path, f"steps of {recipe} {overrides}"))
    seconds = prepare_trainer_step(recipe, data, batch_size, timer, bf16=bf16, **overrides)()
    return {"batch_size": batch_size} | _format_comparison(seconds, baseline_seconds)


def compare_encoding(
    jpeg_type: str, image_count: int, bf16: bool, sizes: CheckSizes, profile_path: Path | None
) -> CheckResult:
    """Time the first pass over JPEGs, once the encoder is loaded. Ours includes hashing them and writing the cache."""
    files = sorted(inputs.build_distinct_jpegs(jpeg_type, image_count).iterdir())
    encoder_directory = str(inputs.build_random_encoder(sizes.encoder_layer_count))
    precision = "bfloat16" if bf16 else "float32"
    encoder_spec = fetch_encoder_spec(encoder_directory)
    pipeline = load_pipeline(latentlang.PHOTOS_MODEL, encoder_spec=encoder_spec, precision=precision)

    def cache_features(files: list[Path]) -> None:
        digests, errors = use_empty_cache(pipeline.create_feature_extractor)().cache_images(files)
        if len(set(digests.values())) != len(files):
            raise RuntimeError(f"Expected {len(files)} distinct images to be encoded. Errors: {errors}")

    def measure_encoding(encode_files: EncodeFunction) -> float:
        encode_files(files[: len(files) // 4 + 1])
        start_time = read_synchronized_clock()
        encode_files(files)
        return read_synchronized_clock() - start_time

    seconds = measure_encoding(cache_features)
    for profiler in create_profilers(profile_path, f"encoding of {jpeg_type} JPEGs"):
        with profiler():
            cache_features(files[:512])
    baseline = load_dataloader_baseline(encoder_directory, precision, sizes.dataloader_batch_size)
    return {"image_count": image_count} | _format_comparison(seconds, measure_encoding(baseline))


def _format_comparison(seconds: float, baseline_seconds: float) -> CheckResult:
    return {"seconds": seconds, "baseline_seconds": baseline_seconds, "speedup": baseline_seconds / seconds}


def create_checks(machine: CheckResult, sizes: CheckSizes, profile_path: Path | None) -> dict[str, Check]:
    """Return the checks by name, for the result of `describe_machine`."""
    gpu_count = machine["gpu_count"]
    options = {"bf16": machine["bf16"], "sizes": sizes, "profile_path": profile_path}
    checks: dict[str, Check] = {"tests": run_gpu_tests}
    for method in ("l3", "lsl"):
        checks[f"step {method}"] = partial(compare_steps, method, None, **options)
    for image_size in sizes.image_sizes:
        checks[f"step resnet18, {image_size} px"] = partial(compare_steps, "l3", image_size, **options)
    for jpeg_type, image_count in sizes.jpeg_counts:
        checks[f"encode {jpeg_type} JPEGs"] = partial(compare_encoding, jpeg_type, image_count, **options)
    gpu_precisions = ["bf16", "fp16"] if machine["bf16"] else ["fp16"]
    for precision in gpu_precisions if gpu_count else ["no"]:
        checks[f"launch, mixed_precision={precision}"] = partial(launch_training, precision, gpu_count, sizes)
    return checks
