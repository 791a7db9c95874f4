"""Models are fed as transformers means them to be, which their eager loss decides."""

import json
import os
import time
from functools import partial

import pytest
import torch
import transformers as tf
from torch.nn.functional import cross_entropy

from ruda_compile.cli.built_in import byte_tokenizer
from tests.cli.data.test_chats import PLAIN, answer, tokenizer_for, user
from tests.cli.forked import Training, train
from tests.cli.reading import write_records
from tests.cli.train.test_tasks import WORDS, mean_loss, pair, tokens

pytestmark = pytest.mark.slow

SIZES = {
    "vocab_size": 272,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.2,
    "pad_token_id": 0,
}
BART = {
    "vocab_size": 256,
    "d_model": 32,
    "init_std": 0.2,
    "dropout": 0.0,
    "decoder_layers": 1,
    "decoder_ffn_dim": 32,
}
TEXTS = ["the ferry left.", "no."]
LETTERS = [(letter, -1.0) for letter in "▁abcdefghijklmnopqrstuvwxyz."]


def first_loss(folder, model, records, *options, tokenizer=None):
    model.save_pretrained(folder / "start")
    (tokenizer or byte_tokenizer()).save_pretrained(folder / "start")
    write_records(folder / "a.jsonl", records)
    files = ["--model", "start", "--data", "a.jsonl", "--out", "end", "--batch-size", len(records)]
    return train(folder, *files, "--epochs", 1, *options)[0]["loss"]


def next_token_loss(model, rows):
    losses = [
        cross_entropy(model.eval()(input_ids=row).logits[0, :-1], row[0, 1:], reduction="none")
        for row in rows
    ]
    return pytest.approx(torch.cat(losses).mean().item(), rel=1e-5)


def qwen3_5():
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    text = SIZES | {"layer_types": ["full_attention"] * 2}
    return tf.Qwen3_5ForConditionalGeneration(tf.Qwen3_5Config(text_config=text, vision_config=vision))


def llama4():
    vision = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 64, "num_attention_heads": 2}
    vision |= dict.fromkeys(("vision_output_dim", "projector_input_dim", "projector_output_dim"), 16)
    text = SIZES | {"intermediate_size_mlp": 32, "num_local_experts": 2}
    return tf.Llama4ForConditionalGeneration(tf.Llama4Config(text_config=text, vision_config=vision))


def gemma3():
    vision = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    return tf.Gemma3ForConditionalGeneration(tf.Gemma3Config(text_config=SIZES, vision_config=vision))


def bart():
    return tf.BartForCausalLM(tf.BartConfig(**BART))


def mamba():
    return tf.MambaForCausalLM(
        tf.MambaConfig(vocab_size=256, hidden_size=32, num_hidden_layers=2, state_size=4)
    )


def gpt_oss():
    return tf.GptOssForCausalLM(tf.GptOssConfig(**SIZES, num_local_experts=4, num_experts_per_tok=2))


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (qwen3_5, []),
        (llama4, []),
        (llama4, ["--lora", 2, "--merge"]),
        (gemma3, []),
        (bart, ["--ranks", 2]),
        (bart, ["--pack"]),
        (mamba, ["--lora", 2, "--merge"]),
        (gpt_oss, ["--lora", 2, "--merge", "--expert-parallel", 2]),
    ],
)
def test_a_causal_model_learns_the_next_token_and_loads_again(tmp_path, make, options):
    torch.manual_seed(0)
    model, rows = make(), [tokens(f"{text}\0") for text in TEXTS]

    loss = first_loss(
        tmp_path, model, [{"text": text} for text in TEXTS], "--eval-data", "a.jsonl", "--lr", 1e-3, *options
    )

    assert loss == next_token_loss(model, rows)
    *_, last = (tmp_path / "end" / "metrics.jsonl").read_text().splitlines()
    assert json.loads(last)["eval_loss"] == next_token_loss(
        tf.AutoModelForCausalLM.from_pretrained(tmp_path / "end"), rows
    )
    assert json.loads(last)["eval_loss"] < loss


