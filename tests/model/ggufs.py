"""Small GGUF files, from llama.cpp's own writer."""

import gguf
import numpy as np


def write_gguf(path, file_type=gguf.LlamaFileType.MOSTLY_Q8_0, kv_heads=2, tokens=("a", "é")):
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_name(path.name)
    writer.add_block_count(3)
    writer.add_context_length(4096)
    writer.add_embedding_length(64)
    writer.add_head_count(4)
    writer.add_head_count_kv(kv_heads)
    writer.add_rope_freq_base(10000.0)
    writer.add_add_bos_token(True)
    writer.add_token_list(list(tokens))
    writer.add_token_scores([0.5] * len(tokens))
    writer.add_file_type(file_type)
    writer.add_tensor("token_embd.weight", np.ones((len(tokens), 64), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
