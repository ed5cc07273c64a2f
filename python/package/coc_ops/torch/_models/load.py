"""Makes a sharded model from a checkpoint, of which each rank reads only its shards.

transformers builds the model and loads its small tensors. For each linear and embedding it gets a placeholder
that takes no memory, which the library's reader then replaces.
"""

from __future__ import annotations

import os
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch

from ... import _native
from ..._native import PreparedWeight
from .._functions import pure_matmul
from .._groups import Group, context, name_of, place
from .._shard import Shard, even_shards
from . import plan, ranks
from .parallelize import apply, check_same
from .weights import Weights

_DTYPES = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32}
_Part = tuple[int, int, int]


def load(
    name_or_folder: str | os.PathLike[str],
    group: Group = None,
    dtype: torch.dtype | str | None = None,
    *,
    device: Any = None,
    revision: str | None = None,
) -> Any:
    """Collective: as `parallelize`, for a safetensors checkpoint on the hub or in a folder, quantised or not.

    `dtype` is that of the float weights and the activations, by default the checkpoint's. `device` is
    PyTorch's default one unless it is given. If one rank fails, all raise.
    """
    group = name_of(group)
    with ranks.together(group, "load"):
        # This also settles which device "cuda" means.
        device = torch.empty(0, device=device).device
        loader = _Loader(_folder(os.fspath(name_or_folder), revision), group, dtype, device)
        equal = loader.equal_ties()
    copies = set(equal).intersection(*ranks.exchange(equal, group))
    with ranks.together(group, "load"), torch.inference_mode(False):
        model = loader.model(without=copies)
        made = plan.make(model, place(group)[1], loader)
    check_same(model, made, group, "the checkpoint of load")
    with ranks.together(group, "load"), torch.inference_mode(False):
        apply(model, made, group, loader)
        loader.fill_whole(model)
        model.to(device)
    return model


def _folder(name: str, revision: str | None) -> str:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import validate_repo_id

    if os.path.isdir(name):
        return name
    try:
        validate_repo_id(name)
    except ValueError:
        raise FileNotFoundError(f"{name!r} is neither a folder nor the name of a model on the hub") from None
    files = ["*config.json", "model*.safetensors", "model.safetensors.index.json"]
    return str(snapshot_download(name, revision=revision, allow_patterns=files))


def _weights_in(folder: str) -> str:
    """`save_pretrained` leaves an earlier save's index or single file in the folder."""
    single = Path(folder, "model.safetensors")
    if not single.exists():
        return folder
    if Path(folder, "model.safetensors.index.json").exists() and any(
        Path(folder).glob("model-*.safetensors")
    ):
        raise ValueError(f"{folder} has both model.safetensors and an index of shards: remove the older one")
    return str(single)


def _class_of(config: Any) -> Any:
    import transformers

    named = getattr(transformers, (config.architectures or [""])[0], None)
    if named is not None and isinstance(config, named.config_class):
        return named
    return (
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
        or transformers.MODEL_MAPPING[type(config)]
    )


class _WholeLinear(torch.nn.Module):  # type: ignore[misc]
    """A quantised linear that every rank holds whole."""

    def __init__(self, weight: PreparedWeight, bias: torch.Tensor | None, group: str) -> None:
        super().__init__()
        self.weight, self.bias, self.group = weight, bias, group
        self.out_features, self.in_features = weight.shape

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return pure_matmul(input, self.weight, self.bias, group=self.group)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}weight"] = self.weight


