"""Chat records with images. They are tokenised once, and an item's pixels are made when it is read."""

import copy
import datetime
import functools
import hashlib
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from tqdm import tqdm
from transformers import ProcessorMixin

from oslo import extras
from oslo.data.fields import FieldAccount
from oslo.data.images import Illustrated, ImageSource, has_images, open_image, read_illustrated
from oslo.data.lines import DataError
from oslo.data.messages import Chat
from oslo.data.records import Record, rows_of
from oslo.training.data.chunks import RecordPlace, StoreBuilder, read_records
from oslo.training.data.dataset import DatasetForTraining
from oslo.training.data.token_store import RecordFindings, TokenStore
from oslo.training.data.tokenizing import ExampleTokenizer, Tokenized

_TEXT_KEYS = ("input_ids", "attention_mask")
_RECORDS_AT_ONCE = 256


class _Image(NamedTuple):
    source: ImageSource
    tokens: range  # in its record, with the markers around it
    digest: bytes


_Read = tuple[RecordPlace, int, Illustrated]


def any_images(records: Iterable[Any], ignore_fields: Iterable[str] = ()) -> bool:
    """Reads as far as the first record that has one."""
    account = FieldAccount([*ignore_fields], takes_images=True)
    return any(has_images(one.fields if isinstance(one, Record) else one, account) for one in rows_of(records))


class DatasetWithImages(DatasetForTraining):
    """A `DatasetForTraining` for a vision-language model, whose items also have what its processor gives.

    Every image is read once at the start, so that a bad one is found before any training.

    Args:
        dataset: records as for `DatasetForTraining`, whose chats may have images. docs/images.md has the forms.
        processor: the model's, from `AutoProcessor`.
        max_seq_len: longer records lose their end, and the whole of any image that it would cut.
        ignore_fields, template_date: as for `DatasetForTraining`.
    """

    def __init__(
        self,
        dataset: Iterable[Any],
        processor: Any,
        max_seq_len: int | None = None,
        ignore_fields: Iterable[str] = (),
        template_date: datetime.date | str | None = None,
    ) -> None:
        if not all(getattr(processor, name, None) for name in ("image_processor", "tokenizer", "image_token")):
            raise TypeError(
                f"DatasetWithImages takes a model's processor for images, not a {type(processor).__name__}."
            )
        self.processor = processor
        tokenizer = processor.tokenizer
        if processor.chat_template and processor.chat_template != tokenizer.chat_template:
            tokenizer = copy.deepcopy(tokenizer)
            tokenizer.chat_template = processor.chat_template
        self._type_keys = self._find_type_keys()
        super().__init__(dataset, tokenizer, max_seq_len, ignore_fields, template_date)

    def _process(self, images: list[Any], **options: Any) -> Any:
        text = [self.processor.image_token * len(images)]
        return self.processor(text=text, images=[images], add_special_tokens=False, **options)

    def _find_type_keys(self) -> list[str]:
        """The names under which the processor marks an image's tokens. Raises if it gives other values by token."""
        sample = self._process([_blank((224, 224))], return_tensors="pt")
        ids = sample["input_ids"]
        keys = [key for key in sample if key not in _TEXT_KEYS and getattr(sample[key], "shape", None) == ids.shape]
        for key in keys:
            if sample[key].tolist() != self.processor.create_mm_token_type_ids(ids.tolist()):
                raise ValueError(
                    f"oslo cannot make the {key} of a {type(self.processor).__name__} for a chat. Give the Trainer a "
                    "dataset and a collate_fn of your own."
                )
        return keys

    def _expansions(self, *sizes: tuple[int, int]) -> list[str]:
        """The texts that the processor puts in place of a record's markers. They depend on the images' sizes alone."""
        if not sizes:
            return []
        processed = self._process(list(map(_blank, sizes)), return_text_replacement_offsets=True)
        return [place["replacement"] for place in processed["text_replacement_offsets"][0]]

    def _prepare(self, records: Iterable[Any], limit: int | None, date: datetime.date) -> TokenStore:
        report = RecordFindings()
        store = StoreBuilder(limit, report)
        tokenize = ExampleTokenizer(self.tokenizer, limit, date)
        expansions = functools.cache(self._expansions)
        self._images: list[list[_Image]] = []  # for each row of the store
        for (place, source, record), facts in _with_facts(_read(records, self.ignore_fields, report)):
            try:
                sequences = self._tokenize(tokenize, record, expansions(*(size for size, _ in facts)))
            except ValueError as error:
                raise place.error(error) from None
            store.add([result for result, _ in sequences], source, place.number)
            for _, ranges in sequences:
                self._images.append(list(map(_Image, record.images, ranges, (digest for _, digest in facts))))
        return store.finish()

    def _tokenize(
        self, tokenize: ExampleTokenizer, record: Illustrated, expansions: list[str]
    ) -> list[tuple[Tokenized, list[range]]]:
        if isinstance(record.example, Chat):
            sequences = tokenize.with_images(record.example, record.parts, self.processor.image_token, expansions)
        else:
            sequences = [(result, []) for result in tokenize([record.example])[0]]
        for result, ranges in sequences:
            # Some processors' own form of this method needs more than the tokens.
            (kinds,) = ProcessorMixin.create_mm_token_type_ids(self.processor, [result.ids])
            if sum(map(bool, kinds)) != sum(bool(kinds[place]) for span in ranges for place in span):
                raise ValueError("its text has one of the model's tokens for images or video, with no image behind it.")
        return sequences

    @property
    def differs_from_first_release(self) -> bool:
        return True  # in the pixels of transparent and 16-bit images

    @property
    def fingerprint(self) -> str:
        """A digest of the tokens, the labels and the pixels of the items, in their order."""
        digest = hashlib.sha256(super().fingerprint.encode())
        for row in self._chosen:
            digest.update(b"".join(image.digest for image in self._images[row]))
        return digest.hexdigest()

    def __getitem__(self, index: Any) -> Any:
        item = super().__getitem__(index)
        if isinstance(item, DatasetWithImages):
            return item
        length = len(item["input_ids"])
        images = self._images[self._chosen[index]]
        end = min([length, *(image.tokens.start for image in images if image.tokens.stop > length)])
        item = {key: value[:end] if value.ndim else value for key, value in item.items()}
        for key in self._type_keys:
            item[key] = torch.tensor(self.processor.create_mm_token_type_ids([item["input_ids"].tolist()])[0])
        if kept := [image for image in images if image.tokens.stop <= end]:
            try:
                opened = [open_image(image.source) for image in kept]
            except ValueError as error:  # it has changed since the start
                raise DataError(self.origin(index), None, str(error)) from None
            processed = self._process(opened, return_tensors="pt")
            item |= {key: processed[key] for key in processed if key not in (*_TEXT_KEYS, *item)}
        return item


