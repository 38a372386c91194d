"""Writes GGUF files. It needs only torch and gguf, so ComfyUI's Python can import it too."""

import gguf
import torch


def write_gguf(path, tensors, kind, prefix="", architecture="flux"):
    """Stores matrices as `kind`, such as Q8_0, and all else in fp32. Gives the values that the file stands for."""
    writer, ggml, values = gguf.GGUFWriter(path, architecture), gguf.GGMLQuantizationType[kind], {}
    block, _ = gguf.GGML_QUANT_SIZES[ggml]
    for key, tensor in tensors.items():
        values[key] = tensor.detach().float()
        if tensor.ndim == 2 and tensor.shape[1] % block == 0:
            data = gguf.quantize(values[key].numpy(), ggml)
            values[key] = torch.from_numpy(gguf.dequantize(data, ggml))
            writer.add_tensor(prefix + key, data, raw_dtype=ggml)
        else:
            writer.add_tensor(prefix + key, values[key].numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return values
