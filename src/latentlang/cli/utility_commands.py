"""The commands for datasets, the Hub, the web app and the cache: `data`, `push`, `demo` and `cache`."""

import argparse
import signal
from pathlib import Path
from typing import override

from latentlang import PHOTOS_MODEL, SHAPEWORLD_MODEL

from .arguments import Command, add_key_value_argument

_CACHE_FILE_PATTERNS = ("*.sqlite", "*.sqlite-journal", "*.rows", "*.lock")


class DataCommand(Command):
    """Generate a dataset as Parquet files."""

    name = "data"
    loads_model = False

    @staticmethod
    @override
    def add_arguments(parser: argparse.ArgumentParser) -> None:
        subparsers = parser.add_subparsers(dest="dataset", required=True, metavar="DATASET")
        _add_shapeworld_arguments(subparsers.add_parser("shapeworld", help="few-shot episodes of coloured shapes"))
        _add_shinra_arguments(subparsers.add_parser("shinra", help="Wikipedia pages with SHINRA2020-ML labels"))

    @override
    def run(self) -> None:
        row_counts = self._generate_shapeworld() if self.args.dataset == "shapeworld" else self._build_shinra()
        for split, row_count in row_counts.items():
            print(f"{self.args.output_dir / split}.parquet  {row_count} rows", file=self.stdout)

    def _generate_shapeworld(self) -> dict[str, int]:
        from latentlang.data.shapeworld.episodes import SPLIT_SIZES
        from latentlang.hub.datasets import save_shapeworld

        args = self.args
        sizes = dict(SPLIT_SIZES)
        for split, size in args.sizes:
            if not size.isdigit():
                raise ValueError(f"--sizes {split} must be a non-negative integer, not {size!r}")
            sizes[split] = int(size)
        return save_shapeworld(
            args.output_dir,
            args.num_proc,
            sizes=sizes,
            seed=args.seed,
            shots=args.shots,
            image_size=args.image_size,
            checked_negatives=args.checked_negatives,
        )

    def _build_shinra(self) -> dict[str, int]:
        from latentlang.data.shinra import build_shinra

        args = self.args
        return build_shinra(args.labels, args.pages, args.output_dir, args.zim, args.sample, args.seed)


def _add_shapeworld_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output_dir", type=Path, required=True, metavar="DIR", help="the output directory")
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="the random seed")
    add_key_value_argument(parser, "--sizes", "SPLIT=N", "episodes per split, 0 to omit it (default: as in the papers)")
    parser.add_argument("--shots", type=int, default=4, metavar="N", help="support images per episode")
    parser.add_argument("--image_size", type=int, default=64, metavar="PIXELS", help="the side of each image")
    parser.add_argument(
        "--checked_negatives", action="store_true", help="ensure that no negative query matches (the papers do not)"
    )
    parser.add_argument(
        "--num_proc", type=int, metavar="N", help="worker processes, which do not affect the data (default: 1)"
    )


def _add_shinra_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--labels", type=Path, required=True, metavar="FILE", help="LANG_ENEW_LIST.json")
    parser.add_argument(
        "--pages",
        type=Path,
        required=True,
        metavar="FILE",
        help="the cirrussearch content dump, which is streamed: only the labels are held in memory",
    )
    parser.add_argument(
        "--zim",
        type=Path,
        metavar="FILE",
        help="a ZIM archive of images: up to 4 per page, matched by the file names in its markup or else by its title. "
        "SVG is skipped. Requires Python 3.14 and the zim extra (GPL)",
    )
    parser.add_argument("--sample", type=int, metavar="N", help="pages to sample; the paper uses 30000 (default: all)")
    parser.add_argument("--output_dir", type=Path, required=True, metavar="DIR", help="the output directory")
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="the random seed")


