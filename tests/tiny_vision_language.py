"""Small seeded vision-language models, each with its processor. `tiny_export` then knows them."""

import hybrids
import tiny_transformers
import torch
import transformers as tf
from PIL import Image
from tiny_transformers import DECODER, VISION

from export_model.data import recordings
from export_model.data.corpus import Split
from export_model.inference.transformers.multimodal_processor import (
    NoVideoProcessor,
    without_videos,
)

TOKENS = {
    "image_token": "<image>",
    "video_token": "<video>",
    "boi_token": "<boi>",
    "eoi_token": "<eoi>",
}
QWEN_TOKENS = ("<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>")
GEMMA3_TOKENS = ("<image_soft_token>", "<video>", "<start_of_image>", "<end_of_image>")
GEMMA4_TOKENS = ("<|image|>", "<|video|>", "<|image>", "<image|>")
"""The clients look for these very names."""
IMAGE, VIDEO, BOI, EOI = range(260, 264)
TEXT = DECODER | {"vocab_size": 320, "max_position_embeddings": 256, "head_dim": 16}
TOWER = VISION | {"initializer_range": 0.2}
SQUARE = {"height": 32, "width": 32}


def photograph(index):
    """Each is of another size than the others, and than any that the export saw."""
    pixels = recordings.read_image(recordings.paths("images", Split.TUNING)[index])
    sizes = [(77, 50), (35, 118), (48, 48), (150, 31)]
    return Image.fromarray(pixels.transpose(1, 2, 0)).resize(sizes[index % 4])


def parts(image_mark, names=None, **tokens):
    """The tokenizer, and a template that takes only lists of parts, as LLaVA's does."""
    template = (
        "{% for m in messages %}[{{ m.role }}] {% for x in m.content %}"
        "{% if x.type == 'image' %}MARK{% else %}{{ x.text }}{% endif %}{% endfor %}\n{% endfor %}"
        "{% if add_generation_prompt %}[assistant] {% endif %}"
    )
    tokenizer = tiny_transformers.tokenizer()
    marks = dict(zip(TOKENS, names or TOKENS.values(), strict=True))
    tokenizer.add_tokens(list(marks.values()), special_tokens=True)
    tokenizer = tf.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer.backend_tokenizer,
        **tokenizer.special_tokens_map,
        extra_special_tokens=marks | tokens,
    )
    return {"tokenizer": tokenizer, "chat_template": template.replace("MARK", image_mark)}


def with_no_videos(cls, images, **others):
    return without_videos(cls)(image_processor=images, video_processor=NoVideoProcessor(), **others)


def llava():
    config = tf.LlavaConfig(
        text_config=tf.LlamaConfig(**TEXT, tie_word_embeddings=True),
        vision_config=tf.CLIPVisionConfig(**TOWER | {"num_hidden_layers": 2}),
        image_token_index=IMAGE,
        tie_word_embeddings=True,
    )
    images = tf.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=SQUARE)
    settings = {"patch_size": 8, "vision_feature_select_strategy": "default"}
    processor = tf.LlavaProcessor(
        images, **parts("<image>"), **settings, num_additional_image_tokens=1
    )
    return tf.LlavaForConditionalGeneration(config), processor


def gemma3(side=32, positions=256):
    layers = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
    config = tf.Gemma3Config(
        text_config=TEXT | layers | {"max_position_embeddings": positions},
        vision_config=TOWER | {"image_size": side},
        mm_tokens_per_image=(side // 8) ** 2,
        image_token_index=IMAGE,
        boi_token_index=BOI,
        eoi_token_index=EOI,
        tie_word_embeddings=False,
    )
    model = tf.Gemma3ForConditionalGeneration(config)
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight, std=0.3)
    images = tf.Gemma3ImageProcessor(size={"height": side, "width": side})
    others = parts("<start_of_image>", GEMMA3_TOKENS)
    return model, tf.Gemma3Processor(images, **others, image_seq_length=config.mm_tokens_per_image)


def qwen(config_class, model_class, processor_class, text, tower):
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}
    tower |= {"depth": 2, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2}
    config = config_class(
        text_config=TEXT | {"rope_parameters": rope} | text,
        vision_config=tower | {"patch_size": 8, "out_hidden_size": 32, "initializer_range": 0.2},
        image_token_id=IMAGE,
        video_token_id=VIDEO,
        vision_start_token_id=BOI,
        vision_end_token_id=EOI,
    )
    size = {"shortest_edge": 16 * 16, "longest_edge": 96 * 96}
    images = tf.Qwen2VLImageProcessor(patch_size=8, size=size)
    others = parts("<|vision_start|><|image_pad|><|vision_end|>", QWEN_TOKENS)
    return model_class(config), with_no_videos(processor_class, images, **others)


def qwen3_vl():
    tower = {"num_position_embeddings": 25, "deepstack_visual_indexes": [0, 1]}
    classes = tf.Qwen3VLConfig, tf.Qwen3VLForConditionalGeneration, tf.Qwen3VLProcessor
    return qwen(*classes, {"num_hidden_layers": 3}, tower)