def test_a_text_opens_as_its_tokenizer_opens_it(tmp_path):
    tokenizer = tf.XGLMTokenizer(
        vocab=[*((each, 0.0) for each in ("<s>", "<pad>", "</s>", "<unk>")), *LETTERS]
    )
    sizes = {"d_model": 32, "ffn_dim": 32, "num_layers": 1, "attention_heads": 2, "init_std": 0.2}
    model = tf.XGLMForCausalLM(tf.XGLMConfig(vocab_size=64, dropout=0.0, attention_dropout=0.0, **sizes))
    rows = [torch.tensor([[*tokenizer(text)["input_ids"], tokenizer.eos_token_id]]) for text in TEXTS]
    assert first_loss(
        tmp_path, model, [{"text": text} for text in TEXTS], tokenizer=tokenizer
    ) == next_token_loss(model, rows)


def test_a_classifier_that_reads_the_last_position_is_padded_on_the_left(tmp_path):
    specials = [(each, 0.0) for each in ("<unk>", "<s>", "</s>", "<cls>", "<sep>", "<pad>", "<mask>")]
    tokenizer = tf.XLNetTokenizer(vocab=specials + LETTERS)
    sizes = {"d_model": 32, "n_layer": 1, "n_head": 2, "d_inner": 32, "initializer_range": 0.3}
    config = tf.XLNetConfig(vocab_size=64, dropout=0.0, summary_last_dropout=0.0, **sizes)
    model, records = (
        tf.XLNetForSequenceClassification(config),
        [{"text": TEXTS[at], "label": at} for at in (0, 1)],
    )
    expected = model(
        **tokenizer(TEXTS, padding=True, return_tensors="pt"), labels=torch.arange(2)
    ).loss.item()
    assert first_loss(tmp_path, model, records, tokenizer=tokenizer) == pytest.approx(expected, rel=1e-5)


def test_layer_drop_stays_on(tmp_path):
    chances = {"encoder_layerdrop": 1 - 1e-9, "decoder_layerdrop": 0.0, "attention_dropout": 0.0}
    config = tf.M2M100Config(**BART, encoder_layers=1, encoder_ffn_dim=32, **chances)
    model = tf.M2M100ForConditionalGeneration(config).train()
    records, batches = zip(*(pair(*words) for words in WORDS), strict=True)
    expected = mean_loss(model, batches)[0].item()
    assert first_loss(tmp_path, model, records) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("options", [[], ["--lora", 8, "--lora-targets", "all-linear", "lm_head"]])
def test_the_result_stops_where_its_answers_did(tmp_path, options):
    tokenizer, chat = tokenizer_for(PLAIN), [user("Ready?"), answer("Aye.")]
    model = tf.LlamaForCausalLM(tf.LlamaConfig(**SIZES, eos_token_id=tokenizer.eos_token_id))
    first_loss(
        tmp_path, model, [{"messages": chat}], "--epochs", 80, "--lr", 0.02, *options, tokenizer=tokenizer
    )

    prompt = tf.AutoTokenizer.from_pretrained(tmp_path / "end").apply_chat_template(
        chat[:1], add_generation_prompt=True, return_tensors="pt"
    )
    whole = tf.AutoModelForCausalLM.from_pretrained(tmp_path / "end").generate(**prompt, max_new_tokens=20)
    assert tokenizer.decode(whole[0, prompt["input_ids"].shape[1] :]) == "Aye.<|stop|>" + "</s>" * bool(
        options
    )


def test_a_run_whose_template_prints_the_date_resumes_on_another_day(tmp_path):
    tokenizer = tokenizer_for("{{ strftime_now('%d %b') }}" + PLAIN)
    tokenizer.save_pretrained(tmp_path / "start")
    tf.LlamaConfig(**SIZES).save_pretrained(tmp_path / "start")
    write_records(tmp_path / "a.jsonl", [{"messages": [user("a"), answer("b")]}])
    command = ["--model", "start", "--data", "a.jsonl", "--resume"]

    # The two zones are a day apart.
    for zone, steps in (("WEST12", 1), ("EAST-12", 2)):
        result = Training(tmp_path, *command, "--steps", steps, before=partial(move_to, zone)).result()
        assert (result.returncode, json.loads(result.stdout)["step"]) == (0, steps), result.stderr


def move_to(zone):
    os.environ["TZ"] = zone
    time.tzset()
