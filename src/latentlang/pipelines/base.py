"""The base class of the package's pipelines."""

import os
from typing import Any, override

from transformers import Pipeline

from latentlang.models.common.saving import PrivatePushMixin

type Prediction = dict[str, Any]


class BasePipeline(PrivatePushMixin, Pipeline):
    """A pipeline whose only preprocessor is the model's processor."""

    _load_processor = True
    _load_tokenizer = False
    _load_image_processor = False
    _load_feature_extractor = False
    _load_video_processor = False

    @override
    def write_files(self, save_directory: str | os.PathLike[str], **kwargs: Any) -> None:
        """Save the model and the processor. `Pipeline.save_pretrained` would omit the processor."""
        self.model.save_pretrained(save_directory, **kwargs)
        self.processor.save_pretrained(save_directory, **kwargs)