class PushCommand(Command):
    """Upload a trained or exported model, a generated dataset or a saved concept to the Hugging Face Hub."""

    name = "push"
    loads_model = False

    @staticmethod
    @override
    def add_arguments(parser: argparse.ArgumentParser) -> None:
        parser.add_argument("path", type=Path, metavar="DIR|FILE", help="the model, dataset or concept")
        parser.add_argument("repo_id", metavar="REPO_ID", help="the repository, such as your-name/l3")
        parser.add_argument("--public", action="store_true", help="make the repository public (default: private)")
        parser.add_argument("--revision", metavar="BRANCH", help="commit to this branch, which is created if needed")
        parser.add_argument("--create_pr", action="store_true", help="open a pull request instead of committing")

    @override
    def run(self) -> None:
        args = self.args
        options = {"private": not args.public, "revision": args.revision, "create_pr": args.create_pr}
        if args.path.is_file():
            from latentlang.models.few_shot.concept import Concept

            url = Concept.load(args.path).push_to_hub(args.repo_id, **options)
        else:
            from latentlang.hub.push import push_directory

            url = push_directory(args.path, args.repo_id, **options)
        print(url, file=self.stdout)


class DemoCommand(Command):
    """Serve a web app for labelling images, fitting a classifier and browsing its predictions.

    MODEL is used in both tabs. Controls that it does not support are hidden.
    """

    name = "demo"

    @staticmethod
    @override
    def add_arguments(parser: argparse.ArgumentParser) -> None:
        parser.add_argument(
            "model", nargs="?", metavar="MODEL", help="default: the bundled models for photographs and ShapeWorld"
        )
        parser.add_argument("--images", type=Path, metavar="FOLDER", help="a directory to search recursively")
        parser.add_argument("--host", default="127.0.0.1", help="default: 127.0.0.1, which serves this machine only")
        parser.add_argument("--port", type=int, help="default: 7860, or the next free port")
        parser.add_argument(
            "--work_dir",
            type=Path,
            metavar="DIR",
            help="stores concepts and uploads (default: the user data directory)",
        )

    @override
    def run(self) -> None:
        from latentlang.utils.import_utils import import_optional_module

        args = self.args
        for package in ("fastapi", "uvicorn"):
            import_optional_module(package, package, "demo")
        work_directory = args.work_dir
        if work_directory is None:
            platformdirs = import_optional_module("platformdirs", "platformdirs", "demo")
            work_directory = platformdirs.user_data_path("latentlang", appauthor=False)
        from latentlang.demo import server
        from latentlang.search.concept_spec import resolve_pipeline

        photo_pipeline = resolve_pipeline(args.model or PHOTOS_MODEL, None, args.device)
        shapeworld_pipeline = resolve_pipeline(args.model or SHAPEWORLD_MODEL, None, args.device)
        workspaces = server.create_workspaces(photo_pipeline, shapeworld_pipeline, args.images, work_directory)
        authentication = server.TokenAuthentication()
        app = server.build_app(workspaces, authentication, args.host)

        signal.signal(signal.SIGTERM, signal.default_int_handler)  # Shut down gracefully, as on Ctrl-C.
        with server.create_listener(args.host, args.port) as listener:
            work_directory.mkdir(mode=0o700, parents=True, exist_ok=True)  # Uploads are private to this user.
            login_url = authentication.build_login_url(server.get_server_url(listener))
            print(f"Open {login_url} in a browser. Your work is saved in {work_directory}", flush=True)
            server.create_server(app).run([listener])


class CacheCommand(Command):
    """Print the disk usage of the cached image and text features, or delete them."""

    name = "cache"
    loads_model = False

    @staticmethod
    @override
    def add_arguments(parser: argparse.ArgumentParser) -> None:
        parser.add_argument("--clear", action="store_true", help="delete the features, which are recomputed on demand")

    @override
    def run(self) -> None:
        from latentlang.utils.caching import get_cache_directory

        cache_directory = get_cache_directory("features", create=False)
        files = [file for pattern in _CACHE_FILE_PATTERNS for file in cache_directory.glob(pattern)]
        megabytes = sum(file.stat().st_size for file in files) / 1e6
        summary = f"{megabytes:,.1f} MB of features"
        if self.args.clear:
            for file in files:
                file.unlink()
            summary = f"deleted {summary}"
        print(f"{cache_directory}: {summary}", file=self.stdout)
