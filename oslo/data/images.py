"""Finds the images of a chat record, and opens them. Nothing is ever fetched from a network."""

import base64
import io
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from oslo import extras
from oslo.data.fields import FieldAccount, is_blank, parsed, refusal
from oslo.data.forms import Example, read_example
from oslo.data.messages import PARTS, Chat

_FIELDS = ("images", "image")
_TAG = re.compile(r"<image>\n?")  # how LLaVA's and ShareGPT's records mark an image's place

ImageSource = Any  # a path, the bytes of a file, or a PIL image
Parts = list[dict[str, Any]]  # a message's content, as a processor's chat template takes it


class Illustrated(NamedTuple):
    example: Example  # with the text alone
    parts: dict[int, Parts]  # for the messages that have images, by index
    images: list[ImageSource]  # in the order of those parts


def read_illustrated(record: Any, account: FieldAccount, folder: Path) -> Illustrated:
    """As `read_example`, but with the images. Raises ValueError with the cause.

    Args:
        account: one that takes images.
        folder: where relative paths start.
    """
    listed: list[Any] = []
    if isinstance(record, Mapping):
        record = account.present(record)
        for key in [key for key in record if key.strip().casefold() in _FIELDS]:
            given = record.pop(key)
            given = parsed(given) if not isinstance(given, str) or given.lstrip().startswith("[") else given
            listed += [one for one in (given if isinstance(given, list) else [given]) if not is_blank(one)]
    example = read_example(record, account)
    if not isinstance(example, Chat):
        if listed:
            raise refusal("images", "which only a record with messages can use")
        return Illustrated(example, {}, [])

    contents = _contents(example, len(listed))
    places = [part for content in contents.values() for part in content if part["type"] == "image"]
    empty = [part for part in places if part["image"] is None]
    if len(empty) != len(listed):
        raise ValueError(f'its messages have places for {len(empty)} images, but it lists {len(listed)} in "images".')
    for part, given in zip(empty, listed, strict=True):
        part["image"] = given
    if any(example.messages[index]["role"] == "assistant" for index in contents):
        raise ValueError("it has an image in a message of the assistant, which a model cannot learn to write.")
    return Illustrated(example, contents, [_source(part.pop("image"), folder) for part in places])


def has_images(record: Any, account: FieldAccount) -> bool:
    """False for a record that cannot be read, which is for whoever reads it to report."""
    try:
        return bool(read_illustrated(record, account, Path()).images)
    except ValueError:
        return isinstance(record, Mapping) and any(key.strip().casefold() in _FIELDS for key in account.present(record))


def _contents(chat: Chat, listed: int) -> dict[int, Parts]:
    """Takes the images' places out of the messages. Listed ones with no place go before the user's first words."""
    contents = {index: message.pop(PARTS) for index, message in enumerate(chat.messages) if PARTS in message}
    if contents or not listed:
        return contents
    for index, message in enumerate(chat.messages):
        first, *others = _TAG.split(message["content"])
        if others and message["role"] != "assistant":
            content = [{"type": "text", "text": first}]
            for text in others:
                content += [{"type": "image", "image": None}, {"type": "text", "text": text}]
            contents[index] = [part for part in content if part.get("text") != ""]
            message["content"] = _TAG.sub("", message["content"])
    roles = [message["role"] for message in chat.messages]
    if not contents and "user" in roles:
        text = {"type": "text", "text": chat.messages[roles.index("user")]["content"]}
        contents[roles.index("user")] = [*({"type": "image", "image": None} for _ in range(listed)), text]
    return contents


def _source(given: Any, folder: Path) -> ImageSource:
    if isinstance(given, Mapping):  # OpenAI's {"url"}, or the {"bytes", "path"} of a `datasets` column
        given = next((given[key] for key in ("bytes", "url", "path") if given.get(key)), None)
    if isinstance(given, Path):
        return folder / given
    if not isinstance(given, str):
        if not isinstance(given, bytes) and not hasattr(given, "convert"):
            raise ValueError(f"an image must be a path, a data URL or a file's bytes, not a {type(given).__name__}.")
        return given
    if given.startswith("data:"):
        try:
            return base64.b64decode(given.partition(",")[2])
        except ValueError:
            raise ValueError("the data URL of an image is not in base64.") from None
    if given.startswith("file://"):
        return Path(unquote(urlsplit(given).path))
    if re.match(r"[a-z][a-z0-9+]+://", given, re.IGNORECASE):
        raise ValueError(f"its image {given[:100]} is a URL, and oslo fetches none. Download it, and give its path.")
    return folder / given


def open_image(source: ImageSource) -> Any:
    """A PIL image in RGB, as a viewer shows it. Raises ValueError with the cause."""
    extras.require("images", "Reading images", "PIL")
    from PIL import Image

    from oslo.data.pixels import as_shown

    name = f"its image {source}" if isinstance(source, Path) else "an image in it"
    try:
        if not isinstance(source, Path | bytes):
            return as_shown(source)
        with Image.open(io.BytesIO(source) if isinstance(source, bytes) else source) as image:
            return as_shown(image)
    except FileNotFoundError:
        raise ValueError(f"{name} does not exist. A relative path starts in the data file's folder.") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"{name} cannot be read: {error}.") from None
