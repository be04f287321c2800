"""A tiny random vision-language model of each family, with its own processor and a chat template of its kind."""

import importlib
import json
import sys

import families
import numpy as np
import PIL.Image
import tiny
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

from rlplug.interfaces.images import TAG, Image

QWEN_TOKENS = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
QWEN = {
    "tokens": QWEN_TOKENS,
    "keys": ["image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id"],
    "marker": "<|vision_start|><|image_pad|><|vision_end|>",
    "pixels": {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 4, "merge_size": 2}
    | {"temporal_patch_size": 2, "size": {"shortest_edge": 64, "longest_edge": 2048}},
}
QWEN_TOWER = {"depth": 2, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
QWEN_TOWER |= {"patch_size": 4, "initializer_range": 0.1}
QWEN3_TOWER = QWEN_TOWER | {"num_position_embeddings": 16}
ROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}
TOWER = families.TOWER | {"num_hidden_layers": 2, "patch_size": 4, "initializer_range": 0.1}
TEXT = {"vocab_size": 96, "pad_token_id": 95}
FAMILIES = {
    "idefics3": {
        "tokens": ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
        + [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)],
        "keys": ["image_token_id"],
        "marker": "<image>",
        "pixels": {"image_processor_type": "Idefics3ImageProcessor", "size": {"longest_edge": 32}}
        | {"max_image_size": {"longest_edge": 16}},
        "processor": {"processor_class": "Idefics3Processor", "image_seq_len": 4},
        "config": {
            "text_config": families.HEADS | {"model_type": "llama"},
            "vision_config": TOWER | {"image_size": 16},
            "scale_factor": 2,
            "pad_token_id": 95,
        },
    },
    "qwen2_5_vl": QWEN
    | {
        "processor": {"processor_class": "Qwen2_5_VLProcessor"},
        "config": {
            "text_config": families.TEXT | {"rope_parameters": ROPE},
            "vision_config": QWEN_TOWER | {"window_size": 16, "fullatt_block_indexes": [1]},
        },
    },
    "qwen3_vl": QWEN
    | {
        "processor": {"processor_class": "Qwen3VLProcessor"},
        "config": {
            "text_config": families.HEADS
            | {"num_hidden_layers": 3, "rope_parameters": ROPE | {"mrope_interleaved": True}},
            "vision_config": QWEN3_TOWER | {"deepstack_visual_indexes": [0, 1]},
        },
    },
    "qwen3_5": QWEN
    | {
        "processor": {"processor_class": "Qwen3VLProcessor"},
        "config": {
            "text_config": families.QWEN3_5
            | {"rope_parameters": families.QWEN3_5["rope_parameters"] | {"rope_theta": 100.0}},
            "vision_config": QWEN3_TOWER,
        },
    },
    "gemma3": {
        "tokens": ["<start_of_image>", "<end_of_image>", "<image_soft_token>"],
        "keys": ["boi_token_index", "eoi_token_index", "image_token_index"],
        "names": ["boi_token", "eoi_token", "image_token"],
        "marker": "<start_of_image>",
        "pixels": {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 16, "width": 16}},
        "processor": {"processor_class": "Gemma3Processor", "image_seq_length": 4},
        "config": {
            "text_config": families.FAMILIES["gemma3"]["text_config"],
            "vision_config": TOWER | {"image_size": 16, "vision_use_head": False},
            "mm_tokens_per_image": 4,
        },
    },
    "gemma4": {
        "tokens": ["<|image>", "<image|>", "<|image|>", "<|video|>", "<|audio>", "<|audio|>", "<audio|>"],
        "keys": [*(f"{x}_token_id" for x in ("boi", "eoi", "image", "video", "boa", "audio")), "eoa_token_index"],
        "names": [f"{x}_token" for x in ("boi", "eoi", "image", "video", "boa", "audio", "eoa")],
        "marker": "<|image|>",
        # Its processor takes no fewer tokens.
        "pixels": {"image_processor_type": "Gemma4ImageProcessor", "patch_size": 4, "max_soft_tokens": 70}
        | {"pooling_kernel_size": 2},
        "processor": {"processor_class": "Gemma4Processor", "image_seq_length": 70},
        "config": {
            "text_config": families.GEMMA4
            | {"vocab_size_per_layer_input": 96, "use_bidirectional_attention": "vision"},
            "vision_config": TOWER
            | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 160, "pooling_kernel_size": 2},
        },
    },
    "mistral3": {
        "tokens": ["[IMG]", "[IMG_BREAK]", "[IMG_END]"],
        "keys": ["image_token_index"],
        "marker": "[IMG]",
        "pixels": {"image_processor_type": "PixtralImageProcessor", "patch_size": 4, "size": {"longest_edge": 32}},
        "processor": {"processor_class": "PixtralProcessor", "patch_size": 4, "spatial_merge_size": 2},
        "config": {
            "text_config": families.HEADS | {"model_type": "mistral", "sliding_window": None},
            "vision_config": TOWER | {"model_type": "pixtral", "head_dim": 16, "image_size": 32},
            "tie_word_embeddings": False,
        },
    },
}
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{% if part.type == 'image' %}MARKER{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}<eot>{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)


