"""Makes a policy ready for images once the first arrives, so that training on text needs no processor."""

from typing import TYPE_CHECKING

from contracts.config import Config
from contracts.records import Body, Call, Group, unpack_ids
from inflight_common.errors import ConfigError, RunError
from inflight_common.extras import require
from inflight_models.families import towers
from inflight_models.sight import Picture, Sight
from inflight_models.vision import own_attention
from trainer.layout.paths import TokenPath
from trainer.layout.tree import Tree
from trainer.model.policy import PolicyModel
from trainer.model.verify import difference
from trainer.world import World

if TYPE_CHECKING:
    from inflight_models.processing import ImageProcessor

_CHECKED_TOKENS = 6  # after the probe's image


def sights(policy: PolicyModel, config: Config, world: World, group: Group, body: Body) -> list[Sight | None]:
    """For each call, unless the group has no image. All ranks must ask together."""
    if not body.images:
        return []
    processor = policy.processor or _checked_processor(policy, config, world)
    pictures: dict[str, Picture] = {digest: processor.picture(content) for digest, content in body.images.items()}

    def sight(call: Call, prompt: bytes) -> Sight | None:
        try:
            return (
                processor.sight(unpack_ids(prompt), [pictures[digest] for digest in call.images])
                if call.images
                else None
            )
        except ValueError as error:
            raise RunError(
                f"in group {group.group_id} of {group.env}, {error}: the server prepares images otherwise than the "
                "trainer. Give it model.image_options, which are vLLM's --mm-processor-kwargs."
            ) from None

    return list(map(sight, body.calls, body.prompts()))


def _checked_processor(policy: PolicyModel, config: Config, world: World) -> "ImageProcessor":
    from inflight_models.processing import ImageProcessor  # transformers' processors take a while to import

    if towers(policy.model):
        require("torchvision", "images")
    try:
        processor = policy.processor = ImageProcessor(
            config.model.name, policy.model.config, config.model.image_options
        )
        ids, sight, inputs = processor.probe()
        text = TokenPath.of_text([*ids, 0])  # the inputs are for all of the ids
        tree = Tree([TokenPath(text.ids, text.calls, sight)])
        with own_attention(policy.model):
            expected = policy.score(tree, as_shipped=inputs)[0][-_CHECKED_TOKENS:]
        if problem := difference(policy.score(tree)[0][-_CHECKED_TOKENS:], expected, config, world):
            raise ValueError(f"it reads them in a way that the trainer can't repeat: {problem}")
    except (ValueError, NotImplementedError, KeyError) as error:
        raise ConfigError(f"a batch has images, which {config.model.name} can't be trained on: {error}.") from None
    return processor
