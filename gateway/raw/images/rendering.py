"""Renders a chat that has images."""

from collections.abc import Sequence
from dataclasses import replace

from msgspec import Struct, structs

from gateway.core.errors import invalid, unsupported
from gateway.core.messages import Image
from gateway.core.request import Chat, Tools
from gateway.media.limits import refuse_too_many
from gateway.raw.images.slots import SLOT, Slotter
from gateway.raw.model.profile import Profile
from gateway.raw.prompt import render


class Illustrated(Struct, frozen=True):
    """A prompt with images. There is one more text than images, and they take turns."""

    texts: Sequence[str]
    images: Sequence[Image]

    def shown(self) -> str:
        """For the cache key, routing and explanations: each image is named by its digest."""
        names = [f"[image {image.digest[:16]}]" for image in self.images]
        return "".join(map(str.__add__, self.texts, [*names, ""]))


def for_images(profile: Profile, images: Sequence[Image]) -> Profile:
    """The profile for a chat with these images. Raises if the model cannot be shown them."""
    vision, param, dialect = profile.vision, images[0].param, profile.dialect
    if profile.template is None:
        return profile  # `render` says what is missing
    if vision is None:
        message = f"{param}: this model takes only text. Leave the image out. {dialect.for_images}"
        raise unsupported(param, message.rstrip())
    if dialect.can.needs_placeholders and not vision.template.placeholder:
        raise unsupported(
            param,
            f"{param}: this model takes only text, or its chat template has no place for an image. "
            "Leave the image out, or start the gateway with --chat-template FILE.",
        )
    refuse_too_many(images)
    return replace(
        profile,
        tooling=vision.tooling,
        guard=vision.guard,
        assistant_guard=vision.assistant_guard,
        sends_ids=False,
        triggers=(*profile.triggers, *vision.template.placeholder_tokens),
    )


def illustrate(
    profile: Profile, chat: Chat, tools: Tools | None, instruction: str = ""
) -> Illustrated:
    """`profile` is what `for_images` gave."""
    template = profile.vision and profile.vision.template
    slotter = Slotter(
        images_first=bool(template and template.puts_images_first),
        in_results=bool(template and template.shows_images_in_results),
    )
    slotted = structs.replace(chat, messages=slotter.as_text(chat.messages))
    pieces = SLOT.split(render(profile, slotted, tools, instruction))
    numbers = [*map(int, pieces[1::2])]  # fitting may have put results in another order
    if sorted(numbers) != [*range(len(slotter.images))]:
        raise invalid("messages", "The model's chat template leaves an image out, or repeats one.")
    return Illustrated(pieces[::2], [slotter.images[number] for number in numbers])
