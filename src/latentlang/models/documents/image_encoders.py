"""Frozen encoders of a document's images.

Each has these attributes:

- `width`: the number of features of an image, or of a region.
- `shape`: the shape of one image's output.
- `spec`: all that the output depends on, except the weights. It is hashed into the keys of the feature cache.
"""

import math
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torchvision.ops import box_convert, roi_align
from torchvision.transforms.v2.functional import normalize, rgb_to_grayscale
from transformers import AutoImageProcessor, AutoModelForObjectDetection

from latentlang.models.common.dual_encoder import DualEncoder
from latentlang.models.common.layers import apply_linear
from latentlang.models.common.pretrained import (
    Backbone,
    fetch_network,
    get_network_spec,
    load_from_cache_first,
    rebuild_network,
)
from latentlang.utils.import_utils import import_optional_module

from .configuration_documents import DocumentConfig

_SIFT_DESCRIPTOR_SIZE = 128
_MAX_KEYPOINTS = 500
_MAX_KMEANS_DESCRIPTORS = 100_000
_PAPER_FEATURE_WIDTH = 1024  # Ma et al. 2021 give the SVM this many values for an image, from SIFT or from a detector
_COLOR_LEVEL_COUNT = 5  # for each channel


class SiftEncoder(nn.Module):
    """A bag of visual words: a histogram of SIFT descriptors over a codebook that k-means fits.

    Args:
        config: Unused. All image encoders have this signature.
    """

    width = _PAPER_FEATURE_WIDTH
    codebook: torch.Tensor

    def __init__(self, config: DocumentConfig) -> None:
        super().__init__()
        self.spec = _MAX_KEYPOINTS
        self.shape = (self.width,)
        self.register_buffer("codebook", torch.zeros(self.width, _SIFT_DESCRIPTOR_SIZE))

    @staticmethod
    def compute_descriptors(pixel_values: torch.Tensor) -> list[torch.Tensor]:
        """Detect and describe keypoints.

        Args:
            pixel_values: uint8, of shape (N, 3, H, W).

        Returns:
            For each image, a CPU tensor of shape (keypoint_count, 128). A blank image has no keypoints.
        """
        cv2 = import_optional_module("cv2", "opencv-python-headless", "documents")

        def describe_image(image: np.ndarray) -> torch.Tensor:
            _, descriptors = cv2.SIFT_create(_MAX_KEYPOINTS).detectAndCompute(image[0], None)
            if descriptors is None:
                descriptors = np.zeros((0, _SIFT_DESCRIPTOR_SIZE), np.float32)
            return torch.from_numpy(descriptors)

        grayscale_images = rgb_to_grayscale(pixel_values.cpu()).contiguous().numpy()
        with ThreadPoolExecutor(torch.get_num_threads()) as executor:
            return list(executor.map(describe_image, grayscale_images))

    def fit(self, batches: Iterable[torch.Tensor]) -> None:
        """Fit the codebook by k-means, on a uniform sample of the descriptors.

        Args:
            batches: The training images, as uint8 tensors of shape (N, 3, H, W).
        """
        # Reservoir sampling: keep the descriptors with the largest random keys.
        sample, keys = torch.zeros(0, _SIFT_DESCRIPTOR_SIZE), torch.zeros(0)
        for pixel_values in batches:
            descriptors = torch.cat(self.compute_descriptors(pixel_values))
            keys = torch.cat([keys, torch.rand(len(descriptors))])
            keys, kept_indices = keys.topk(min(_MAX_KMEANS_DESCRIPTORS, len(keys)))
            sample = torch.cat([sample, descriptors])[kept_indices]
        centers = sample.unique(dim=0)
        if len(centers) > self.width:
            kmeans_class = import_optional_module("sklearn.cluster", "scikit-learn").MiniBatchKMeans
            kmeans = kmeans_class(self.width, init="random", n_init=1, batch_size=4096, max_iter=10, random_state=0)
            centers = torch.from_numpy(kmeans.fit(sample.numpy()).cluster_centers_)
        self.codebook.zero_()
        self.codebook[: len(centers)] = centers

    def forward(self, pixel_values: torch.Tensor) -> torch.Tensor:
        """Count the descriptors that are nearest to each visual word.

        Args:
            pixel_values: uint8, of shape (N, 3, H, W).

        Returns:
            The counts, of shape (N, width).
        """
        codebook = self.codebook.float()  # a descriptor's squared norm overflows float16
        bias = -codebook.square().sum(1) / 2  # with this bias, the largest product is the smallest distance
        histograms = []
        for descriptors in self.compute_descriptors(pixel_values):
            nearest_words = apply_linear(descriptors.to(codebook), codebook, bias).argmax(1)
            histograms.append(nearest_words.bincount(minlength=self.width))
        return torch.stack(histograms).float()


