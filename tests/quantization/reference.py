"""Both formats written out element by element, and dense models with the values that they decode to."""

import copy
import json

import numpy
import torch
from safetensors.torch import load_file, save_file

from ruda_compile.ops.packed import NF4_CODEBOOK

AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)


def nf4(matrix, block_size):
    """The bytes, the scales and the decoded matrix."""
    values, codebook = matrix.detach().float().flatten().numpy(), numpy.float32(NF4_CODEBOOK)
    midpoints, codes, scales, decoded = (codebook[:-1] + codebook[1:]) / 2, [], [], []
    for start in range(0, len(values), block_size):
        block = values[start : start + block_size]
        scales.append(abs(block).max())
        own = (midpoints < (block / (scales[-1] or 1))[:, None]).sum(1)
        codes += own.tolist()
        decoded += (codebook[own] * scales[-1]).tolist()
    packed = [16 * high + low for high, low in zip(codes[::2], [*codes, 7][1::2], strict=False)]
    return (
        torch.tensor(packed, dtype=torch.uint8),
        torch.tensor(scales),
        torch.tensor(decoded).view(matrix.shape),
    )


def awq(inputs, outputs, group_size, dtype=torch.float16):
    """Random tensors as a checkpoint has them, and the matrix [outputs, inputs] that they mean."""
    groups = inputs // group_size
    codes, zeros = torch.randint(16, (inputs, outputs)), torch.randint(16, (groups, outputs))
    scales = (torch.rand(groups, outputs) * 0.04 + 0.01).to(dtype)

    def words(levels):
        unsigned = sum(levels[:, column::8] << 4 * nibble for column, nibble in enumerate(AWQ_NIBBLES))
        return torch.from_numpy(unsigned.numpy().astype(numpy.uint32).view(numpy.int32))

    group = torch.arange(inputs) // group_size
    matrix = ((codes - zeros[group]).to(dtype) * scales[group]).float().T.contiguous()
    return {"qweight": words(codes), "qzeros": words(zeros), "scales": scales}, matrix


def dense_twin(dense, packed, block_size):
    """`dense`, with the weights that `packed` holds in NF4 rounded likewise, and frozen."""
    twin = copy.deepcopy(dense)
    for name, weight in twin.named_parameters():
        if f"{name}_codes" in packed.state_dict():
            layer = twin.get_submodule(name.rpartition(".")[0])
            transposed = type(layer).__name__ == "Conv1D" or getattr(layer, "is_transposed", False)
            for matrix in weight.requires_grad_(False).view(-1, *weight.shape[-2:]):
                matrix = matrix.T if transposed else matrix
                matrix.copy_(nf4(matrix, block_size)[2])
    return twin


def write_awq(model, folder, **settings):
    """Saves the model with random AWQ projections in folder/awq, and with their values in folder/dense."""
    torch.manual_seed(2)
    for kind in ("awq", "dense"):
        model.save_pretrained(folder / kind)
    dense = load_file(folder / "dense/model.safetensors")
    packed = dict(dense)
    for key, weight in dense.items():
        if weight.dim() == 2 and ".layers." in key and not key.endswith(".gate.weight"):
            parts, dense[key] = awq(weight.shape[1], weight.shape[0], 8)
            del packed[key]
            packed |= {key.removesuffix("weight") + part: value for part, value in parts.items()}
    for kind, tensors in (("awq", packed), ("dense", dense)):
        save_file({key: own.clone() for key, own in tensors.items()}, folder / kind / "model.safetensors")
    usual = {"quant_method": "awq", "bits": 4, "group_size": 8, "zero_point": True, "version": "gemm"}
    config = json.loads((folder / "awq/config.json").read_text()) | {"quantization_config": usual | settings}
    (folder / "awq/config.json").write_text(json.dumps(config))
