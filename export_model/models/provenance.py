"""Where a model came from, and under which licences, for its report."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from export_model.folder.checksums import checksum
from export_model.models.checkpoints.adapter import PeftAdapter
from export_model.models.checkpoints.hub import Repository
from export_model.report import Adapter, Source

if TYPE_CHECKING:
    from export_model.models.checkpoints.lora import Lora


def provenance_of(
    repository: Repository,
    subfolder: str | None,
    variant: str | None,
    loras: Sequence[Lora | PeftAdapter],
) -> Source:
    """Describe where a model came from, for its report."""
    adapters = [Adapter(lora.path.name, lora.scale, checksum(lora.path)) for lora in loras]
    commit = repository.root.name if repository.hub_id and repository.weights is None else None
    terms = repository.license()
    return Source(repository.name, commit, subfolder or None, variant, adapters, terms)


def joined_licenses(
    licenses: Sequence[Mapping[str, str | list[str]]],
) -> dict[str, str | list[str]]:
    """Join the terms of a base model and its adapters. They are unknown if the base's are."""
    if not licenses[0]:
        return {}
    joined: dict[str, str | list[str]] = {}
    for key in dict.fromkeys(key for each in licenses for key in each):
        stated = (each.get(key, []) for each in licenses)
        terms = list(dict.fromkeys(x for y in stated for x in ([y] if isinstance(y, str) else y)))
        joined[key] = terms[0] if len(terms) == 1 else terms
    return joined
