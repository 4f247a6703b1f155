"""Which GPUs a process sees, under which CUDA ordinals, and which ones `--gpus` names."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from nbgpu.model.devices import Gpu
from nbgpu.model.errors import NbgpuError
from nbgpu.model.units import listing

GpuList = str | int | Iterable[str | int]


def visible_keys(variable: str | None, order: Sequence[str], instances: Sequence[str] = ()) -> list[str]:
    """What CUDA_VISIBLE_DEVICES leaves of the UUIDs in `order`, which is CUDA's own.

    The list ends at the first invalid entry or change of style, and a repeated entry hides every device.
    """
    if variable is None:
        return list(order)
    chosen: list[str] = []
    by_uuid = variable.lstrip().startswith(("GPU-", "MIG-"))
    for entry in (part.strip() for part in variable.split(",")):
        if by_uuid:
            entry = re.sub(r"^MIG-(GPU-[^/]+)/\d+/\d+$", r"\1", entry)  # the form before driver 470
            matches = [key for key in [*order, *instances] if len(entry) > 4 and key.startswith(entry)]
        else:
            number = re.match(r"\+?([0-9]{1,9})(?![0-9])", entry)
            matches = list(order[int(number[1]) :][:1]) if number else []
        if len(matches) != 1:
            break
        if matches[0] in chosen:
            return []
        chosen += matches
    return chosen


def order_is_certain(gpus: Sequence[Gpu], device_order: str | None) -> bool:
    """CUDA puts the fastest GPU first, so only alike GPUs are sure to be in nvidia-smi's order."""
    return device_order == "PCI_BUS_ID" or len({gpu.name for gpu in gpus if gpu.name}) <= 1


def assume_visible(gpus: Sequence[Gpu], variable: str | None) -> None:
    """Mark what CUDA would show if its order is nvidia-smi's. A GPU in MIG mode stands for its first instance."""
    order = [gpu.key for gpu in gpus if gpu.error_code != 4]  # CUDA does not number a GPU that it may not open
    instances = [instance.uuid for gpu in gpus for instance in gpu.mig_instances or []]
    first = {gpu.key: gpu.mig_instances[0].uuid for gpu in gpus if gpu.mig_instances}
    mark_visible(gpus, [first.get(key, key) for key in visible_keys(variable, order, instances)])


def mark_visible(gpus: Sequence[Gpu], uuids: Sequence[str]) -> None:
    """Number the GPUs and MIG instances as in `uuids`. CUDA's own UUIDs do not tell `MIG-` from `GPU-`."""
    ordinals = {uuid[4:]: ordinal for ordinal, uuid in enumerate(uuids)}
    for gpu in gpus:
        for instance in gpu.mig_instances or []:
            instance.cuda_ordinal = ordinals.get(instance.uuid[4:])
        seen = [ordinals.get(gpu.key[4:]), *(instance.cuda_ordinal for instance in gpu.mig_instances or [])]
        gpu.cuda_ordinal = min((ordinal for ordinal in seen if ordinal is not None), default=None)
        gpu.visible = gpu.cuda_ordinal is not None


def parse_list(gpus: GpuList | None) -> list[str] | None:
    """The entries of `--gpus`, checked for form."""
    if gpus is None:
        return None
    parts = str(gpus).split(",") if isinstance(gpus, (str, int)) else [str(part) for part in gpus]
    entries = [part.strip() for part in parts]
    for entry in entries or [""]:
        if not re.fullmatch(r"(cuda:)?[0-9]{1,9}|(GPU|MIG)-[0-9a-fA-F-]+", entry):
            raise NbgpuError(f"{entry!r} names no GPU. Give indices as nvidia-smi shows them, cuda:N or UUIDs.")
    return entries


def select(gpus: Sequence[Gpu], entries: Sequence[str]) -> list[Gpu]:
    chosen = set()
    for entry in entries:
        matches = [gpu.index for gpu in gpus if _is_named(gpu, entry)]
        if len(matches) != 1:
            have = listing(gpu.label for gpu in gpus) or "no NVIDIA GPU"
            raise NbgpuError(f"{entry} matches {'several GPUs' if matches else 'no GPU'}. This machine has {have}.")
        chosen.update(matches)
    return [gpu for gpu in gpus if gpu.index in chosen]


def _is_named(gpu: Gpu, entry: str) -> bool:
    if entry.isdigit():
        return gpu.index == int(entry)
    if entry.startswith("cuda:"):
        return any(part.cuda_ordinal == int(entry[5:]) for part in gpu.parts)
    return any((part.uuid or "").lower().startswith(entry.lower()) for part in gpu.parts)
