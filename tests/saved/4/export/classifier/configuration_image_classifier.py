"""Configuration of an exported classifier. This file is copied into each export, so it must not import latentlang."""

import os
from dataclasses import field
from pathlib import Path
from typing import Any, ClassVar, override

from huggingface_hub import HfApi
from huggingface_hub.dataclasses import strict
from transformers import AutoConfig, PreTrainedConfig


class PrivateByDefaultMixin:
    """Makes a transformers class push to a private repository, since fitted weights can reveal a labeled image."""

    def push_to_hub(self, repo_id: str, *, private: bool | None = True, **kwargs: Any) -> Any:
        """Upload the object.

        Args:
            repo_id: The target repository, which is created if it does not exist.
            private: The repository must be private unless this is `False`.
            **kwargs: The keywords of transformers' `push_to_hub`.

        Returns:
            The commit.
        """
        if private is not False:
            _ensure_private_repository(repo_id, kwargs.get("token"))
        return super().push_to_hub(repo_id, private=private, **kwargs)  # type: ignore[misc]

    def save_pretrained(self, save_directory: str | os.PathLike[str], **kwargs: Any) -> None:
        """Save the object so that `from_pretrained` loads it.

        Args:
            save_directory: The target directory, which is created if needed.
            **kwargs: The keywords of transformers' `save_pretrained`. `private` is as in `push_to_hub`.
        """
        if kwargs.get("push_to_hub") and kwargs.get("private") is not False:
            _ensure_private_repository(kwargs.setdefault("repo_id", Path(save_directory).name), kwargs.get("token"))
        super().save_pretrained(save_directory, **kwargs)  # type: ignore[misc]


def _ensure_private_repository(repo_id: str, token: str | bool | None) -> None:
    api = HfApi(token=token)
    if not api.repo_info(api.create_repo(repo_id, private=True, exist_ok=True).repo_id).private:
        raise PermissionError(f"{repo_id} exists and is public. Change that in its settings, or pass private=False")


@strict
class ClassifierConfig(PrivateByDefaultMixin, PreTrainedConfig):
    """Configuration of `ConceptClassifier`.

    Args:
        vision_config: Configuration of the vision tower of an image-text encoder, such as SigLIP or CLIP.
        embedding_width: Width of the global embedding.
        patch_width: Width of a patch embedding.
        scorer_shapes: For each concept, the shape of each tensor of its `LinearScorer`, by attribute path.
        class_output_count: The argument of `LinearScorer.compute_log_odds`. It is 0 for binary concepts.
        format_version: The version of latentlang's saved format.
    """

    model_type = "latentlang-classifier"
    sub_configs: ClassVar = {"vision_config": AutoConfig}
    _auto_class = "AutoConfig"

    vision_config: dict[str, Any] | PreTrainedConfig | None = None
    embedding_width: int = 0
    patch_width: int = 0
    scorer_shapes: list[dict[str, list[int]]] = field(default_factory=list)
    class_output_count: int = 0
    format_version: int = 0

    @override
    def __post_init__(self, **kwargs: Any) -> None:
        if isinstance(self.vision_config, dict):
            self.vision_config = AutoConfig.for_model(**self.vision_config)
        super().__post_init__(**kwargs)

    @property
    def has_classes(self) -> bool:
        """Whether there is one multiclass concept, whose last label means that no class applies."""
        return self.class_output_count > 0