def _blank(size: tuple[int, int]) -> Any:
    extras.require("images", "Reading images", "PIL")
    from PIL import Image

    return Image.new("RGB", size)


def _read(records: Iterable[Any], ignore_fields: list[str], report: RecordFindings) -> Iterator[_Read]:
    account = FieldAccount(ignore_fields, takes_images=True)

    def read(fields: object, source: object) -> Illustrated:
        folder = source.parent if isinstance(source, Path) else Path()
        return read_illustrated(fields, account, folder.absolute())

    return read_records(records, account, report, read)


def _with_facts(reads: Iterator[_Read]) -> Iterator[tuple[_Read, Sequence[tuple[tuple[int, int], bytes]]]]:
    """Adds the size and a digest of each image. Threads decode them."""
    progress = tqdm(desc="Reading images", unit=" records", delay=2, leave=False)
    with ThreadPoolExecutor(os.cpu_count()) as threads, progress:
        while some := list(itertools.islice(reads, _RECORDS_AT_ONCE)):
            yield from zip(some, threads.map(_facts, some), strict=True)
            progress.update(len(some))


def _facts(read: _Read) -> list[tuple[tuple[int, int], bytes]]:
    place, _, record = read
    try:
        images = map(open_image, record.images)
        return [(image.size, hashlib.blake2b(image.tobytes(), digest_size=8).digest()) for image in images]
    except ValueError as error:
        raise place.error(error) from None
