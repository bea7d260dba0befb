"""A .pt2 file as a source of programs. PyTorch is imported only if the cache misses."""

from __future__ import annotations

from tilewright.frontends.formats import TorchArchive
from tilewright.frontends.framework_source import FrameworkSource
from tilewright.frontends.graph_source import GraphSource
from tilewright.frontends.interface import Request
from tilewright.frontends.source import Source
from tilewright.frontends.torch import require_torch


class TorchSource(FrameworkSource):
    def __init__(self, archive: TorchArchive, label: str) -> None:
        super().__init__(label, [archive.path], ["torch"])

    def _translate(self, request: Request) -> Source:
        require_torch()
        from tilewright.frontends.torch.archive import read_archive

        return GraphSource(read_archive(*self.files))