def save_tokenizer(folder, family):
    """The tokenizer of `tiny.py`, with the family's tokens after its own. Returns their ids."""
    from transformers import PreTrainedTokenizerFast

    spec = FAMILIES[family]
    vocabulary = {token: index for index, token in enumerate(tiny.VOCABULARY + spec["tokens"])}
    inner = Tokenizer(models.BPE(vocabulary, [], unk_token="<unk>"))
    inner.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated")
    inner.decoder = decoders.Fuse()
    inner.add_special_tokens(tiny.SPECIAL + spec["tokens"])
    PreTrainedTokenizerFast(
        tokenizer_object=inner,
        chat_template=TEMPLATE.replace("MARKER", spec["marker"]),
        extra_special_tokens=dict(zip(spec.get("names", []), spec["tokens"], strict=False)),
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",
        unk_token="<unk>",
    ).save_pretrained(folder)
    return [vocabulary[token] for token in spec["tokens"]]


def allow_pixtral():
    """Mistral 3's processor imports one function from a module that needs torchvision. Its PIL twin has that too."""
    import transformers
    from transformers.models import pixtral

    if not transformers.utils.is_torchvision_available():
        twin = importlib.import_module(f"{pixtral.__name__}.image_processing_pil_pixtral")
        sys.modules[f"{pixtral.__name__}.image_processing_pixtral"] = twin
        processor = importlib.import_module(f"{pixtral.__name__}.processing_pixtral").PixtralProcessor
        transformers.PixtralProcessor = pixtral.PixtralProcessor = processor


def build(family, folder, **text_changes):
    """Saves the model, its tokenizer and its processor. No norm, bias or projection stays trivial."""
    import torch
    from transformers import AutoConfig, AutoModelForImageTextToText

    spec = FAMILIES[family]
    if family == "mistral3":
        allow_pixtral()
    options = json.loads(json.dumps(spec["config"]))  # transformers changes nested settings in place.
    options["text_config"] |= TEXT | text_changes
    options |= dict(zip(spec["keys"], save_tokenizer(folder, family), strict=False))
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(family, **options))
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.ndim == 1 or "embed_tokens" in name or not weight.any():
                weight += 0.1 * torch.randn_like(weight)
            if name.endswith("A_log"):  # As initialised, a recurrent state forgets within a token or two.
                weight -= 4
    model.generation_config.eos_token_id = [tiny.EOS, tiny.EOT]
    model.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(spec["pixels"]))
    (folder / "processor_config.json").write_text(json.dumps(spec["processor"]))
    return folder


def picture(seed, width=24, height=16):
    """An `Image` of noise. Its tag, `str(picture(0))`, goes into a message's text."""
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    return Image.of(PIL.Image.fromarray(pixels))


def reference_processor(folder, **image_options):
    """transformers' processor, built without rlplug. Its video part would need torchvision, so it has none."""
    import transformers
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    settings = json.loads((folder / "processor_config.json").read_text())
    family = getattr(transformers, settings.pop("processor_class"))
    unchecked = type(family.__name__, (family,), {"check_argument_for_proper_class": lambda *_: None})
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    parts = {"image_processor": AutoImageProcessor.from_pretrained(folder, **image_options), "tokenizer": tokenizer}
    return unchecked(**settings | dict.fromkeys(family.get_attributes()) | parts, chat_template=tokenizer.chat_template)


def reference_inputs(folder, messages, **image_options):
    """The keywords of transformers' forward pass for a chat with tags, all images in one call of the processor."""
    chat = []
    for message in messages:
        parts = []
        for index, piece in enumerate(TAG.split(message["content"])):
            if index % 2:
                parts.append({"type": "image", "image": Image.with_hash(piece).open()})
            elif piece:
                parts.append({"type": "text", "text": piece})
        chat.append(message | {"content": parts})
    processor = reference_processor(folder, **image_options)
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    return dict(processor.apply_chat_template(chat, **options))
