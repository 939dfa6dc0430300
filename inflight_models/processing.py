"""A model's own processor, which says what text stands for an image, and makes the tensors for its tower."""

import hashlib
import io
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from transformers import AutoProcessor

from inflight_models.sight import Footprint, Picture, Sight

_SIZES_KEPT = 1024


class Probe(NamedTuple):
    """A prompt with an image, to check our way of showing images against the model's own."""

    ids: list[int]
    sight: Sight
    inputs: dict[str, Any]  # what the model's own forward pass takes beside the ids


class ImageProcessor:
    def __init__(self, name: str, settings: Any, options: Mapping[str, Any]) -> None:
        """Raises ValueError if the model can't see."""
        if getattr(settings, "vision_config", None) is None:
            raise ValueError("it has no tower for images")
        try:
            self._processor: Any = AutoProcessor.from_pretrained(name, trust_remote_code=False)
            self.marker = str(self._processor.image_token)  # what a chat template writes for an image
        except (OSError, ValueError, AttributeError) as error:
            raise ValueError(f"its processor does not load ({' '.join(str(error).split())[:200]})") from None
        if unknown := options.keys() - self._processor.image_processor.valid_kwargs.__annotations__.keys():
            raise ValueError(f"its processor has no option {min(unknown)}, which model.image_options names")
        self._settings, self._options = settings, dict(options)
        self._footprint = lru_cache(_SIZES_KEPT)(self._measure)

    def picture(self, content: bytes) -> Picture:
        """Its pixels are not read yet: a trainer's rank needs them only for its own share of the images."""
        key = int.from_bytes(hashlib.sha256(content).digest()[:8]) >> 1
        return Picture(key, content, self._footprint(Image.open(io.BytesIO(content)).size))

    def sight(self, prompt: Any, pictures: Sequence[Picture]) -> Sight:
        return Sight(np.asarray(prompt), pictures, self._settings.image_token_id)

    def inputs(self, picture: Picture) -> dict[str, Any]:
        return self._process(self.marker, Image.open(io.BytesIO(picture.content)))

    def probe(self) -> Probe:
        image, saved = (
            Image.fromarray(np.random.default_rng(0).integers(256, size=(64, 96, 3), dtype=np.uint8)),
            io.BytesIO(),
        )
        image.save(saved, "PNG")
        inputs = self._process(f"Look. {self.marker}What is in this picture?", image)
        ids = inputs.pop("input_ids")[0].tolist()
        return Probe(ids, self.sight(ids, [self.picture(saved.getvalue())]), inputs)

    def _process(self, text: str, image: Image.Image) -> dict[str, Any]:
        options = {"images_kwargs": dict(self._options), "add_special_tokens": False, "return_tensors": "pt"}
        inputs = dict(self._processor(text=[text], images=[[image]], **options))
        inputs.pop("attention_mask", None)
        return inputs

    def _measure(self, size: tuple[int, int]) -> Footprint:
        inputs = self._process(self.marker, Image.new("RGB", size, "white"))
        ids, grid = inputs["input_ids"][0].tolist(), None
        if "image_grid_thw" in inputs:
            _, rows, columns = (inputs["image_grid_thw"][0] // self._settings.vision_config.spatial_merge_size).tolist()
            grid = rows, columns
        text = self._processor.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        return Footprint(text, ids.count(self._settings.image_token_id), grid)
