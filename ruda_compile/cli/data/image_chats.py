"""Chats with images. The store has their tokens, and the processor makes each batch's pixels."""

import hashlib
import pickle
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import numpy as np
import torch

from ruda_compile.cli.data.chats import Turn, answers_of
from ruda_compile.cli.data.encoders import Block, CausalEncoder, ChatSettings
from ruda_compile.cli.data.examples import Chat
from ruda_compile.cli.data.fields import Fields
from ruda_compile.cli.data.images import IMAGE, Image, content_of, opened
from ruda_compile.cli.data.rows import Batch, Rows
from ruda_compile.cli.data.store import TokenStore
from ruda_compile.cli.options import explained
from ruda_compile.errors import UsageError

# So many tokens before an answer, which the template has put there, tell it from the same words in a prompt.
_CONTEXT = 3


def _processed(processor: Any, texts: list[str], images: list[list[Image]], place: str) -> dict[str, Any]:
    pictures = [[opened(image, place) for image in own] for own in images]
    options = {"add_special_tokens": False, "padding": len(texts) > 1, "padding_side": "right"}
    with explained(f"{place}: the model's processor refuses this chat", "Check its images and its template."):
        found = processor(text=texts, images=pictures, return_tensors="pt", **options)
    return {key: value for key, value in found.items() if isinstance(value, torch.Tensor)}


class ImageChatEncoder(CausalEncoder):
    def __init__(self, processor: Any, most_tokens: int, settings: ChatSettings, fields: Fields) -> None:
        super().__init__(processor.tokenizer, most_tokens, settings, fields)
        self._processor = processor

    @property
    def new_template(self) -> str | None:
        template = self._settings.template or self._processor.chat_template
        if not template and not self.tokenizer.chat_template:
            raise UsageError(
                "The model has no chat template that says where images go. Give --chat-template."
            )
        return template["default"] if isinstance(template, dict) else template

    def _add_turns(self, chat: Chat, block: Block) -> None:
        """A chat with images is never cut, since the model needs a token for each part of them."""
        if not chat.images:
            super()._add_turns(chat, block)
            return
        kept = too_long = False
        for turns, images in self._groups(chat):
            text = "".join(turn.prompt + turn.answer for turn in turns)
            tokens, learned = next(self._sequences(turns, block))
            if images and len(tokens) <= self.most_tokens:
                more = tokens[len(self._encode([text])[0]) :]
                text = self._opened(text) + "".join(self.tokenizer.convert_ids_to_tokens(more))
                whole = _processed(self._processor, [text], [images], chat.place)["input_ids"][0].tolist()
                tokens, learned = whole, _learned_among(whole, tokens, learned, chat.place)
            if len(tokens) > self.most_tokens:
                too_long = True
                continue
            if images:
                digests = [hashlib.sha256(content_of(image, chat.place)).digest() for image in images]
                block.images[len(block.lengths)] = pickle.dumps((text, images, chat.place)), b"".join(digests)
            block.add(tokens, learned, len(tokens))
            kept = True
        if too_long or not kept:
            block.findings.note("images too long" if too_long else "empty", chat.place)

    def _groups(self, chat: Chat) -> list[tuple[list[Turn], list[Image]]]:
        """Each sequence's turns, and the images that come before its last answer."""
        groups: list[tuple[list[Turn], list[Image]]] = []
        for turn, answer in zip(self._splitter.turns(chat), answers_of(chat.messages), strict=True):
            count = sum(message["content"].count(IMAGE) for message in chat.messages[:answer])
            earlier = [] if turn.opens else groups.pop()[0]
            groups.append(([*earlier, turn], list(chat.images[:count])))
        return groups

    def _opened(self, text: str) -> str:
        """For a template that leaves the first token out, as the processor's `apply_chat_template` does."""
        opening = "".join(self.tokenizer.convert_ids_to_tokens(self.opening))
        return text if text.startswith(opening) else opening + text


def _learned_among(whole: list[int], tokens: list[int], learned: list[bool], place: str) -> list[bool]:
    """Finds the answers again, the last first, after the processor has put in the images' tokens."""
    found, end, stop = [False] * len(whole), len(whole), len(tokens)
    for is_learned, run in groupby(reversed(learned)):
        start = stop - len(list(run))
        if is_learned:
            wanted = tokens[max(start - _CONTEXT, 0) : stop]
            ends = (at for at in range(end, len(wanted) - 1, -1) if whole[at - len(wanted) : at] == wanted)
            if (last := next(ends, None)) is None:
                raise UsageError(
                    f"{place}: the processor gives an answer other tokens than the tokenizer does. Take "
                    "the image's own token out of the text."
                )
            end = last - (stop - start)
            found[end:last] = [True] * (last - end)
        stop = start
    return found


@dataclass
class Album:
    """For each sequence that has images: where `store` keeps its text, and those or their paths."""

    store: TokenStore = field(default_factory=TokenStore)
    spans: dict[int, tuple[int, int]] = field(default_factory=dict)
    digest: bytes = b""

    def add(self, sequence: int, content: bytes, digest: bytes) -> None:
        start = len(self.store)
        self.store.append(np.frombuffer(content + bytes(-len(content) % 4), "<u4"))
        self.spans[sequence] = start, len(self.store)
        self.digest = hashlib.sha256(self.digest + digest).digest()

    def read(self, sequence: int) -> tuple[str, list[Image], str]:
        return pickle.loads(self.store.read_bytes(*self.spans[sequence]))


@dataclass
class ImageRows(Rows):
    album: Album = field(default_factory=Album)
    processor: Any = None

    def digest(self) -> str:
        return hashlib.sha256(super().digest().encode() + self.album.digest).hexdigest()

    def batch(self, rows: np.ndarray) -> Batch:
        batch = super().batch(rows)
        tokens = batch["input_ids"]
        chosen = [at for at, row in enumerate(rows.tolist()) if row in self.album.spans]
        if not chosen:
            return batch
        texts, images, places = zip(*(self.album.read(int(rows[at])) for at in chosen), strict=True)
        found = _processed(self.processor, list(texts), list(images), places[0])
        theirs, mask = found.pop("input_ids"), found.pop("attention_mask", None)
        visible = batch.setdefault("attention_mask", torch.ones_like(tokens))[chosen].bool()
        if not torch.equal(
            tokens[chosen][visible], theirs.flatten() if mask is None else theirs[mask.bool()]
        ):
            raise UsageError(f"{places[0]}, or a record in its batch: an image has changed during the run.")
        for key, value in found.items():
            if key.endswith(("_ids", "_mask")) and value.shape[:2] == theirs.shape:
                batch[key] = value.new_zeros(*tokens.shape, *value.shape[2:])
                batch[key][chosen, : theirs.shape[1]] = value
            else:
                batch[key] = value
        return batch
