"""These private names lie behind stored weights: what pickles hold, and how transformers names tensors."""

import importlib
import re
from collections.abc import Iterable
from importlib.util import find_spec

import torch
from torch import Tensor, nn

# All that the `.metadata` pickle of a torch.distributed.checkpoint folder needs to be read.
METADATA_GLOBALS = {
    "torch.distributed.checkpoint.metadata": {
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorStorageMetadata",
        "ChunkStorageMetadata",
        "TensorProperties",
        "_MEM_FORMAT_ENCODING",
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size"},
    "pathlib": {"PosixPath"},
    "pathlib._local": {"PosixPath"},
}

# What the pickles of `torch.save` name, for storages and tensors.
STORAGE_DTYPES = {
    "torch.DoubleStorage": torch.float64,
    "torch.FloatStorage": torch.float32,
    "torch.HalfStorage": torch.float16,
    "torch.BFloat16Storage": torch.bfloat16,
    "torch.LongStorage": torch.int64,
    "torch.IntStorage": torch.int32,
    "torch.ShortStorage": torch.int16,
    "torch.CharStorage": torch.int8,
    "torch.ByteStorage": torch.uint8,
    "torch.BoolStorage": torch.bool,
    "torch.ComplexFloatStorage": torch.complex64,
    "torch.ComplexDoubleStorage": torch.complex128,
    "torch.storage.UntypedStorage": torch.uint8,
}
TENSOR_BUILDERS = ("torch._utils._rebuild_tensor_v2", "torch._utils._rebuild_tensor_v3")
PARAMETER_BUILDERS = ("torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state")
SUBCLASS_BUILDER = "torch._tensor._rebuild_from_type_v2"
# Plain data that Composer's and Lightning's checkpoints hold beside their weights.
UNUSED_GLOBALS = (
    "builtins.bytearray",
    "datetime.datetime",
    "datetime.timedelta",
    "numpy.core.multiarray._reconstruct",
    "numpy._core.multiarray._reconstruct",
    "numpy.dtype",
    "numpy.ndarray",
    "torch.Tensor",
    "torch.device",
    "torch.torch_version.TorchVersion",
)
_LOADING = "transformers.core_model_loading"  # It came with version 5.


def as_published(model: nn.Module, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Returns a model's tensors, named and cut as its family's files have them."""
    if find_spec(_LOADING) is None:
        return tensors
    return importlib.import_module(_LOADING).revert_weight_conversion(model, tensors)


def loaded_names(model: nn.Module, keys: Iterable[str]) -> dict[str, str]:
    """Returns the name that `from_pretrained` gives each key of a model's files, whether or not it has it."""
    own, prefix = model.state_dict(), f"{model.base_model_prefix}."
    if find_spec(_LOADING) is None:
        renamed = {key: key for key in keys}
        for old, new in getattr(model, "_checkpoint_conversion_mapping", {}).items():
            renamed = {key: re.sub(old, new, key) if name == key else name for key, name in renamed.items()}
    else:
        loading = importlib.import_module(_LOADING)
        steps = importlib.import_module("transformers.conversion_mapping").get_model_conversion_mapping(model)
        renamings = [step for step in steps if isinstance(step, loading.WeightRenaming)]
        converters = [step for step in steps if isinstance(step, loading.WeightConverter)]
        renamed = {key: loading.rename_source_key(key, renamings, converters)[0] for key in keys}
    return {
        key: next((x for x in (name, name.removeprefix(prefix), prefix + name, key) if x in own), name)
        for key, name in renamed.items()
    }


def fp32_patterns(model: nn.Module, dtype: torch.dtype) -> list[str]:
    """Returns patterns for the tensors that transformers loads in fp32 when it is asked for `dtype`."""
    lists = ["_keep_in_fp32_modules_strict"]
    if dtype == torch.float16:
        lists.append("_keep_in_fp32_modules")
    return [pattern.replace("*", ".*") for name in lists for pattern in getattr(model, name, None) or ()]


def ignored_patterns(model: nn.Module) -> list[str]:
    """Returns patterns for the keys that transformers passes over without a warning as it loads."""
    return list(getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ())
