"""Chats with images, against the model's own processor and its eager loss."""

import base64
import io
import json

import datasets
import numpy as np
import pytest
import torch
import transformers as tf
from PIL import Image

from ruda_compile.cli.built_in import byte_tokenizer
from ruda_compile.cli.data.fields import Fields
from ruda_compile.cli.data.files import DataFile
from ruda_compile.cli.data.loading import Loader
from ruda_compile.cli.data.sources import DataSet
from ruda_compile.errors import UsageError
from tests.cli.forked import train
from tests.cli.reading import write_records

TEMPLATE = (
    "{% for message in messages %}{{ message.role + ': ' }}{% for part in message.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}"
    "{{ eos_token if message.role == 'assistant' else '\\n' }}{% endfor %}"
    "{{ 'assistant: ' if add_generation_prompt else '' }}"
)
SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}


def picture(seed):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (10 + seed, 12, 3), dtype=np.uint8))


def png(seed):
    picture(seed).save(content := io.BytesIO(), "PNG")
    return content.getvalue()


def message(role, *parts):
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return {"role": role, "content": content}


IMAGE = {"type": "image"}
CHATS = [
    ([message("user", IMAGE, "what?"), message("assistant", "a cat")], [0]),
    ([message("user", "hello"), message("assistant", "hi")], []),
    (
        [
            *(message("user", "say no", IMAGE), message("assistant", "no")),
            *(message("user", IMAGE, "assistant: no"), message("assistant", "yes")),
        ],
        [1, 2],
    ),
]


@pytest.fixture(scope="module")
def processor():
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    images = tf.CLIPImageProcessorPil(size={"shortest_edge": 8}, crop_size=8)
    options = {"vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    return tf.LlavaProcessor(images, tokenizer, patch_size=4, chat_template=TEMPLATE, **options)


def expected_batch(processor, messages, seeds):
    """An answer's tokens are those that it adds to its prompt."""

    def processed(count, prompting):
        text = processor.apply_chat_template(messages[:count], add_generation_prompt=prompting)
        images = [picture(seed) for seed in seeds[: text.count("<image>")]]
        return processor(text=[text], images=images or None, return_tensors="pt", add_special_tokens=False)

    batch = dict(processed(len(messages), False))
    batch["labels"] = torch.full_like(batch["input_ids"], -100)
    for at in range(1, len(messages), 2):
        start, end = (processed(*own)["input_ids"].shape[1] for own in ((at, True), (at + 1, False)))
        batch["labels"][:, start:end] = batch["input_ids"][:, start:end]
    return batch


def load(processor, source, most=256):
    return Loader("causal", processor.tokenizer, most, processor=processor).load([source], training=True)


def in_file(folder, records):
    write_records(folder / "a.jsonl", records)
    return DataFile(folder / "a.jsonl", "a.jsonl", None, Fields())


def as_paths(folder):
    for seed in range(3):
        (folder / f"{seed}.png").write_bytes(png(seed))
    return in_file(
        folder, [{"messages": own, "images": [f"{at}.png" for at in seeds]} for own, seeds in CHATS]
    )


def as_data_set(_):
    columns = {"messages": [own for own, _ in CHATS], "images": [list(map(picture, own)) for _, own in CHATS]}
    rows = datasets.Dataset.from_dict(columns).cast_column("images", datasets.List(datasets.Image()))
    return DataSet("rows", Fields(), rows)


def as_inline(folder):
    def inline(messages, seeds):
        text = json.dumps(messages)
        for seed in seeds:
            address = {"url": f"data:image/png;base64,{base64.b64encode(png(seed)).decode()}"}
            text = text.replace(json.dumps(IMAGE), json.dumps({"type": "image_url", "image_url": address}), 1)
        return {"messages": json.loads(text)}

    return in_file(folder, [inline(*chat) for chat in CHATS])


@pytest.mark.parametrize("source", [as_paths, as_data_set, as_inline])
def test_a_batch_is_the_processors_own_with_labels_on_the_answers(processor, tmp_path, source):
    batch = load(processor, source(tmp_path)).batch(np.arange(3))
    expected = [expected_batch(processor, *chat) for chat in CHATS]
    for key in ("input_ids", "labels"):
        rows = [
            row[mask.bool()].tolist() for row, mask in zip(batch[key], batch["attention_mask"], strict=True)
        ]
        assert rows == [own[key][0].tolist() for own in expected]
    assert torch.equal(batch["pixel_values"], torch.cat([expected[at]["pixel_values"] for at in (0, 2)]))


@pytest.mark.parametrize("question", ["what?", "<image>\nwhat?"])
def test_an_image_beside_plain_texts_goes_to_its_tag_or_first(processor, tmp_path, question):
    (tmp_path / "0.png").write_bytes(png(0))
    turns = [{"from": "human", "value": question}, {"from": "gpt", "value": "a cat"}]
    batch = load(processor, in_file(tmp_path, [{"conversations": turns, "image": "0.png"}])).batch(
        np.arange(1)
    )
    assert torch.equal(batch["labels"], expected_batch(processor, *CHATS[0])["labels"])


@pytest.mark.parametrize(
    ("images", "most", "cause"),
    [
        (["https://images.invalid/cat.png"], 256, "line 1: the image .* none is fetched"),
        (["absent.png"], 256, "there is no file"),
        (["a.jsonl"], 256, "cannot be read as JPEG"),
        (["0.png", "0.png"], 256, "places for 1 of the record's images, but it has 2"),
        (["0.png"], 31, "a chat with images is not cut"),
    ],
)
def test_a_bad_image_is_refused_with_its_record(processor, tmp_path, images, most, cause):
    (tmp_path / "0.png").write_bytes(png(0))
    with pytest.raises(UsageError, match=cause):
        load(processor, in_file(tmp_path, [{"messages": CHATS[0][0], "images": images}]), most)


@pytest.mark.slow
def test_train_has_the_eager_loss_and_saves_the_whole_model(processor, tmp_path):
    torch.manual_seed(0)
    config = tf.LlavaConfig(
        vision_config=tf.CLIPVisionConfig(**SIZES, image_size=8, patch_size=4),
        text_config=tf.LlamaConfig(**SIZES, vocab_size=len(processor.tokenizer), initializer_range=0.3),
        image_token_index=processor.image_token_id,
    )
    model = tf.LlavaForConditionalGeneration(config)
    for part in (model, processor):
        part.save_pretrained(tmp_path / "start")
    as_paths(tmp_path)
    options = ["--model", "start", "--data", "a.jsonl", "--out", "end", "--batch-size", 3, "--ranks", 2]
    first = train(tmp_path, *options, "--epochs", 1)[0]
    batches = [expected_batch(processor, *chat) for chat in CHATS]
    counts = [int((own["labels"] != -100).sum()) for own in batches]
    total = sum(model(**own).loss.item() * count for own, count in zip(batches, counts, strict=True))
    assert first["loss"] == pytest.approx(total / sum(counts), rel=1e-5)
    trained = tf.AutoModelForImageTextToText.from_pretrained(tmp_path / "end").model
    assert not torch.equal(*(own.multi_modal_projector.linear_1.weight for own in (trained, model.model)))
    assert tf.AutoProcessor.from_pretrained(tmp_path / "end").chat_template == TEMPLATE
