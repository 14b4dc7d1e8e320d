"""A real vision model, as the two GGUF files that llama.cpp and Ollama take."""

import json
import shutil
import struct
from contextlib import closing

import gguf

from gateway.local.llama import write_llama
from gateway.local.stores import Repository
from gateway.local.tensors import Tensor, as_it_is, stored_tensors, write_file

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
_TEXT = "model.text_model."


def write(folder):
    """Gives the model's own folder, its language model, and its projector."""
    hub = Repository(MODEL)
    source = hub.fetch(
        [one for one in hub.files if one.endswith((".json", ".txt", ".safetensors"))]
    )
    config = json.loads((source / "config.json").read_text())
    text = _as_llama(source, config, folder / "text")
    write_llama(text, folder / "text.gguf")
    shutil.rmtree(text)
    _write_projector(source, config, folder / "projector.gguf")
    return source, folder / "text.gguf", folder / "projector.gguf"


def _as_llama(source, config, folder):
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    (folder / "config.json").write_text(json.dumps(config["text_config"]))
    with (source / "model.safetensors").open("rb") as whole:
        header = json.loads(whole.read(*struct.unpack("<Q", whole.read(8))))
        kept = {
            name.replace(_TEXT, "model."): place
            for name, place in header.items()
            if name.startswith((_TEXT, "lm_head."))
        }
        written = json.dumps(kept).encode()
        written += b" " * (-len(written) % 8)
        with (folder / "model.safetensors").open("wb") as part:
            part.write(struct.pack("<Q", len(written)) + written)
            shutil.copyfileobj(whole, part)
    return folder


def _write_projector(source, config, target):
    vision, layers = config["vision_config"], config["vision_config"].get("num_hidden_layers", 12)
    names, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, layers), {}
    for name, stored in stored_tensors(source):
        if name.startswith(("model.vision_model.", "model.connector.")):
            tensor = as_it_is(name, stored)
            renamed = names.get_name(name, try_suffixes=(".weight", ".bias"))
            tensors[renamed] = Tensor(tensor.shape, tensor.load, precise=True)  # quicker on a CPU
    with closing(gguf.GGUFWriter(target, "clip")) as writer:
        writer.add_type(gguf.GGUFType.MMPROJ)
        writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
        writer.add_clip_has_vision_encoder(True)
        writer.add_clip_projector_type(gguf.VisionProjectorType.IDEFICS3)
        writer.add_vision_projection_dim(config["text_config"]["hidden_size"])
        writer.add_vision_projector_scale_factor(config["scale_factor"])
        writer.add_vision_image_size(vision["image_size"])
        writer.add_vision_preproc_image_size(vision["image_size"])  # one tile, for speed
        writer.add_vision_patch_size(vision["patch_size"])
        writer.add_vision_embedding_length(vision["hidden_size"])
        writer.add_vision_feed_forward_length(vision.get("intermediate_size", 3072))
        writer.add_vision_block_count(layers)
        writer.add_vision_head_count(vision["num_attention_heads"])
        writer.add_vision_attention_layernorm_eps(vision.get("layer_norm_eps", 1e-6))
        writer.add_vision_use_gelu(True)
        writer.add_vision_image_mean([0.5] * 3)
        writer.add_vision_image_std([0.5] * 3)
        write_file(writer, tensors)
