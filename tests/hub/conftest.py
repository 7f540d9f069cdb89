"""Checkpoints, their exports and their repositories, each made once."""

import functools

import pytest
import torch
from helpers import export_json
from hub_sources import CPU, SOURCES, TEXT

import export_model

REPOSITORIES = {
    "mean": [(), ("--int8",)],
    "llama": [CPU, ("--int4", *CPU)],
    "bart": [TEXT],
}


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    @functools.cache
    def saved(name):
        torch.manual_seed(0)
        folder = tmp_path_factory.mktemp("private-folder") / name
        SOURCES[name](folder)
        return folder

    return saved


@pytest.fixture(scope="session")
def export(source, tmp_path_factory):
    @functools.cache
    def made(name, *options):
        folder = tmp_path_factory.mktemp("private-folder") / name
        export_json(
            "transformers", "--model", source(name), "--provider=cpu", "-o", folder, *options
        )
        return folder

    return made


@pytest.fixture(scope="session")
def repository(export, tmp_path_factory):
    @functools.cache
    def made(name, *options):
        folders = [
            export(name, *x) for x in ([options] if options else REPOSITORIES.get(name, [()]))
        ]
        return export_model.package(folders, tmp_path_factory.mktemp("hub") / "repository").folder

    return made