class ColorHistogramEncoder(nn.Module):
    """A joint RGB histogram. It complements pretrained backbones, which are trained to be nearly invariant to color.

    Args:
        config: Unused. All image encoders have this signature.
    """

    spec = _COLOR_LEVEL_COUNT
    width = _COLOR_LEVEL_COUNT**3
    shape = (width,)

    def __init__(self, config: DocumentConfig) -> None:
        super().__init__()

    def forward(self, pixel_values: torch.Tensor) -> torch.Tensor:
        """Compute the histograms.

        Args:
            pixel_values: uint8, of shape (N, 3, H, W).

        Returns:
            The square root of the fraction of pixels in each bin, of shape (N, width).
        """
        red, green, blue = (pixel_values.flatten(2).long() * _COLOR_LEVEL_COUNT // 256).unbind(1)
        bin_indices = (red * _COLOR_LEVEL_COUNT + green) * _COLOR_LEVEL_COUNT + blue
        counts = torch.zeros(len(bin_indices), self.width, device=bin_indices.device)
        counts.scatter_add_(1, bin_indices, torch.ones_like(bin_indices).float())
        return (counts / bin_indices.shape[1]).sqrt()


class DetectorEncoder(nn.Module):
    """The features of the most confident detections of a pretrained object detector.

    Args:
        config: Its `detector` is fetched and recorded in `specs`, or else rebuilt from that record.
    """

    width = _PAPER_FEATURE_WIDTH

    def __init__(self, config: DocumentConfig) -> None:
        super().__init__()
        if "detector" in config.specs:
            self.network = rebuild_network(config.specs["detector"]["network"], AutoModelForObjectDetection)
        elif config.detector is None:
            raise ValueError("image_features includes 'detector', but the setting detector is None")
        else:
            self.network = fetch_network(config.detector, auto_class=AutoModelForObjectDetection)
            processor = load_from_cache_first(AutoImageProcessor.from_pretrained, config.detector)
            config.specs["detector"] = {
                "network": get_network_spec(self.network),
                "mean": list(processor.image_mean) if processor.do_normalize else [0] * 3,
                "std": list(processor.image_std) if processor.do_normalize else [1] * 3,
                "size": config.detector_size,
            }
        self.spec = config.specs["detector"]
        self.shape = (self.width,)

    def detect_objects(self, pixel_values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Detect R objects in each image, in descending order of confidence.

        Args:
            pixel_values: uint8, of shape (N, 3, H, W).

        Returns:
            The boxes (N, R, 4), as center and size relative to the image, and their features (N, R, D).
        """
        pixels = normalize(pixel_values / 255, self.spec["mean"], self.spec["std"]).to(self.network.dtype)
        if size := self.spec.get("size"):  # DETR was trained on at least 480 pixels, and detects little in fewer
            pixels = F.interpolate(pixels, (size, size), mode="bilinear")
        output = self.network(pixel_values=pixels.contiguous(memory_format=torch.channels_last))
        _, detection_count, class_count = output.logits.shape
        has_no_object_class = class_count > self.network.config.num_labels  # the last class of DETR and its variants
        class_scores = output.logits.softmax(2)[..., :-1] if has_no_object_class else output.logits
        order = class_scores.amax(2).argsort(dim=1, descending=True, stable=True)[..., None]
        features = output.last_hidden_state[:, -detection_count:]  # in YOLOS, the image's patches come first
        return output.pred_boxes.take_along_dim(order, 1), features.take_along_dim(order, 1)

    def forward(self, pixel_values: torch.Tensor) -> torch.Tensor:
        """Concatenate the features of the most confident detections.

        Args:
            pixel_values: uint8, of shape (N, 3, H, W).

        Returns:
            The features, truncated or padded to the shape (N, width).
        """
        _, features = self.detect_objects(pixel_values)
        detection_count = math.ceil(self.width / features.shape[2])
        features = features[:, :detection_count].flatten(1)
        return F.pad(features, (0, self.width - features.shape[1]))


class BackboneEncoder(nn.Module):
    """The global features of a pretrained backbone.

    Args:
        config: Its `backbone` is fetched and recorded in `specs`, or else rebuilt from that record.
    """

    def __init__(self, config: DocumentConfig) -> None:
        super().__init__()
        if spec := config.specs.get("backbone"):
            self.backbone = Backbone(spec, frozen=True)
        else:
            self.backbone = Backbone.create(config.backbone, config.image_size, pretrained=True, frozen=True)
        config.specs["backbone"] = self.backbone.spec
        self.spec: object = self.backbone.spec
        self.width = 2 * self.backbone.spec["width"]
        self.shape: tuple[int, ...] = (self.width,)

    def forward(self, pixel_values: torch.Tensor) -> torch.Tensor:
        """Concatenate the backbone's pooled output and the mean of its feature map.

        Args:
            pixel_values: uint8, of shape (N, 3, H, W).

        Returns:
            The features, of shape (N, width).
        """
        pooled_output, feature_map = self.backbone(pixel_values)
        return torch.cat([pooled_output, feature_map.mean((2, 3))], 1)


class ImageEmbeddingEncoder(nn.Module):
    """The image embeddings of a `DualEncoder`, such as SigLIP. They share their cache with `PhotosModel`.

    Args:
        config: A config that has an `image_text_encoder`.
    """

    def __init__(self, config: DocumentConfig) -> None:
        super().__init__()
        self.spec = config.specs["image_text_encoder"]
        self.width = self.spec["width"]
        self.shape = (self.width,)
        self._dual_encoder: DualEncoder | None = None

    def get_fingerprint(self, device: torch.device) -> str:
        """Identify the embeddings in the feature cache, without loading the weights.

        Args:
            device: The device, which determines the precision.

        Returns:
            The dual encoder's `image_fingerprint`.
        """
        return DualEncoder(self.spec, "auto", device).image_fingerprint

    def forward(self, pixel_values: torch.Tensor) -> torch.Tensor:
        """Embed images.

        Args:
            pixel_values: uint8, of shape (N, 3, H, W).

        Returns:
            float16 unit vectors, of shape (N, width).
        """
        self._dual_encoder = DualEncoder.get_or_create(self._dual_encoder, self.spec, "auto", pixel_values.device)
        return self._dual_encoder.embed_images(pixel_values).half()


def create_backbone_encoder(config: DocumentConfig) -> nn.Module:
    """Create the encoder of the image feature "backbone".

    Args:
        config: The model's configuration.

    Returns:
        An `ImageEmbeddingEncoder` if `backbone` is an image-text encoder, and otherwise a `BackboneEncoder`.
    """
    return ImageEmbeddingEncoder(config) if config.image_text_encoder else BackboneEncoder(config)


class RegionEncoder(BackboneEncoder):
    """VL-BERT's regions: the whole image, then the most confident boxes of the detector.

    Args:
        config: The model's configuration. Without a `detector`, the whole image is the only region.
        box_count: The number of detected boxes for each image.
    """

    def __init__(self, config: DocumentConfig, box_count: int) -> None:
        super().__init__(config)
        self.detector = DetectorEncoder(config) if config.detector else None
        self.region_count = 1 + box_count if self.detector else 1
        self.width = self.backbone.spec["width"]
        self.spec = [self.spec, self.detector.spec if self.detector else None, self.region_count]
        self.shape = (self.region_count, 4 + self.width)

    def forward(self, pixel_values: torch.Tensor) -> torch.Tensor:
        """Pool the backbone's feature map over each region.

        Args:
            pixel_values: uint8, of shape (N, 3, H, W).

        Returns:
            Each region's center and size relative to the image, then its features: (N, region_count, 4 + width).
        """
        pooled_output, feature_map = self.backbone(pixel_values)
        image_boxes = pooled_output.new_tensor([0.5, 0.5, 1, 1]).expand(len(pooled_output), 4)
        image_regions = torch.cat([image_boxes, pooled_output], 1)[:, None]
        if self.detector is None:
            return image_regions
        boxes, _ = self.detector.detect_objects(pixel_values)
        boxes = boxes[:, : self.region_count - 1]
        corners = list(box_convert(boxes.float(), "cxcywh", "xyxy"))
        side = feature_map.shape[2]
        box_features = roi_align(feature_map.float().contiguous(), corners, 1, spatial_scale=side, aligned=True)
        box_regions = torch.cat([boxes, box_features.view(*boxes.shape[:2], -1)], 2)
        return torch.cat([image_regions, box_regions], 1)
