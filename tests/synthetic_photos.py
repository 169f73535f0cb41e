"""Synthetic features for the shipped model: each image is the mean photograph plus the vectors of a few phrases."""

from pathlib import Path

import torch
from torch.nn import functional as F

import latentlang
from latentlang.models.auto import load_pipeline
from latentlang.models.photos.image_features import PATCH_COUNT, ImageFeatures, pack_features

DISTRACTORS = [
    *("a pizza", "a church", "a violin", "an anchor", "a laptop"),
    *("a volcano", "a teapot", "a lighthouse", "a tractor", "a crab"),
]
WIDTH = 768


class SyntheticPhotos:
    """Writes one-pixel images, and replaces the model's encoder by a lookup of their synthetic features."""

    def __init__(self, directory):
        self.directory, self.pipeline, self.records = directory, load_pipeline("photos"), []
        self.model, self.generator = self.pipeline.model, torch.Generator().manual_seed(0)
        self.model.frozen_features = lambda pixel_values: torch.stack(list(map(self._look_up_record, pixel_values)))
        self.model.encode_phrases = lambda phrases, *_: self.get_vectors(phrases) + self.model.vocabulary.mean
        # The mean photograph has a component of "a person".
        [person] = 0.1 * F.normalize(self.get_vectors(["a person"]))
        self.base_embedding = self.model.world.mean_embedding - person
        self.base_patch = self.model.world.cell_mean - self.model.basis @ person

    def _look_up_record(self, pixels):
        return self.records[256 * int(pixels[0, 0, 0]) + int(pixels[1, 0, 0])]

    def _sample_noise(self, *shape):
        return F.normalize(torch.randn(*shape, generator=self.generator), dim=-1)

    def _write_image(self, record):
        path = self.directory / f"{len(self.records)}.ppm"
        path.write_bytes(b"P6 1 1 255 " + len(self.records).to_bytes(2) + b"\0")
        self.records.append(record)
        return str(path)

    def get_vectors(self, phrases):
        return self.model.vocabulary.get_vectors([self.model.vocabulary.phrase_ids[phrase] for phrase in phrases])

    def get_features(self, paths):
        return ImageFeatures(torch.stack([self.records[int(Path(path).stem)] for path in paths]), WIDTH)

    def create_image(self, subject, small_object=None, patch_index=8, texture=0, noise=0.25):
        """`subject` fills the central patches, `small_object` one patch, and `texture` shifts the token statistics."""
        basis = self.model.basis
        phrases = subject.split(" and ")
        direction = F.normalize(self.get_vectors(phrases)).sum(0) / len(phrases) ** 0.5
        embedding = F.normalize(self.base_embedding + 0.3 * direction + noise * self._sample_noise(WIDTH), dim=0)
        patches = self.base_patch + 0.15 * self._sample_noise(PATCH_COUNT, len(basis))
        patches.view(7, 7, -1)[2:5, 2:5] += 0.3 * basis @ direction
        if small_object:
            patches[patch_index] += 0.4 * basis @ F.normalize(self.get_vectors([small_object]))[0]
        statistics = 0.7 + 2 * self._sample_noise(1, 3, WIDTH)
        statistics[:, 0, :200] += texture
        return self._write_image(pack_features(embedding[None], patches[None], statistics)[0])

    def create_images(self, subject, count, small_object=None, **kwargs):
        return [self.create_image(subject, small_object, **kwargs) for _ in range(count)]

    def create_distractors(self, count):
        return [self.create_image(DISTRACTORS[index % len(DISTRACTORS)]) for index in range(count)]

    def create_near_duplicates(self, path, count, noise=0.04):
        image = self.get_features([path])
        paths = []
        for _ in range(count):
            [embedding] = F.normalize(image.global_embeddings + noise * self._sample_noise(WIDTH))
            record = torch.cat([embedding.half().view(torch.int8), image.records[0, 2 * WIDTH :]])
            paths.append(self._write_image(record))
        return paths

    def search(self, paths, **kwargs):
        library = latentlang.Library(paths, self.pipeline)
        return {result["query"]: result for result in library.search(library.teach(**kwargs))}

    def find_matches(self, paths, **kwargs):
        return {path for path, result in self.search(paths, **kwargs).items() if result["label"]}
