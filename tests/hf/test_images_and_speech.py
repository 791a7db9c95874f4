"""Models of images and speech, against eager on the whole step."""

import copy

import peft
import pytest
import torch
import transformers as tf

import ruda_compile as rc
from benchmarks.zoo.check import AXES, check, check_in_process
from benchmarks.zoo.tiny import instance
from ruda_compile.inspection.comparison import compare, eager_outcome
from ruda_compile.inspection.in_process import InProcess
from tests.hf.test_lengths_and_draws import plans_of, text

SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
SOUND = {"d_model": 16, "num_mel_bins": 4, "max_source_positions": 6, "encoder_layers": 1}
SOUND |= {"encoder_attention_heads": 2, "encoder_ffn_dim": 16}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def assert_split_and_exact(model, example, shares, whole, **axes):
    job = InProcess(model, example, rc.Mesh(**axes or {"data": 2}))
    found = compare(job.step(shares), eager_outcome(model, whole))
    assert found.matches(), found
    assert not any(plan.step.join for plan in plans_of(job))
    return job


def halves(batch, at):
    return [{key: own[part] for key, own in batch.items()} for part in (slice(at), slice(at, None))]


@pytest.mark.parametrize("kind", ["llava", slow("qwen3_vl"), slow("qwen2_5_vl"), slow("gemma3")])
def test_one_plan_serves_any_images_and_another_the_rank_without(kind):
    model, batches = instance(f"image/{kind}")
    assert len(plans_of(assert_split_and_exact(model, *batches))) == 2


@pytest.mark.slow
def test_images_are_split_over_the_model_axes():
    model, (example, shares, whole) = instance("image/qwen3_vl")
    assert_split_and_exact(model, example, [*shares, *[[]] * 6], whole, data=1, **dict.fromkeys(AXES, 2))


@pytest.mark.slow
def test_images_run_in_kernels_on_ranks(ranks):
    assert ranks.run(2, check, "image/qwen3_vl")[0]["outcome"] == "matches"


@pytest.mark.slow
def test_positions_that_count_the_images_of_earlier_samples_run_unsplit():
    assert check_in_process("image/hunyuan_vl", "data")["outcome"] == "unsplit"


def test_images_with_no_rows_are_as_none():
    model, (example, (first, (second,)), whole) = instance("image/llava")
    second = second | {"pixel_values": whole["pixel_values"][:0]}
    assert_split_and_exact(model, example, [first, second], whole)


@pytest.mark.slow
def test_a_users_statistic_over_the_images_is_that_of_the_step():
    model, (example, shares, whole) = instance("image/llava")
    model.model.multi_modal_projector.register_forward_hook(
        lambda _, args, rows: rows + rows.square().mean(0)
    )
    shares = [shares[0][0], [shares[0][1], shares[1][0]]]
    ours = InProcess(model, example, rc.Mesh(2)).step(shares)
    assert compare(ours, eager_outcome(model, whole)).matches()


def test_too_few_images_for_their_tokens_are_refused():
    model, (example, _, whole) = instance("image/llava")
    with pytest.raises(rc.RudaError, match="Image features and image tokens do not match"):
        InProcess(model, example, rc.Mesh(1)).step([whole | {"pixel_values": whole["pixel_values"][:1]}])


@pytest.mark.slow
def test_an_adapter_trains_on_images():
    model, batches = instance("image/qwen2_5_vl")
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "qkv"], init_lora_weights=False)
    assert_split_and_exact(peft.get_peft_model(model, config), *batches)


@pytest.mark.slow
def test_generate_places_new_tokens_after_the_images():
    model, (_, shares, _) = instance("image/qwen3_vl")
    batch = {key: own for key, own in shares[0][1].items() if key != "labels"}
    batch["attention_mask"] = torch.ones_like(batch["attention_mask"])
    expected = copy.deepcopy(model).eval().generate(**batch, max_new_tokens=4, do_sample=False)
    program = rc.compile(model.eval(), shares[0][1])
    assert program.generate(**batch, max_new_tokens=4).tolist() == expected.tolist()


def test_whisper():
    decoder = {"decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 16, "vocab_size": 64}
    tokens = {f"{name}_token_id": 1 for name in ("pad", "bos", "eos", "decoder_start")}
    model = tf.WhisperForConditionalGeneration(tf.WhisperConfig(**SOUND, **decoder, **tokens, init_std=0.3))
    whole = {"input_features": torch.randn(3, 4, 12), "labels": text(5, 3, 4)["labels"]}
    assert_split_and_exact(model, whole, halves(whole, 2), whole)


@pytest.mark.slow
def test_sounds_of_any_length_take_the_place_of_their_tokens():
    config = tf.Qwen2AudioConfig(
        audio_config=SOUND,
        text_config=SIZES | {"vocab_size": 64, "num_key_value_heads": 2},
        audio_token_index=1,
    )
    model, whole = tf.Qwen2AudioForConditionalGeneration(config), text(7, 6, 5)
    whole["input_ids"][0, 1:4] = whole["input_ids"][1, 2:4] = 1
    sounds = {"input_features": torch.randn(2, 4, 12)}
    sounds["feature_attention_mask"] = (torch.arange(12) < torch.tensor([[12], [8]])).long()
    (first, rest), (one, other) = halves(whole, 1), halves(sounds, 1)
    second, third = halves(rest, 1)
    assert_split_and_exact(model, whole | sounds, [[first | one, second | other], third], whole | sounds)


@pytest.mark.slow
def test_clip_contrasts_each_text_with_the_images_of_all_ranks():
    words = SIZES | {"vocab_size": 64, "bos_token_id": 1, "eos_token_id": 2}
    pictures = SIZES | {"image_size": 8, "patch_size": 4}
    model = tf.CLIPModel(tf.CLIPConfig(text_config=words, vision_config=pictures, projection_dim=8))
    whole = text(5, 3, 4) | {"pixel_values": torch.randn(3, 3, 8, 8)}
    del whole["labels"]
    shares, whole = [own | {"return_loss": True} for own in halves(whole, 2)], whole | {"return_loss": True}
    assert_split_and_exact(model, whole, shares, whole)