def idefics3():
    config = tf.Idefics3Config(
        text_config=tf.LlamaConfig(**TEXT),
        vision_config=TOWER,
        image_token_id=IMAGE,
        pad_token_id=0,
    )
    images = tf.Idefics3ImageProcessor(
        size={"longest_edge": 64}, max_image_size={"longest_edge": 32}
    )
    others = parts("<image>")
    tiles = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    others["tokenizer"].add_tokens(["<global-img>", *tiles], special_tokens=True)
    processor = tf.Idefics3Processor(images, **others, image_seq_len=4)
    return tf.Idefics3ForConditionalGeneration(config), processor


def qwen2_vl():
    classes = tf.Qwen2VLConfig, tf.Qwen2VLForConditionalGeneration, tf.Qwen2VLProcessor
    return qwen(*classes, {"num_attention_heads": 2, "num_key_value_heads": 1}, {"embed_dim": 32})


def qwen2_5_vl():
    tower = {"window_size": 32, "fullatt_block_indexes": [1]}
    classes = tf.Qwen2_5_VLConfig, tf.Qwen2_5_VLForConditionalGeneration, tf.Qwen2_5_VLProcessor
    return qwen(*classes, {"num_attention_heads": 2, "num_key_value_heads": 1}, tower)


def qwen3_5():
    rope = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5}
    text = hybrids.DELTA_RULE | {"head_dim": 32, "vocab_size": 320, "max_position_embeddings": 256}
    text["rope_parameters"] = rope | {"mrope_section": [4, 2, 2]}
    classes = tf.Qwen3_5Config, tf.Qwen3_5ForConditionalGeneration, tf.Qwen3VLProcessor
    return qwen(*classes, text, {"num_position_embeddings": 25})


def paligemma():
    config = tf.PaliGemmaConfig(
        text_config=tf.GemmaConfig(**TEXT | {"vocab_size": 1500}),
        vision_config=tf.SiglipVisionConfig(**TOWER, projection_dim=32),
        image_token_index=IMAGE,
        projection_dim=32,
        tie_word_embeddings=False,
    )
    images = tf.SiglipImageProcessor(size=SQUARE)
    images.image_seq_length = 16
    processor = tf.PaliGemmaProcessor(images, parts("")["tokenizer"])
    return tf.PaliGemmaForConditionalGeneration(config), processor


def gemma4():
    text = hybrids.SHARED | {"vocab_size": 320, "vocab_size_per_layer_input": 320}
    text |= {"max_position_embeddings": 512, "use_bidirectional_attention": "vision"}
    tower = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "head_dim": 16}
    tower |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.2}
    patches = {"patch_size": 4, "pooling_kernel_size": 2}
    config = tf.Gemma4Config(
        text_config=text | {"global_head_dim": 32},
        vision_config=tower | patches | {"position_embedding_size": 256},
        image_token_id=IMAGE,
        video_token_id=VIDEO,
        audio_token_id=319,
        tie_word_embeddings=False,
    )
    images = tf.Gemma4ImageProcessor(**patches, max_soft_tokens=70)
    audio = {"audio_token": "<audio>", "boa_token": "<boa>", "eoa_token": "<eoa>"}
    others = parts("<|image|>", GEMMA4_TOKENS, **audio)
    others["feature_extractor"] = tf.Gemma4AudioFeatureExtractor()
    processor = with_no_videos(tf.Gemma4Processor, images, **others)
    return tf.Gemma4ForConditionalGeneration(config), processor


def internvl():
    config = tf.InternVLConfig(
        text_config=tf.Qwen2Config(**TEXT),
        vision_config=TOWER | {"image_size": [32, 32], "patch_size": [8, 8]},
        image_token_id=IMAGE,
        image_seq_length=4,
    )
    names = {"start_image_token": "<boi>", "end_image_token": "<eoi>"}
    others = parts("<image>", **names, context_image_token="<image>")
    images = tf.GotOcr2ImageProcessor(size=SQUARE, max_patches=4)
    processor = with_no_videos(tf.InternVLProcessor, images, **others, image_seq_length=4)
    return tf.InternVLForConditionalGeneration(config), processor


def llava_next():
    grids = {"image_grid_pinpoints": [[32, 64], [64, 32], [64, 64]]}
    config = tf.LlavaNextConfig(
        text_config=tf.LlamaConfig(**TEXT),
        vision_config=tf.CLIPVisionConfig(**TOWER | {"num_hidden_layers": 2}),
        image_token_index=IMAGE,
        **grids,
    )
    images = tf.LlavaNextImageProcessor(size={"shortest_edge": 32}, crop_size=SQUARE, **grids)
    settings = {"patch_size": 8, "vision_feature_select_strategy": "default"}
    processor = tf.LlavaNextProcessor(
        images, **parts("<image>"), **settings, num_additional_image_tokens=1
    )
    return tf.LlavaNextForConditionalGeneration(config), processor


tiny_transformers.MODELS |= {
    "llava": llava,
    "gemma3-vl": gemma3,
    "gemma3-vl-256": lambda: gemma3(side=128, positions=640),
    "qwen3-vl": qwen3_vl,
    "idefics3": idefics3,
    "qwen2-vl": qwen2_vl,
    "qwen2.5-vl": qwen2_5_vl,
    "qwen3.5-vl": qwen3_5,
    "paligemma": paligemma,
    "gemma4-vl": gemma4,
    "internvl": internvl,
    "llava-next": llava_next,
}
