"""The `few-shot-concept` pipeline that is saved with a model, and runs where latentlang is not installed."""

import os
from collections.abc import Mapping
from typing import Any, override

from latentlang.image_io.loading import to_image_list
from latentlang.models.few_shot.processing_few_shot import format_logits

from .base import BasePipeline


class StandaloneConceptPipeline(BasePipeline):
    """Few-shot image classification: `{"support": images, "query": image}` -> `{"label", "score", "description"}`.

    `support` can be `{class_name: images}`, and `query` a list. An episode can also have `negatives`, or a
    `description` in place of `support`. To give both, pass `description` as a keyword. Saved concepts and boxes need
    the latentlang package.
    """

    is_standalone = True

    @override
    def __call__(self, inputs: Any, **kwargs: Any) -> Any:
        # transformers iterates only torch datasets.
        inputs = list(inputs) if hasattr(inputs, "column_names") else inputs
        return super().__call__(inputs, **kwargs | {"batch_size": 1})  # episodes differ in shape

    @override
    def _sanitize_parameters(self, **kwargs: Any) -> tuple[dict[str, Any], ...]:
        if unknown_names := kwargs.keys() - {"description"}:
            raise ValueError(f"Without `import latentlang`, the only keyword is description, not {min(unknown_names)}")
        return kwargs, {}, {}

    @override
    def preprocess(self, episode: Mapping[str, Any], description: str | None = None) -> dict[str, Any]:
        if not isinstance(episode, Mapping) or "query" not in episode:
            raise ValueError('Expected a dict with "query", and "support" or "description"')
        # The "concept" of a labelled row is the name of its class, and otherwise a saved concept.
        if package_keys := {"without", *([] if "label" in episode else ["concept"])} & episode.keys():
            raise ValueError(f"The key {min(package_keys)!r} needs `import latentlang`")
        support, query = episode.get("support"), episode["query"]
        if description is None and support is None:
            description = episode.get("description")
        elif episode.get("description") is not None and "label" not in episode:  # a labelled row's is the gold one
            raise ValueError('With "support", pass a description as a keyword: pipeline(episode, description=...)')
        return {
            "inputs": self.processor(support, query, description, negatives=episode.get("negatives")),
            "class_names": list(support) if isinstance(support, Mapping) else None,
            "is_single_query": to_image_list(query)[0] is query,
        }

    @override
    def _forward(self, episode: dict[str, Any]) -> dict[str, Any]:
        output = self.model(**episode["inputs"], return_dict=True)
        [predictions] = format_logits(
            output.logits, output.reasons, output.description_ids, episode["class_names"], self.processor
        )
        return {"result": predictions[0] if episode["is_single_query"] else predictions}

    @override
    def postprocess(self, output: dict[str, Any]) -> Any:
        return output["result"]

    @override
    def save_pretrained(self, save_directory: str | os.PathLike[str], **kwargs: Any) -> None:
        self.write_files(save_directory, **kwargs)
