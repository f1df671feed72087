"""Tiny Hugging Face models with random weights, saved in the standard layouts."""

import string
from pathlib import Path

import torch

WORDS = "a an the photo of picture dark light bright square image cat dog left right".split()  # noqa: SIM905


def write_bert(directory):
    from transformers import BertConfig, BertModel, BertTokenizer

    torch.manual_seed(0)
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS, *string.digits]
    BertTokenizer(vocab={word: index for index, word in enumerate(vocabulary)}).save_pretrained(directory)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    BertModel(BertConfig(vocab_size=len(vocabulary), **sizes)).save_pretrained(directory)
    return Path(directory)


def build_clip_tokenizer():
    from transformers import CLIPTokenizer

    letters = [*string.ascii_lowercase, *(f"{letter}</w>" for letter in string.ascii_lowercase)]
    vocabulary = {token: index for index, token in enumerate([*letters, "<|startoftext|>", "<|endoftext|>"])}
    return CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=77)


CLIP_TEXT = {"vocab_size": 54, "bos_token_id": 52, "eos_token_id": 53, "pad_token_id": 53, "projection_dim": 16}
CLIP_LAYER_CONFIG = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def write_clip(directory):
    from transformers import CLIPConfig, CLIPModel

    torch.manual_seed(0)
    vision = CLIP_LAYER_CONFIG | {"image_size": 16, "patch_size": 8}
    model = CLIPModel(CLIPConfig(text_config=CLIP_TEXT | CLIP_LAYER_CONFIG, vision_config=vision, projection_dim=16))
    model.save_pretrained(directory)
    build_clip_tokenizer().save_pretrained(directory)
    return model.eval()


def write_vae(directory, seed=0):
    from diffusers import AutoencoderKL

    torch.manual_seed(seed)
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    vae = AutoencoderKL(block_out_channels=[8, 8], norm_num_groups=4, scaling_factor=2.0, shift_factor=0.1, **blocks)
    vae.save_pretrained(directory)
    return vae.eval().requires_grad_(False)


def write_ddpm(directory, **schedule):
    from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel

    torch.manual_seed(0)
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [4]}
    unet = UNet2DModel(8, 1, 1, layers_per_block=1, norm_num_groups=2, attention_head_dim=4, **blocks)
    DDPMPipeline(unet, DDPMScheduler(**schedule)).save_pretrained(directory)


def write_pipeline(directory, family):
    import diffusers
    import transformers

    torch.manual_seed(0)
    clip = transformers.CLIPTextConfig(**CLIP_TEXT | CLIP_LAYER_CONFIG)
    pieces = ["<pad>", "</s>", "<unk>", *(f"▁{word}" for word in WORDS)]
    t5_tokenizer = transformers.T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0)
    t5 = transformers.T5EncoderModel(
        transformers.T5Config(vocab_size=32, d_model=48, d_ff=16, d_kv=8, num_layers=1, num_heads=2)
    )
    common_options = {"num_layers": 1, "attention_head_dim": 16, "num_attention_heads": 2, "joint_attention_dim": 48}
    components = {"vae": write_vae(f"{directory}/vae"), "tokenizer": build_clip_tokenizer()}
    if family == "flux":
        transformer = diffusers.FluxTransformer2DModel(
            in_channels=16,
            num_single_layers=1,
            pooled_projection_dim=16,
            axes_dims_rope=[4, 6, 6],
            guidance_embeds=True,
            **common_options,
        )
        components |= {
            "text_encoder": transformers.CLIPTextModel(clip),
            "text_encoder_2": t5,
            "tokenizer_2": t5_tokenizer,
        }
        scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0, use_dynamic_shifting=True)
        pipeline = diffusers.FluxPipeline(scheduler=scheduler, transformer=transformer, **components)
    else:
        transformer = diffusers.SD3Transformer2DModel(
            sample_size=8,
            in_channels=4,
            out_channels=4,
            caption_projection_dim=32,
            pooled_projection_dim=32,
            **common_options | {"num_layers": 2},
        )
        components |= {f"text_encoder{suffix}": transformers.CLIPTextModelWithProjection(clip) for suffix in ("", "_2")}
        components |= {"tokenizer_2": build_clip_tokenizer(), "text_encoder_3": t5, "tokenizer_3": t5_tokenizer}
        components |= {"text_encoder_3": None, "tokenizer_3": None} if family == "sd3-without-t5" else {}
        scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)
        pipeline = diffusers.StableDiffusion3Pipeline(scheduler=scheduler, transformer=transformer, **components)
    pipeline.save_pretrained(directory)
    missing_components = {name: None for name, component in components.items() if component is None}
    loaded = type(pipeline).from_pretrained(directory, **missing_components)
    loaded.set_progress_bar_config(disable=True)
    return loaded