class _Loader(Weights):
    def __init__(self, folder: str, group: str, dtype: Any, device: torch.device) -> None:
        import transformers

        self.folder, self.group, self.device = folder, group, device
        self.checkpoint = _native.Checkpoint(_weights_in(folder))
        self.tensors = self.checkpoint.tensors()
        self.config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        # The library's reader follows it. transformers would look for a quantiser of its own.
        for config in (self.config, self.config.get_text_config()):
            vars(config).pop("quantization_config", None)
        self.dtype = self._dtype(dtype)
        with torch.device("meta"):
            self.skeleton = _class_of(self.config)._from_config(self.config)
        plan.styles(self.skeleton)
        self.matrices, self.others = self._sort_names()
        self.placeholders: dict[torch.Tensor, str] = {}

    def _dtype(self, asked: Any) -> torch.dtype:
        if asked in (None, "auto"):
            stored = (_DTYPES[dtype] for _, dtype in self.tensors.values() if dtype)
            asked = self.config.dtype or next(stored, None)
        dtype = getattr(torch, asked, None) if isinstance(asked, str) else asked
        if dtype not in _DTYPES.values():
            raise ValueError(f"dtype must be torch.float16, torch.bfloat16 or torch.float32, not {asked!r}")
        return dtype

    def _sort_names(self) -> tuple[dict[str, str], dict[str, bool]]:
        """The stored name of each linear and embedding by the model's, and whether each other tensor that it
        needs is of floats."""
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

        state, mapping = self.skeleton.state_dict(), get_model_conversion_mapping(self.skeleton)
        rules = [[it for it in mapping if isinstance(it, kind)] for kind in (WeightRenaming, WeightConverter)]
        leaves = {
            name: it for name, it in self.skeleton.named_modules(remove_duplicate=False) if not it._modules
        }

        def renamed(name: str) -> tuple[str, str | None]:
            found = rename_source_key(name, *rules, self.skeleton.base_model_prefix, state)
            return found if found[0] in state else (name, None)

        matrices, others = {}, {}
        for name in self.tensors:
            stored, _, kind = name.rpartition(".")
            weight, converter = renamed(f"{stored}.weight")
            own = weight.rpartition(".")[0]
            is_matrix = isinstance(leaves.get(own), (torch.nn.Linear, torch.nn.Embedding)) and not converter
            needed = state.get(renamed(name)[0])
            if needed is not None and not (is_matrix and kind == "weight"):
                others[name] = needed.is_floating_point()
            elif is_matrix:
                matrices[own] = stored
        return matrices, others

    def _read(self, name: str, dtype: torch.dtype | None, part: _Part | None = None) -> torch.Tensor:
        shape, stored = self.tensors[name]
        if part:
            shape = [part[2] - part[1] if dim == part[0] else extent for dim, extent in enumerate(shape)]
        tensor = torch.empty(shape, dtype=dtype or _DTYPES.get(stored or "f32"), device="cpu")
        self.checkpoint.read(name, part, tensor)
        return tensor

    def _read_integers(self, names: set[str]) -> dict[str, torch.Tensor]:
        """Such as a router's table. The library's reader is for weights."""
        from safetensors import safe_open

        found: dict[str, torch.Tensor] = {}
        for path in Path(self.folder).glob("*.safetensors") if names else ():
            with safe_open(path, "pt") as file:
                found |= {name: file.get_tensor(name) for name in names.intersection(file.keys())}
        return found

    def _is_quantised(self, stored: str) -> bool:
        return self.checkpoint.linear(stored)[2]

    def equal_ties(self) -> list[str]:
        """The tied weights that are stored a second time, with the same values in this rank's rows."""
        rank, size = place(self.group)
        tied, equal = defaultdict(list), []
        for name, stored in self.matrices.items():
            if not self._is_quantised(stored):
                tied[self.skeleton.get_submodule(name).weight].append(name)
        for first, *copies in tied.values():
            for name in copies:
                keys = [f"{self.matrices[it]}.weight" for it in (first, name)]
                rows = even_shards(min(self.tensors[key][0][0] for key in keys), size)[rank]
                if torch.equal(*(self._read(key, self.dtype, (0, rows.start, rows.stop)) for key in keys)):
                    equal.append(name)
        return equal

    def model(self, without: set[str]) -> Any:
        """The model, with a placeholder for each matrix. Those `without` one get the weight they are tied to."""
        import transformers

        state = {name: self._read(name, None) for name, is_float in self.others.items() if is_float}
        state |= self._read_integers(self.others.keys() - state.keys())
        matrices = {name: stored for name, stored in self.matrices.items() if name not in without}
        for name, stored in matrices.items():
            *shape, is_quantised = self.checkpoint.linear(stored)
            module = self.skeleton.get_submodule(name)
            if shape != list(module.weight.shape):
                raise ValueError(f"config.json implies {list(module.weight.shape)}, but {stored} is {shape}")
            if is_quantised and type(module) is not torch.nn.Linear:
                raise ValueError(f"{stored} is quantised, but it is a {type(module).__name__}, not a Linear")
            # transformers would tie a pair whose placeholders are equal.
            number = f"{name}.weight" in self.skeleton.all_tied_weights_keys
            state[f"{stored}.weight"] = torch.full((), number, dtype=self.dtype, device="cpu").expand(shape)

        with torch.device("cpu"):
            model, report = type(self.skeleton).from_pretrained(
                None, config=self.config, state_dict=state, dtype=self.dtype, output_loading_info=True
            )
        if report["missing_keys"]:
            raise ValueError(f"{self.folder} lacks {', '.join(sorted(report['missing_keys']))}")
        model.name_or_path = model.config.name_or_path = self.folder
        if model.can_generate():
            has_own = Path(self.folder, "generation_config.json").exists()
            legacy = {} if has_own else {"config_file_name": "config.json", "_from_model_config": True}
            model.generation_config = transformers.GenerationConfig.from_pretrained(self.folder, **legacy)
        self.placeholders = {model.get_submodule(name).weight: stored for name, stored in matrices.items()}
        return model

    def input_shards(self, linear: torch.nn.Linear, ranks: int) -> list[range]:
        if linear.weight not in self.placeholders:
            return super().input_shards(linear, ranks)
        stored = self.placeholders[linear.weight]
        return [range(*self.checkpoint.input_shard(stored, ranks, rank)) for rank in range(ranks)]

    def can_join(self, first: torch.nn.Linear, second: torch.nn.Linear) -> bool:
        names = [self.placeholders[it.weight] for it in (first, second) if it.weight in self.placeholders]
        can_be_read = not names or (len(names) == 2 and self.checkpoint.can_join(names))
        return can_be_read and super().can_join(first, second)

    def take(self, modules: list[torch.nn.Module], shard: Shard) -> Any:
        if modules[0].weight not in self.placeholders:
            return super().take(modules, shard)
        return self._weight([module.weight for module in modules], (shard.dim, shard.start, shard.stop))

    def _weight(self, placeholders: list[torch.Tensor], part: _Part | None) -> Any:
        names, first = [self.placeholders[it] for it in placeholders], placeholders[0]
        if self._is_quantised(names[0]):
            return self.checkpoint.prepare(context(self.group)._member, str(self.device), names, part)
        parts = [self._read(f"{name}.weight", first.dtype, part).to(self.device) for name in names]
        return torch.nn.Parameter(torch.cat(parts) if parts[1:] else parts[0], first.requires_grad)

    def fill_whole(self, model: torch.nn.Module) -> None:
        """Reads the matrices that were not sharded."""
        read: dict[torch.Tensor, Any] = {}
        for name, module in list(model.named_modules()):
            for kind, held in list(module.named_parameters(recurse=False)):
                if held not in self.placeholders:
                    continue
                if held not in read:
                    read[held] = self._weight([held], None)
                if isinstance(read[held], PreparedWeight):
                    model.set_submodule(name, _WholeLinear(read[held], module.bias, self.group).eval())
                else:
                    setattr(module, kind, read[held])
