"""An MXNet checkpoint as a source of programs."""

from __future__ import annotations

from dataclasses import replace

from tilewright.frontends.formats import MxnetCheckpoint
from tilewright.frontends.framework_source import FrameworkSource
from tilewright.frontends.graph_source import GraphSource
from tilewright.frontends.interface import Request
from tilewright.frontends.source import Source


class MxnetSource(FrameworkSource):
    def __init__(self, checkpoint: MxnetCheckpoint, label: str) -> None:
        super().__init__(label, [checkpoint.symbol, checkpoint.params])

    def _split(self, request: Request) -> tuple[Request, Request]:
        return Request(request.shapes, request.outputs), replace(request, shapes={}, outputs=None)

    def _translate(self, request: Request) -> Source:
        from tilewright.frontends.mxnet.checkpoint import read_checkpoint

        symbol, params = self.files
        return GraphSource(read_checkpoint(symbol, params, request.shapes, request.outputs))
