"""Finds a chat's images in its record, and opens them. No address in a data file is ever fetched."""

import base64
import binascii
import io
import os
import re
from pathlib import Path
from typing import Any

from ruda_compile.cli.data.values import is_blank, parsed, shown
from ruda_compile.errors import UsageError

# A file, or the content of one.
Image = Path | bytes
# Stands for an image in a message's text.
IMAGE = "\ufffcimage\ufffc"
_TAG = "<image>"
_ADDRESS = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")
_INLINE = re.compile(r"data:[\w/+.-]*;base64,")
_HOLDERS = ("bytes", "image", "image_url", "url", "path")


def is_image_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in ("image", "image_url", "input_image")


def image_parts(items: list[Any]) -> list[dict[str, Any]]:
    """Of messages as the record has them."""
    contents = (content for item in items if isinstance(item, dict) for content in item.values())
    return [
        part for content in contents if isinstance(content, list) for part in content if is_image_part(part)
    ]


def placed_images(
    messages: list[dict[str, Any]], parts: list[dict[str, Any]], column: Any, folder: Path, place: str
) -> list[Image]:
    """One for each `IMAGE` in the messages, which get those marks if the record has no image parts."""
    column = parsed(column, place)
    listed = [] if is_blank(column) else column if isinstance(column, list) else [column]
    listed = [own for own in listed if not is_blank(own)]
    if listed and not parts:
        _mark(messages, len(listed))
    own = [_held(part) for part in parts] or [None] * sum(each["content"].count(IMAGE) for each in messages)
    if (wanted := sum(held is None for held in own)) != len(listed):
        raise UsageError(
            f"{place}: the messages have places for {wanted} of the record's images, but it has "
            f'{len(listed)}. Give each one part {{"type": "image"}}.'
        )
    marks = [each["role"] for each in messages for _ in range(each["content"].count(IMAGE))]
    if "assistant" in marks or len(marks) != len(own):
        raise UsageError(
            f"{place}: an image is in an answer, and only text is learned. Put it into a question."
        )
    rest = iter(listed)
    return [_image(next(rest) if held is None else held, folder, place) for held in own]


def _mark(messages: list[dict[str, Any]], count: int) -> None:
    """At LLaVA's tags, or else at the start of the first question."""
    asked = [message for message in messages if message["role"] != "assistant"]
    if any(_TAG in message["content"] for message in asked):
        for message in asked:
            message["content"] = re.sub(rf"{_TAG}\n?", IMAGE, message["content"])
    elif first := next((message for message in asked if message["role"] == "user"), None):
        first["content"] = IMAGE * count + first["content"]


def _held(holder: dict[str, Any]) -> Any:
    return next((holder[key] for key in _HOLDERS if not is_blank(holder.get(key))), None)


def _image(value: Any, folder: Path, place: str) -> Image:
    while isinstance(value, dict):
        value = _held(value)
    if isinstance(value, bytes):
        return value
    if hasattr(value, "save") and hasattr(value, "mode"):
        _upright(value).save(content := io.BytesIO(), "PNG")
        return content.getvalue()
    if not isinstance(value, str) or "\0" in value:
        raise UsageError(f"{place}: an image is {shown(value)}. Give a file's path, or its bytes.")
    if inline := _INLINE.match(value):
        try:
            return base64.b64decode(value[inline.end() :], validate=True)
        except binascii.Error as error:
            raise UsageError(f"{place}: an image is not valid base64 ({error}). Encode it again.") from error
    if _ADDRESS.match(value):
        raise UsageError(
            f"{place}: the image {shown(value)} is an address, and none is fetched. Download it, and give "
            "its path."
        )
    found = next((path for path in (folder / value, Path(value)) if os.path.isfile(path)), None)
    if found is None:
        raise UsageError(f"{place}: there is no file {shown(value)}. Give its path from the folder {folder}.")
    return found.resolve()


def content_of(image: Image, place: str) -> bytes:
    try:
        return image if isinstance(image, bytes) else image.read_bytes()
    except OSError as error:
        raise UsageError(f"{place}: cannot read {image!s} ({error.strerror}). Put it back.") from error


def opened(image: Image, place: str) -> Any:
    """In RGB, and turned as its camera noted."""
    try:
        import PIL.Image
    except ImportError as error:
        raise UsageError("Images need pillow. Run `pip install pillow`.") from error
    content = io.BytesIO(content_of(image, place))
    try:
        return _upright(PIL.Image.open(content, formats=("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")))
    except (OSError, ValueError, SyntaxError, PIL.Image.DecompressionBombError) as error:
        name = "an image" if isinstance(image, bytes) else image
        raise UsageError(
            f"{place}: {name} cannot be read as JPEG, PNG, WebP, GIF, BMP or TIFF ({type(error).__name__}). "
            "Replace it, or remove the record."
        ) from error


def _upright(image: Any) -> Any:
    from PIL import ImageOps

    return ImageOps.exif_transpose(image).convert("RGB")
